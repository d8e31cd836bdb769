import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tuneline.data.examples import Example
from tuneline.training import attention, batches, packing


@st.composite
def example(draw):
    ids = draw(
        st.lists(st.integers(0, 2), min_size=2, max_size=12)
    )  # Few ids: many shared prefixes.
    trained = [False, *draw(st.lists(st.booleans(), min_size=len(ids) - 1, max_size=len(ids) - 1))]
    trained[draw(st.integers(1, len(ids) - 1))] = True
    return Example(input_ids=np.array(ids), trained=np.array(trained), source="x", target_ids=None)


steps = st.lists(example(), min_size=1, max_size=10)


def predictions(examples):
    """Each target with everything that is seen when it is predicted."""
    return sorted(
        (e.input_ids[:i].tolist(), int(e.input_ids[i]))
        for e in examples
        for i in np.flatnonzero(e.trained)
    )


@given(steps, st.integers(1, 60), st.booleans(), st.integers(1, 3))
def test_every_target_is_predicted_once_from_its_own_context(examples, limit, share, ranks):
    found = []
    for mine in packing.over_ranks([packing.without_tail(e) for e in examples], ranks):
        for group in packing.flat_groups(mine, limit, share):
            batch = batches.flat(group, share=share, last_token=False)
            ids, positions = (batch.inputs[name][0] for name in ("input_ids", "position_ids"))
            assert len(ids) <= limit or len(group) == 1
            queries, ends, keys, *_ = batch.layout
            for row, label in zip(batch.rows.tolist(), batch.labels.tolist(), strict=True):
                owner = int(torch.searchsorted(queries, row, right=True)) - 1
                seen = keys[ends[owner] : ends[owner + 1] - (queries[owner + 1] - 1 - row)]
                assert positions[seen].tolist() == list(range(len(seen)))
                found.append((ids[seen].tolist(), label))
    assert sorted(found) == predictions(examples)


@given(steps, st.integers(1, 60))
def test_padded_batches_hold_every_target_within_the_limit(examples, limit):
    found = []
    for group in packing.padded_groups(examples, limit):
        batch = batches.padded(group, 0)
        ids = batch.inputs["input_ids"]
        assert ids.numel() <= limit or len(group) == 1
        for row, label in zip(batch.rows.tolist(), batch.labels.tolist(), strict=True):
            found.append((ids[row // ids.shape[1], : row % ids.shape[1] + 1].tolist(), label))
    assert sorted(found) == predictions(examples)


@given(steps, st.integers(1, 4))
def test_ranks_differ_by_at_most_one_example_in_tokens(examples, ranks):
    loads = [sum(map(packing.size, share)) for share in packing.over_ranks(examples, ranks)]
    assert max(loads) - min(loads) <= max(map(packing.size, examples))


def test_a_common_prefix_is_computed_once():
    trained = np.arange(103) > 100
    group = [
        Example(
            input_ids=np.array([7] * 100 + [n, n, n]), trained=trained, source="x", target_ids=None
        )
        for n in range(4)
    ]
    assert batches.flat(group, share=True, last_token=False).inputs["input_ids"].shape == (1, 108)


@pytest.mark.parametrize("length", [30, 500, 5000])
def test_attention_keeps_a_bounded_number_of_weights_for_each_token(length):
    ids, trained = np.arange(length + 1), np.arange(length + 1) > 0
    example = Example(input_ids=ids, trained=trained, source="x", target_ids=None)
    kept = batches.flat([example], share=False, last_token=False).layout.kept_weights
    assert kept == {30: 30 * 30, 500: 500 * 256, 5000: 2}[length]


@pytest.mark.parametrize("keep", [0, 1000, 10**6])  # Neither example's weights, one's, both.
def test_attention_with_dropout_has_the_gradient_of_what_it_computed(keep):
    torch.manual_seed(0)
    q, k, v = torch.randn(2, 150, 2, 4), torch.randn(2, 150, 4), torch.randn(2, 150, 4)
    ends = torch.tensor([0, 140, 150])

    def f(*inputs):
        out, _ = attention.attend(*inputs, ends, ends, torch.tensor(5), 0, 0.0, 0.3, keep)
        return out.double().sin().sum()

    inputs = [t.requires_grad_() for t in (q, k, v)]
    gradients = torch.autograd.grad(f(*inputs), inputs)
    ahead, behind = (
        f(*(t + h * g for t, g in zip(inputs, gradients, strict=True))) for h in (1e-3, -1e-3)
    )
    slope = sum(g.square().sum() for g in gradients)
    assert abs((ahead - behind) / 2e-3 / slope - 1) < 1e-3
