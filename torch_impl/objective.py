"""The forward pass and the loss as one module, for DDP to wrap and PyTorch to compile."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor, nn

from torch_impl.build import Loss
from torch_impl.compat import ContextFactory, on_checkpoint
from torch_impl.inspect.describe import TracedModel
from torch_impl.inspect.hooks import HookedModel, SharedDropout


class Objective(nn.Module):
    """Calls a model with the shared dropout masks, and computes its loss and metrics."""

    def __init__(
        self, hooked: HookedModel, traced: TracedModel, loss: Loss, device: torch.device
    ) -> None:
        super().__init__()
        self.model = hooked.model
        self.hooked = hooked
        self.traced = traced
        self.loss = loss
        self.device = device
        needs_overrides = hooked.disable_fused_dropout or hooked.half.computes_in
        self._overrides: ContextFactory = hooked.op_overrides if needs_overrides else nullcontext
        self._mask_orders = [order.on(device) for order in traced.mask_orders]
        self.classifies = False
        """Whether to count the correct answers."""
        self._binary = traced.description.output_shape in ((), (1,))
        self._threshold = 0.5 if traced.description.output.ends_in("sigmoid") else 0.0
        self._zero = torch.zeros((), device=device)

    def forward(
        self, inputs: Tensor, targets: Tensor, masks: list[Tensor]
    ) -> tuple[Tensor, Tensor]:
        return self.total_and_metrics(self.outputs(inputs, masks), targets)

    def total_and_metrics(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Returns what is minimized, and a vector of the loss, penalty and correct answers."""
        loss = self.loss(outputs, targets)
        penalty = self.penalty()
        metrics = [loss.detach(), penalty.detach(), self._correct(outputs.detach(), targets)]
        return loss if penalty is self._zero else loss + penalty, torch.stack(metrics)

    def outputs(self, inputs: Tensor, masks: list[Tensor]) -> Tensor:
        inputs = self.hooked.model_input(inputs)
        dropout = SharedDropout(zip(masks, self._mask_orders, strict=False)) if masks else None
        mixed = self.hooked.autocast
        recomputes = self.traced.uses_checkpointing
        with (
            torch.autocast(inputs.device.type, torch.bfloat16) if mixed else nullcontext(),
            on_checkpoint(lambda: self._recompute(dropout)) if recomputes else nullcontext(),
            dropout or nullcontext(),
            self._overrides(),
        ):
            outputs: Tensor = self.model(inputs)
        return outputs.float() if mixed else outputs

    def penalty(self) -> Tensor:
        penalty = getattr(self.model, "penalty", None)
        return penalty() if callable(penalty) else self._zero

    def _recompute(self, dropout: SharedDropout | None) -> ContextFactory:
        """Returns the context in which a checkpointed block that starts now gets the same masks."""
        at_start = dropout.remaining() if dropout else None

        @contextmanager
        def context() -> Iterator[None]:
            with at_start.remaining() if at_start else nullcontext(), self._overrides():
                yield

        return context

    def _correct(self, outputs: Tensor, targets: Tensor) -> Tensor:
        if not self.classifies:
            return self._zero
        answers = outputs.flatten() > self._threshold if self._binary else outputs.argmax(-1)
        return (answers == targets).sum(dtype=outputs.dtype)
