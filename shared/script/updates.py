"""Records a script's real updates, and notices if its own code changes the weights."""

from collections.abc import Callable, Sequence

import numpy as np

from twinrun.shared.script.log import ProbedUpdate
from twinrun.shared.script.monitor import PROBE_SCALES, Monitor

_SAMPLED_VALUES = 256
_WEIGHT_GAIN = 2.0**10
Arrays = Sequence[np.ndarray]


def some_values(tensor: np.ndarray) -> np.ndarray:
    flat = np.ravel(tensor)
    chosen = np.linspace(0, flat.size - 1, min(flat.size, _SAMPLED_VALUES)).astype(int)
    return flat[chosen].astype(np.float64)


class UpdateProbe:
    """`read` and `write` reach the trained tensors, which have one order throughout."""

    def __init__(
        self, monitor: Monitor, read: Callable[[], Arrays], write: Callable[[Arrays], None]
    ) -> None:
        self._monitor = monitor
        self._read = read
        self._write = write
        self._initial = [np.array(each) for each in read()]
        self._expected = self._before = self._sampled()
        self._local = [np.zeros_like(each) for each in self._expected]
        self._is_enlarged = False

    @property
    def has_gradients(self) -> bool:
        return any(each.any() for each in self._local)

    def add_gradient(self, index: int, gradient: np.ndarray) -> None:
        self._local[index] += some_values(gradient)

    def check_weights(self) -> None:
        """Call this before a forward pass and before an update."""
        found = self._sampled()
        pairs = zip(found, self._expected, strict=True)
        if not all(np.array_equal(*pair, equal_nan=True) for pair in pairs):
            self._monitor.log.changes_weights = True
        if self._is_enlarged:
            self._is_enlarged = False
            self._write(self._initial)
            found = self._sampled()
        self._expected = self._before = found

    def updated(self, given: Arrays, scale: float, norms_of: Arrays = ()) -> None:
        """`given` is what the optimizer got. The last real update leaves the weights large until
        the next check, to set off any clamp."""
        after = self._sampled()
        probes = self._monitor.log.probes
        probe = ProbedUpdate(
            scale=scale,
            local=_lists(self._local),
            given=_lists(list(map(some_values, given))),
            norms=[float(np.linalg.norm(each.astype(np.float64))) for each in norms_of or given],
            before=_lists(self._before),
            after=_lists(after),
        )
        probes.append(probe)
        self._local = [np.zeros_like(each) for each in after]
        if len(probes) == len(PROBE_SCALES):
            self._write([each * _WEIGHT_GAIN for each in self._initial])
            self._is_enlarged = True
        self._expected = self._sampled()

    def _sampled(self) -> list[np.ndarray]:
        return list(map(some_values, self._read()))


def _lists(arrays: Arrays) -> list[list[float]]:
    return [each.tolist() for each in arrays]
