"""A PyTorch model with the modes under which twinrun calls it, and hooks on its layers."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.nn.utils.rnn import PackedSequence

from torch_impl.compat import tensors_in
from torch_impl.inspect.calling import InputLayout, TrainingStep
from torch_impl.inspect.precision import HalfPrecisionOverride
from torch_impl.inspect.sampling import UnfusedAttention, can_unfuse
from twinrun.shared.data.dataset import Examples


@dataclass
class HookedModel:
    """A module, and the modes and overrides under which twinrun calls it."""

    model: nn.Module
    layout: InputLayout = field(default_factory=InputLayout)
    step: TrainingStep | None = None
    """Runs its `training_step` in place of `forward` and a loss."""
    half: HalfPrecisionOverride = field(default_factory=HalfPrecisionOverride)
    autocast: bool = False
    """Compute in bfloat16. Otherwise `half` ignores the module's own casts to half precision."""
    disable_fused_dropout: bool = False
    """Switch off the dropout inside fused kernels. This changes the module."""
    calls_train: bool = False
    """Call `model.train()` after each evaluation, as a plain loop does.
    Otherwise each submodule keeps its mode, as under Lightning's `Trainer`."""
    memory_format: torch.memory_format = torch.contiguous_format

    def __post_init__(self) -> None:
        modules: Any = self.model.modules() if self.disable_fused_dropout else ()
        self._fused_rates = {
            (module, name): getattr(module, name)
            for module in modules
            for name in ["dropout"] * fuses_dropout(module) + list(own_dropout(module))
        }
        for module, name in self._fused_rates:
            setattr(module, name, 0.0)

    def model_inputs(self, inputs: Any) -> Any:
        return self.layout.prepare(inputs, self.memory_format)

    def run(
        self, inputs: Any, examples: Examples, outputs: Any = None
    ) -> tuple[Any, Tensor | None]:
        """Returns what `forward` gives for these `model_inputs`, and a `training_step`'s loss."""
        if self.step:
            return self.step(self.model, inputs, examples, outputs)
        returned = self.layout.call(self.model, inputs)
        return returned if outputs is None else outputs, None

    @contextmanager
    def op_overrides(self) -> Iterator[UnfusedAttention]:
        """Unfuses attention dropout, and ignores casts to half precision unless under autocast."""
        with nullcontext() if self.autocast else self.half, UnfusedAttention() as unfused:
            yield unfused

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Evaluation mode without gradients."""
        modes = {module: module.training for module in self.model.modules()}
        self.model.eval()
        try:
            with torch.no_grad(), self.keeping_buffers() if self.step else nullcontext():
                yield
        finally:
            if self.calls_train:
                self.model.train()
            else:
                for module, training in modes.items():
                    module.training = training

    @contextmanager
    def keeping_buffers(self) -> Iterator[None]:
        """Puts the buffers back, which a `training_step` may change in any mode."""
        before = [(each, each.clone()) for each in self.model.buffers() if not is_lazy(each)]
        try:
            yield
        finally:
            for buffer, value in before:
                buffer.detach().copy_(value)

    @contextmanager
    def fused_dropout_on(self) -> Iterator[None]:
        for (module, name), rate in self._fused_rates.items():
            setattr(module, name, rate)
        yield
        for module, name in self._fused_rates:
            setattr(module, name, 0.0)


class ModuleCall(NamedTuple):
    """One call of a module that has weights."""

    module: Any
    inputs: list[Tensor]
    outputs: list[Tensor]
    masked: bool
    """It was given a mask, or packed sequences."""


@contextmanager
def forward_hooks(
    modules: Iterable[nn.Module], on_call: Callable[[ModuleCall], Tensor | None]
) -> Iterator[None]:
    """Calls `on_call` for each of the modules that runs. It may replace the first output."""

    def hook(module: nn.Module, arguments: Any, keywords: dict[str, Any], outputs: Any) -> Any:
        data = [value for key, value in keywords.items() if "mask" not in key]
        masks = [value for key, value in keywords.items() if "mask" in key]
        masks += arguments[3:] if isinstance(module, nn.MultiheadAttention) else ()
        masked = bool(tensors_in(masks)) or isinstance([*arguments, *data][0], PackedSequence)
        new = on_call(ModuleCall(module, tensors_in(arguments, data), tensors_in(outputs), masked))
        return new if new is None or isinstance(outputs, Tensor) else (new, *outputs[1:])

    with ExitStack() as stack:
        for module in modules:
            stack.enter_context(module.register_forward_hook(hook, with_kwargs=True))
        yield


def fuses_dropout(module: nn.Module) -> bool:
    stacked = isinstance(module, nn.RNNBase) and module.num_layers > 1
    return stacked or (isinstance(module, nn.MultiheadAttention) and not can_unfuse(module))


def own_dropout(module: nn.Module) -> dict[str, float]:
    """The rates of `keras_compat`'s recurrent layers, which drop out as Keras's do."""
    names = ("input_dropout", "recurrent_dropout") if hasattr(module, "drops_as_keras") else ()
    return {name: getattr(module, name) for name in names}
