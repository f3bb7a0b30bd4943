"""The noise of a model that rounds to float32 is measured like that of one that does not."""

import numpy as np
import pytest

from twinrun.shared.parity.tolerances import Rounding, perturbed


@pytest.mark.parametrize("size", [100, 1_000_000])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_noise_is_about_one_rounding(dtype, size):
    def values_at(weights):
        return {"output": weights["kernel"].astype(dtype).astype(np.float64)}

    weights = {"kernel": np.random.default_rng(0).uniform(1, 2, size)}
    rounding = Rounding.of("float64").suited_to(values_at, weights)
    moved = values_at(perturbed(weights, rounding.perturbation))
    assert 1 < rounding.noise(values_at(weights), moved)["output"] / rounding.unit <= 2.1
    assert (rounding == Rounding.of("float64")) == (dtype is np.float64)
