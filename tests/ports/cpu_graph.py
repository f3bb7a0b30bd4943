"""A CUDA graph on the CPU: recorded operators, replayed on the memory that they were recorded on.

As on a GPU, a capture changes nothing, and a replay runs none of the function's Python.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from torch_impl.capture import cuda
from torch_impl.compat import tensors_in


def install():
    cuda.is_usable = lambda device: True
    cuda.leave_default_stream = lambda: None
    cuda.capture = capture


def _address(tensor):
    return tensor.untyped_storage().data_ptr()


class _Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []
        self.contents = {}
        """By address, each storage and what it held before the capture."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "profiler":
            return func(*args, **kwargs or {})
        for storage in (each.untyped_storage() for each in tensors_in(args, kwargs)):
            if storage.data_ptr() not in self.contents:
                self.contents[storage.data_ptr()] = storage, storage.clone()
        given = tree_map_only(torch.Tensor, torch.detach, (args, kwargs or {}))
        result = func(*args, **kwargs or {})
        made = [each.detach() for each in tensors_in(result)]
        for storage in (each.untyped_storage() for each in made):
            self.contents.setdefault(storage.data_ptr(), (storage, None))
        if not (func.is_view or torch.Tag.inplace_view in func.tags):
            self.calls.append((func, *given, made))
        return result

    def undo(self):
        for storage, before in self.contents.values():
            if before is None:
                storage.fill_(0xFF)  # NaN, until the first replay.
            else:
                storage.copy_(before)

    @torch.no_grad()
    def replay(self):
        for func, args, kwargs, made in self.calls:
            for fixed, new in zip(made, tensors_in(func(*args, **kwargs)), strict=True):
                if _address(fixed) != _address(new):
                    fixed.copy_(new)


def capture(function):
    with torch.random.fork_rng([]), _Graph() as graph:
        result = function()
    graph.undo()
    return result, graph.replay
