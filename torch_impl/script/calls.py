"""Observes a script's calls of its model, and answers them from memory in a dry run."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from torch_impl.compat import flattened, tensors_in
from torch_impl.script.operations import OperationRecorder, to_numpy
from twinrun.shared.model.description import Tensors
from twinrun.shared.script.monitor import Monitor
from twinrun.shared.script.tape import Tape

Run = Callable[[], Any]


@dataclass(kw_only=True)
class Call:
    """A forward pass, which is not yet known to be for training or for evaluation."""

    modules: list[nn.Module]
    """More than one if each was given the last one's output."""
    size: int
    arguments: Any
    """The first module's `args` and `kwargs`."""
    inputs: Tensors
    """Those of them that have a row for each sample, as they were before the call."""
    buffers: dict[Tensor, Tensor] = field(default_factory=dict)
    """Their values before the call. Only until training has begun."""
    in_training_mode: set[nn.Module] = field(default_factory=set)
    autocast: str = ""
    outputs: Any = None
    tape: Tape | None = None


def is_input(leaf: Any, size: int) -> bool:
    return isinstance(leaf, Tensor) and leaf.shape[:1] == (size,)


def sources_of(modules: list[nn.Module], outputs: Any) -> dict[Any, Tensor]:
    """What a loss may take from the model: outputs, weights, and what `forward` left on it."""
    sources: dict[Any, Tensor] = {}
    for module in (each for outer in modules for each in outer.modules()):
        sources |= {(module, name): each for name, each in module.named_parameters(recurse=False)}
        left = ((n, x) for n, x in vars(module).items() if isinstance(x, Tensor) and x.grad_fn)
        sources |= {(module, name): each for name, each in left}
    return sources | dict(enumerate(tensors_in(outputs)))


class ModelCalls:
    """A model is a module with trained weights that the script calls from outside any other."""

    def __init__(self, monitor: Monitor, on_evaluation: Callable[[Call], None]) -> None:
        self.recorder = OperationRecorder()
        self.trained: list[nn.Module] = []
        self.before_call: Callable[[], None] = lambda: None
        self.is_inside = False
        self._monitor = monitor
        self._on_evaluation = on_evaluation
        self._pending: Call | None = None
        self._outputs: dict[tuple[Any, ...], Any] = {}

    def install(self, stack: ExitStack) -> None:
        create = nn.Module.__init__
        hooked: set[type] = set()

        def hook(owner: type, name: str) -> None:
            method = getattr(owner, name)

            @functools.wraps(method)
            def observed(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
                if self.is_inside:
                    return method(module, *args, **kwargs)
                return self._on_call(module, functools.partial(method, module), args, kwargs)

            stack.enter_context(patch.object(owner, name, observed))

        def created(module: nn.Module, *args: Any, **kwargs: Any) -> None:
            """A script may call `forward` itself, which no hook of PyTorch's sees."""
            create(module, *args, **kwargs)
            kind = type(module)
            is_users = not kind.__module__.startswith("torch.") or kind is nn.Sequential
            if is_users and kind not in hooked and "forward" in vars(kind):
                hooked.add(kind)
                hook(kind, "forward")

        hook(nn.Module, "__call__")
        stack.enter_context(patch.object(nn.Module, "__init__", created))
        stack.enter_context(self.recorder)
        stack.callback(setattr, self, "is_inside", True)  # A module may keep a hooked `forward`.

    @contextmanager
    def inside(self) -> Iterator[None]:
        """What runs here is a part of a call that has been seen, or twinrun's own."""
        before = self.is_inside, self.recorder.tape
        self.is_inside, self.recorder.tape = True, None
        try:
            yield
        finally:
            self.is_inside, self.recorder.tape = before

    def other_arguments(self, call: Call) -> list[Any]:
        """The numbers and tensors that are not samples, in a form that can be compared."""
        leaves = (each for each in flattened(call.arguments)[0] if not is_input(each, call.size))
        return [
            self.recorder.values(each) if isinstance(each, Tensor) else each
            for each in leaves
            if isinstance(each, Tensor | int | float)
        ]

    def take(self) -> Call | None:
        """The latest call, whose tape ends here."""
        call, self._pending, self.recorder.tape = self._pending, None, None
        return call

    def end_call(self) -> None:
        """A call that no backward pass has followed was an evaluation."""
        if (call := self.take()) and call.modules == self.trained:
            with self.inside():
                self._on_evaluation(call)

    def end_evaluation(self) -> None:
        """Before a batch is fetched, whose operations are no part of any loss."""
        if self._pending and not any(x.requires_grad for x in tensors_in(self._pending.outputs)):
            self.end_call()

    def _on_call(self, module: nn.Module, call: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if isinstance(module, DistributedDataParallel | DataParallel):
            return (module.module if self._monitor.is_dry else call)(*args, **kwargs)
        # Under DDP, Lightning puts its `training_step` in the place of `forward`.
        is_redirected = getattr(module.forward, "__name__", "") == "wrapped_forward"
        has_weights = any(each.requires_grad for each in module.parameters())
        first = next(iter(tensors_in(args, kwargs)), None)
        if is_redirected or not has_weights or first is None or not first.ndim:
            return call(*args, **kwargs)
        pending = self._pending
        goes_on = pending and len(args) == 1 and args[0] is pending.outputs and not kwargs
        if not (pending and goes_on and module not in pending.modules):
            self.end_call()
            pending = None
        with self.inside():
            self._pending = pending = pending or self._begin(first, args, kwargs)
            pending.modules.append(module)
            pending.in_training_mode |= {each for each in module.modules() if each.training}
            if not self.trained:
                known = (each for each in module.buffers() if not nn.parameter.is_lazy(each))
                pending.buffers |= {each: each.clone() for each in known}
            shapes = (each.shape for each in tensors_in(args, kwargs))
            pending.outputs = self._run(module, functools.partial(call, *args, **kwargs), *shapes)
            pending.tape = Tape(sources_of(pending.modules, pending.outputs), self.recorder)
        self.recorder.tape = pending.tape
        return pending.outputs

    def _begin(self, first: Tensor, args: Any, kwargs: dict[str, Any]) -> Call:
        monitor = self._monitor
        self.before_call()
        wanted = monitor.wants_training_data or monitor.wants_evaluation_data
        inputs = (x for x in tensors_in(args, kwargs) if wanted and is_input(x, len(first)))
        device = first.device.type
        casts = torch.is_autocast_enabled(device)
        return Call(
            modules=[],
            size=len(first),
            arguments=(args, kwargs),
            inputs={f"input {at}": to_numpy(each).copy() for at, each in enumerate(inputs)},
            autocast=str(torch.get_autocast_dtype(device)).removeprefix("torch.") * casts,
        )

    def _run(self, module: nn.Module, run: Run, *shapes: torch.Size) -> Any:
        if not (self._monitor.is_dry and module in self.trained):
            return run()
        key = module, module.training, torch.is_inference_mode_enabled(), *shapes
        if key not in self._outputs:
            leaves, nest = flattened(run())
            self._outputs[key] = [x.detach() if isinstance(x, Tensor) else x for x in leaves], nest
        leaves, nest = self._outputs[key]
        return nest([_like_an_output(x) if isinstance(x, Tensor) else x for x in leaves])


def _like_an_output(tensor: Tensor) -> Tensor:
    trains = tensor.is_floating_point() and torch.is_grad_enabled()
    return (tensor.detach().requires_grad_() if trains else tensor).clone()
