"""A function that is replayed from a CUDA graph, once it has shown that it can be."""

from collections.abc import Callable
from typing import Generic, TypeVar

import torch

from torch_impl.capture import cuda
from torch_impl.capture.recording import Holders, Recording

T = TypeVar("T")
_MAX_RECORDINGS = 4
"""The first calls may differ from the rest, as when a model fills a cache."""


class Graphed(Generic[T]):
    """Calls `function` until two calls in a row have done the same, and then captures it.

    From then on it returns the same tensors each time, with new values.
    """

    def __init__(self, function: Callable[[], T], holders: Holders, device: torch.device) -> None:
        self.obstacle: str | None = None
        """Why it stays eager."""
        self._function = function
        self._holders = holders
        self._device = device
        self._recordings = 0
        self._last: Recording | None = None
        self._repeats = False
        self._graph: tuple[T, Callable[[], None]] | None = None

    @property
    def is_captured(self) -> bool:
        return self._graph is not None

    def __call__(self) -> T:
        if self._repeats and not (self._graph or self.obstacle):
            self._capture()
        if self._graph:
            result, replay = self._graph
            replay()
            return result
        return self._function() if self.obstacle else self._record()

    def _record(self) -> T:
        recording = Recording(self._device)
        result = recording.run(self._function, self._holders)
        self._recordings += 1
        if self._last:
            obstacle = recording.obstacle or recording.difference(self._last)
            self._repeats = not obstacle
            self.obstacle = obstacle if self._recordings == _MAX_RECORDINGS else None
        self._last = None if self._repeats or self.obstacle else recording
        return result

    def _capture(self) -> None:
        try:
            self._graph = cuda.capture(self._function)
        except RuntimeError as error:  # An operator waits for the device inside its own code.
            cause = error.__context__ or error  # Ending a broken capture raises anew.
            self.obstacle = f"CUDA refused it: {str(cause).splitlines()[0]}"
