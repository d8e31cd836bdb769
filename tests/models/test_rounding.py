import pytest
import torch

from tuneline.models.rounding import rounded


@pytest.mark.parametrize("shape", [(), (0,), (7, 5), (2**16,), (5 * 2**16 + 3,)])
def test_each_value_goes_to_a_neighbour_and_exact_ones_stay(shape):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    assert torch.equal(rounded(values.bfloat16().float()), values.bfloat16())
    assert ((rounded(values).float() - values).abs() <= values.abs() * 2**-7).all()


@pytest.mark.parametrize("start", [1.0, -1.5, 0.0078125])
def test_an_update_that_the_nearest_value_would_lose_survives_on_average(start):
    update = start * 2**-12
    values = torch.full((2**17,), start + update)
    assert (values.bfloat16() == start).all()
    assert rounded(values).double().mean() - start == pytest.approx(update, rel=1e-6)
