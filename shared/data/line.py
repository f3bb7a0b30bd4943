"""The data of `linear_fit`: y = 2x + 10, with noise."""

import numpy as np

from twinrun.shared.data.samples import Part, Rows, Samples

_TRAIN_SAMPLES, _EVAL_SAMPLES = 1_000_000, 10_000


def noisy_line() -> Samples:
    draw = np.random.RandomState(0)  # NumPy keeps this generator's stream the same for ever.

    def part(samples: int) -> Part:
        x, noise = draw.standard_normal((2, samples, 1))
        return Part(Rows(x, "linear_fit"), Rows(2 * x + 10 + 0.33 * noise, "linear_fit"))

    return Samples([part(_TRAIN_SAMPLES), part(_EVAL_SAMPLES)])
