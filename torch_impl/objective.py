"""What a pass over a batch computes, as one module that DDP can wrap and that can be compiled."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from torch_impl.building import Loss
from torch_impl.inspect.describe import Traced
from torch_impl.inspect.dropout import Masks
from torch_impl.inspect.recomputation import on_each_block
from twinrun.shared.train.replica import ReplicaSpec


def model_input(inputs: Tensor, images: bool, channels_last: bool) -> Tensor:
    """A copy, since a model may change its input in place."""
    if not images:
        return inputs.clone()
    layout = torch.channels_last if channels_last else torch.contiguous_format
    return inputs.movedim(-1, 1).clone(memory_format=layout)


class Objective(nn.Module):
    def __init__(
        self,
        spec: ReplicaSpec,
        model: nn.Module,
        adapted: Callable[[], AbstractContextManager[Any]] | None,
        loss: Loss,
        traced: Traced,
        channels_last: bool,
        device: torch.device,
    ) -> None:
        super().__init__()
        description = traced.description
        self.model, self.loss, self._adapted = model, loss, adapted
        self._images, self._channels_last = spec.data.kind == "image", channels_last
        self._arrangements = [arrangement.on(device) for arrangement in traced.masks]
        self._mixed = spec.config.precision == "bfloat16"
        self._classifies, self._binary = (
            bool(spec.data.classes),
            description.output_shape in ((), (1,)),
        )
        self._threshold = 0.5 if description.output.ends_in("sigmoid") else 0.0
        self._checkpoints = traced.checkpoints
        self._zero = torch.zeros((), device=device)

    def forward(
        self, inputs: Tensor, targets: Tensor, masks: list[Tensor]
    ) -> tuple[Tensor, Tensor]:
        """What is minimized; and apart from it the loss, penalty and correct answers."""
        return self.figures(self.outputs(inputs, masks), targets)

    def figures(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        loss, penalty = self.loss(outputs, targets), self.penalty()
        figures = [loss.detach(), penalty.detach(), self._correct(outputs.detach(), targets)]
        return loss if penalty is self._zero else loss + penalty, torch.stack(figures)

    def outputs(self, inputs: Tensor, masks: list[Tensor]) -> Tensor:
        inputs = model_input(inputs, self._images, self._channels_last)
        shared = Masks(masks, self._arrangements) if masks else None
        with (
            torch.autocast(inputs.device.type, torch.bfloat16) if self._mixed else nullcontext(),
            on_each_block(lambda: self._again(shared)) if self._checkpoints else nullcontext(),
            shared or nullcontext(),
            self._adapted() if self._adapted else nullcontext(),
        ):
            outputs: Tensor = self.model(inputs)
        return outputs.float() if self._mixed else outputs

    def _again(self, masks: Masks | None) -> Callable[[], AbstractContextManager[None]]:
        """The context in which a checkpointed block that starts now computes the same again."""
        left = masks.remaining() if masks else None

        @contextmanager
        def context() -> Iterator[None]:
            with left.remaining() if left else nullcontext(), (self._adapted or nullcontext)():
                yield

        return context

    def penalty(self) -> Tensor:
        penalty = getattr(self.model, "penalty", None)
        return penalty() if callable(penalty) else self._zero

    def _correct(self, outputs: Tensor, targets: Tensor) -> Tensor:
        if not self._classifies:
            return self._zero
        answers = outputs.flatten() > self._threshold if self._binary else outputs.argmax(-1)
        return (answers == targets).sum(dtype=outputs.dtype)
