"""A step's examples depend on the seed and its number alone."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests import tiny
from tests.data.preparing import found, prepared
from tuneline.config.train import Train
from tuneline.data.order import Order

COUNT = 37
PINNED = [35, 27, 24, 4, 25]  # A run that is resumed after an upgrade depends on it.
trains = st.builds(
    Train,
    seed=st.integers(0, 2**32 - 1),
    epochs=st.integers(1, 3),
    batch_size=st.integers(1, 40),
    batch_tokens=st.none() | st.integers(1, 600),
)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("order")
    rows = tiny.pairs(COUNT + 3)
    return [
        str(tiny.write_jsonl(folder / n, r))
        for n, r in (("a.jsonl", rows[3:]), ("b.jsonl", rows[:3]))
    ]


@pytest.fixture(scope="module")
def examples(files, tokenizer):
    return prepared(files[0], tokenizer).train


def steps(order):
    return [order.indices(n).tolist() for n in range(1, order.total_steps + 1)]


@given(trains)
def test_each_epoch_holds_every_example_once_in_steps_that_are_full(examples, train):
    order, epochs = Order(examples, train), [[]]
    for n, step in enumerate(steps(order), 1):
        epochs[-1] += step
        tokens = examples.lengths[step].sum()
        if train.batch_tokens:
            assert tokens <= train.batch_tokens or len(step) == 1
        if order.ends_epoch(n):
            epochs.append([])
        elif train.batch_tokens:
            assert tokens + examples.lengths[order.indices(n + 1)[0]] > train.batch_tokens
        else:
            assert len(step) == train.batch_size
    assert [sorted(epoch) for epoch in epochs[:-1]] == [list(range(COUNT))] * int(train.epochs)
    assert len({tuple(epoch) for epoch in epochs}) == len(epochs)


@given(trains, st.data())
def test_a_step_is_the_same_whatever_was_asked_before_and_however_long_the_run(
    examples, train, data
):
    expected = steps(Order(examples, train))
    n = data.draw(st.integers(1, len(expected)))
    resumed = Order(examples, train.model_copy(update={"steps": 1000}))
    assert [e.source for e in resumed.step(n)] == [f"a.jsonl:{i + 1}" for i in expected[n - 1]]


def test_the_order_of_a_seed_never_changes(examples):
    assert Order(examples, Train(batch_size=5)).indices(1).tolist() == PINNED
    assert Order(examples, Train(batch_size=5, seed=1)).indices(1).tolist() != PINNED


@pytest.mark.parametrize("epochs, total", [(0.01, 1), (0.3, 3), (1.1, 11), (2.55, 26)])
def test_a_fraction_of_an_epoch_is_rounded_up_to_whole_steps(epochs, total, examples):
    assert Order(examples, Train(batch_size=4, epochs=epochs)).total_steps == total


def test_a_mix_gives_each_source_its_share_and_reaches_every_row(files, tokenizer):
    result = prepared([{"path": files[0], "weight": 1}, {"path": files[1], "weight": 3}], tokenizer)
    order = Order(result.train, Train(batch_size=40, epochs=4))
    drawn = [[example.source for example in order.step(n)] for n in range(1, 5)]
    for epoch in drawn:
        assert Counter(source[0] for source in epoch) == {"a": 10, "b": 30}
    assert len({source for epoch in drawn for source in epoch}) == 40
    assert "b.jsonl 75% (each example 10 times)" in found(result, "mix").message


def test_sources_without_weights_are_joined(files, tokenizer):
    order = Order(prepared(files, tokenizer).train, Train(batch_size=40))
    assert sorted(order.indices(1)) == list(range(40))
