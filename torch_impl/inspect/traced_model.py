"""A module with its trace, and the overrides under which twinrun calls it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from torch_impl.inspect.describe import fuses_dropout, trace
from torch_impl.inspect.dropout import UnfusedAttention
from torch_impl.inspect.precision import HalfPrecisionOverride
from twinrun.shared.model.info import collecting_warnings


@dataclass(frozen=True, kw_only=True)
class CallOptions:
    """How a module is called and described."""

    images: bool = False
    """Inputs come as N, H, W, C, and the module is given N, C, H, W."""
    autocast: bool = False
    """Compute in bfloat16. Otherwise the module's own casts to half precision are ignored."""
    disable_fused_dropout: bool = False
    """Switch off or unfuse the dropout inside fused kernels. This changes the module."""
    calls_train: bool = False
    """Call `model.train()` now and after each evaluation, as a plain loop does.
    Otherwise each submodule keeps its mode, as under Lightning's `Trainer`."""
    keep_order: tuple[str, ...] = ()
    pairs: Mapping[str, str] = field(default_factory=dict)
    """These two are the config's `model.keep_order` and `model.pairs`."""


class TracedModel:
    """Traces a module on `sample`, a few inputs in Keras's layout. Its weights do not change."""

    def __init__(
        self, model: nn.Module, sample: Tensor, options: CallOptions, half: HalfPrecisionOverride
    ) -> None:
        self.model = model
        self.options = options
        self.half = half
        self.warnings: list[str] = []
        self.eval_undone = _call_train(model) if options.calls_train else []
        self._memory_format = torch.contiguous_format
        inputs = self.model_input(sample)
        with self.evaluating(), self.overrides(), collecting_warnings(self.warnings):
            self.sample_outputs: Tensor = model(inputs.clone())  # Initializes lazy modules.
        self.trace = trace(self, inputs)
        modules: Any = model.modules() if options.disable_fused_dropout else ()
        self._fused_rates = {module: module.dropout for module in modules if fuses_dropout(module)}
        self._switch_fused_dropout(on=False)

    def model_input(self, inputs: Tensor) -> Tensor:
        """Copies inputs to the module's layout, since it may change them in place."""
        if not self.options.images:
            return inputs.clone()
        return inputs.movedim(-1, 1).clone(memory_format=self._memory_format)

    def try_channels_last(self, sample: Tensor) -> None:
        """Makes convolutions faster, unless the model calls `view` on their output and fails."""
        self._memory_format = torch.channels_last
        try:
            self.model.to(memory_format=torch.channels_last)
            with self.evaluating(), self.overrides():
                self.model(self.model_input(sample))
        except RuntimeError:
            self._memory_format = torch.contiguous_format
            for parameter in self.model.parameters():
                parameter.data = parameter.data.clone(memory_format=torch.contiguous_format)

    @contextmanager
    def overrides(self) -> Iterator[None]:
        """Ignores casts to half precision and unfuses attention dropout, as the options say."""
        with (
            nullcontext() if self.options.autocast else self.half,
            UnfusedAttention() if self.options.disable_fused_dropout else nullcontext(),
        ):
            yield

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Evaluation mode without gradients."""
        modes = {module: module.training for module in self.model.modules()}
        self.model.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            if self.options.calls_train:
                self.model.train()
            else:
                for module, training in modes.items():
                    module.training = training

    @contextmanager
    def fused_dropout_on(self) -> Iterator[None]:
        self._switch_fused_dropout(on=True)
        yield
        self._switch_fused_dropout(on=False)

    def _switch_fused_dropout(self, *, on: bool) -> None:
        for module, rate in self._fused_rates.items():
            module.dropout = rate if on else 0.0


def _call_train(model: nn.Module) -> list[str]:
    """Calls `model.train()`. Returns the outermost submodules that this took out of `eval()`."""
    before = {name: module.training for name, module in model.named_modules()}
    model.train()
    changed = [name for name, module in model.named_modules() if module.training > before[name]]
    return [name for name in changed if name and name.rpartition(".")[0] not in changed]
