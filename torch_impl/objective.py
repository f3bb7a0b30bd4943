"""The forward pass and the loss as one module, for DDP to wrap and PyTorch to compile."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torch_impl.compat import ContextFactory, on_checkpoint
from torch_impl.inspect.describe import TracedModel
from torch_impl.inspect.hooks import HookedModel
from torch_impl.inspect.sampling import SharedSampler, UnfusedAttention
from torch_impl.losses import Loss
from twinrun.shared.data.arrays import mapped, members
from twinrun.shared.data.dataset import Examples


class Computed(NamedTuple):
    """The results of a pass. What is minimized is the loss plus any penalty."""

    returned: Any
    """What `forward` gave. None if a `training_step` does not call it."""
    loss: Tensor
    penalty: Tensor | None

    @property
    def total(self) -> Tensor:
        return self.loss if self.penalty is None else self.loss + self.penalty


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
        self._mask_orders = [order.on(device) for order in traced.mask_orders]
        self._noise_orders = [order.on(device) for order in traced.evaluation_orders]
        self.classifies = False
        """Whether to count the correct answers."""
        self.adds_penalty = True
        """Whether to add what the model's `penalty` method gives. A script adds its own."""
        self._threshold = 0.5 if traced.description.output.ends_in("sigmoid") else 0.0
        self._zero = torch.zeros((), device=device)

    def forward(
        self, examples: Examples, masks: list[Tensor]
    ) -> tuple[Tensor, Tensor | None, Tensor]:
        """Returns the loss, any penalty, and their `metrics`."""
        found = self.compute(examples, masks)
        return found.loss, found.penalty, self.metrics(found, examples)

    def compute(
        self, examples: Examples, masks: list[Tensor], *, training: bool = True, outputs: Any = None
    ) -> Computed:
        """`training` says which sites the masks are for. `outputs` replace the model's."""
        inputs = self.hooked.model_inputs(examples.inputs)
        orders = self._mask_orders if training else self._noise_orders
        sampler = SharedSampler(zip(masks, orders, strict=False), training) if masks else None
        mixed = self.hooked.autocast
        recomputes = self.traced.uses_checkpointing
        with (
            torch.autocast(self.device.type, torch.bfloat16) if mixed else nullcontext(),
            on_checkpoint(lambda: self._recompute(sampler)) if recomputes else nullcontext(),
            self._modes(sampler),
        ):
            returned, loss = self.hooked.run(inputs, examples, outputs)
        if mixed:
            returned = mapped(_full_precision, returned)
        if loss is not None:
            return Computed(returned, _full_precision(loss), None)
        penalty = getattr(self.model, "penalty", None) if self.adds_penalty else None
        return Computed(
            returned, self.loss(returned, examples), penalty() if callable(penalty) else None
        )

    def metrics(self, found: Computed, examples: Examples) -> Tensor:
        """A vector of the loss, the penalty and the number of correct answers."""
        penalty = self._zero if found.penalty is None else found.penalty.detach()
        return torch.stack([found.loss.detach(), penalty, self._correct(found.returned, examples)])

    @contextmanager
    def _modes(self, sampler: SharedSampler | None) -> Iterator[None]:
        widens = self.hooked.half.computes_in and not self.hooked.autocast
        with (
            sampler or nullcontext(),
            self.hooked.half if widens else nullcontext(),
            UnfusedAttention() if sampler and self.traced.drops_attention else nullcontext(),
        ):
            yield

    def _recompute(self, sampler: SharedSampler | None) -> ContextFactory:
        """Returns the context in which a checkpointed block that starts now gets the same masks."""
        at_start = sampler.remaining() if sampler else None
        return lambda: self._modes(at_start.remaining() if at_start else None)

    def _correct(self, returned: Any, examples: Examples) -> Tensor:
        if not self.classifies:
            return self._zero
        (targets,) = members(examples.targets)
        outputs = self.traced.in_keras_order(returned)["output"].detach().reshape(len(targets), -1)
        answers = outputs.argmax(1) if outputs.shape[1] > 1 else outputs[:, 0] > self._threshold
        labels = targets.argmax(1) if targets[0].numel() > 1 else targets.flatten()
        return (answers == labels).sum(dtype=self._zero.dtype)


def _full_precision(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype == torch.bfloat16 else value
