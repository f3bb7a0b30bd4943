"""Which of a port's buffers count as rounded copies of Keras's `Normalization` constants."""

import pytest
import torch

from torch_impl.constants import unround


@pytest.mark.parametrize(
    ("mean", "deviation", "held", "is_replaced"),
    [
        (170.1, 9.0, 170.1 * (1 + 1e-7), True),
        (170.1, 9.0, 170.1 * (1 + 1e-4), False),
        (1e9, 1.0, 1e9 + 32, False),  # One rounding of the mean, and 32 deviations.
    ],
)
def test_only_a_rounding_that_is_small_beside_the_deviation(mean, deviation, held, is_replaced):
    buffer = torch.tensor([held], dtype=torch.float64)
    notes = unround({"center": buffer}, {"norm/mean": [mean], "norm/variance": [deviation**2]})
    assert buffer.item() == (mean if is_replaced else held)
    assert bool(notes) == is_replaced
