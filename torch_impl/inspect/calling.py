"""How a PyTorch model takes a batch: its inputs' layout, and the form of a `training_step`'s."""

import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, Literal
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn import functional

from twinrun.shared.config.schema import ModelConfig
from twinrun.shared.data.arrays import members, named, packed_like
from twinrun.shared.data.dataset import Dataset, Examples

Conversion = Callable[[Tensor], Tensor]
_IMAGE_CHANNELS = 4
_VIDEO_AXES = 5
_NEEDS_A_TRAINER = ("current_epoch", "global_step")


class UnsupportedStepError(Exception):
    """A `training_step` depends on the state of a `Trainer`."""


@dataclass(frozen=True)
class InputLayout:
    """What is done to the stored inputs for the model. The sets hold their positions."""

    channels_first: frozenset[int] = frozenset()
    """Those whose last axis is moved behind the batch axis."""
    frames: frozenset[int] = frozenset()
    """Videos that go from N, T, H, W, C to N, T, C, H, W."""
    as_float: bool = False
    """Whole numbers are cast, as a Keras `Input` casts them."""
    unpacked: bool = True
    """A list goes to `forward` by position and a dict by keyword, and not as one argument."""

    def prepare(self, inputs: Any, memory_format: torch.memory_format) -> Any:
        """Copies the inputs to the model's layout, since it may change them in place."""

        def prepared(index: int, tensor: Tensor) -> Tensor:
            if self.as_float and not tensor.is_floating_point():
                tensor = tensor.to(torch.get_default_dtype())
            if index in self.frames:
                return tensor.movedim(-1, 2).clone(memory_format=torch.contiguous_format)
            if index not in self.channels_first:
                return tensor.clone()
            return tensor.movedim(-1, 1).clone(memory_format=memory_format)

        return packed_like(inputs, itertools.starmap(prepared, enumerate(members(inputs))))

    def call(self, model: nn.Module, inputs: Any) -> Any:
        if isinstance(inputs, Tensor) or not self.unpacked:
            return model(inputs)
        return model(**inputs) if isinstance(inputs, dict) else model(*inputs)


def input_layouts(
    model: nn.Module, data: Dataset, config: ModelConfig, keras_channels_first: bool
) -> list[InputLayout]:
    """The layouts that the model might take, the likeliest first."""
    arrays = members(data.train.inputs)

    def options(shape: tuple[int, ...]) -> list[str]:
        if len(shape) < 3:
            return ["stored"]
        if config.channels != "auto":
            return [config.channels]
        looks_like_image = len(shape) == 4 and shape[-1] <= _IMAGE_CHANNELS < shape[1]
        loaded_image = data.kind == "loaded" and looks_like_image and not keras_channels_first
        likely = data.kind == "image" or loaded_image
        usual = ["first", "stored"] if likely else ["stored", "first"]
        return usual + ["frames"] * (len(shape) == _VIDEO_AXES)

    def positions(chosen: tuple[str, ...], layout: str) -> frozenset[int]:
        return frozenset(index for index, each in enumerate(chosen) if each == layout)

    names = list(named(data.train.inputs))
    try:
        keywords = isinstance(data.train.inputs, Mapping)
        bound = inspect.signature(model.forward).bind
        unpacked = bool(bound(**dict.fromkeys(names)) if keywords else bound(*names))
    except (TypeError, ValueError):
        unpacked = len(inspect.signature(model.forward).parameters) != 1
    loaded_integers = data.kind == "loaded" and any(each.dtype.kind != "f" for each in arrays)
    return [
        InputLayout(positions(chosen, "first"), positions(chosen, "frames"), as_float, unpacked)
        for as_float in (False, True)[: 1 + loaded_integers]
        for chosen in itertools.product(*(options(each.shape) for each in arrays))
    ]


def target_conversions(target: Tensor, classes: int | None) -> list[Conversion]:
    """What a PyTorch loss may want of a stored target, apart from another order of axes."""
    floats = torch.get_default_dtype()
    found: list[Conversion] = [
        lambda y: y,
        lambda y: y.to(floats),
        lambda y: y.to(floats)[..., None],
    ]
    if target.ndim > 1 and target.shape[-1] > 1:
        one_hot = bool(((target == 1).sum(-1) == 1).all() and (target.sum(-1) == 1).all())
        return found + [lambda y: y.argmax(-1)] * one_hot
    if target.ndim > 1:
        found.append(lambda y: y.squeeze(-1))
    if torch.equal(target, target.long().to(target)):
        found.append(lambda y: y.long().squeeze(-1) if y.ndim > 1 else y.long())
    if classes and target.ndim == 1:
        found.append(lambda y: functional.one_hot(y.long(), classes).to(floats))
    return found


@dataclass
class TrainingStep:
    """Runs a `LightningModule`'s `training_step`, without a `Trainer`."""

    conversions: tuple[Conversion, ...]
    """One for each target."""
    form: Literal["nested", "flat", "dict"]
    """`(x, y, w)` with lists or dicts inside; one tuple of all the tensors; or one dict of them."""
    batch_index: int = field(default=0, compare=False)

    def __call__(
        self, model: Any, inputs: Any, examples: Examples, outputs: Any = None
    ) -> tuple[Any, Tensor]:
        """Returns what `forward` gave, if it was called, and the loss. `outputs` replace those."""
        forward = model.forward
        returned = []

        def recording(*args: Any, **kwargs: Any) -> Any:
            returned.append(forward(*args, **kwargs))
            return returned[-1] if outputs is None else outputs

        pairs = zip(self.conversions, members(examples.targets), strict=True)
        targets = packed_like(examples.targets, (convert(each) for convert, each in pairs))
        arguments = [self._batch(Examples(inputs, targets, examples.weights)), self.batch_index]
        count = len(inspect.signature(model.training_step).parameters)
        with ExitStack() as stack:
            stack.enter_context(patch.object(model, "forward", recording))
            for name in ("log", "log_dict"):
                stack.enter_context(patch.object(model, name, _ignore, create=True))
            for name in _NEEDS_A_TRAINER:
                stack.enter_context(patch.object(type(model), name, _refused(name), create=True))
            result = model.training_step(*arguments[:count])
        loss = result["loss"] if isinstance(result, Mapping) else result
        return returned[0] if len(returned) == 1 else None, loss.reshape(())

    def _batch(self, examples: Examples) -> Any:
        if self.form == "flat":
            return examples.arrays
        if self.form == "dict":
            return named(examples.inputs) | named(examples.targets)
        parts = [part for part in examples if part is not None]
        return parts if len(parts) > 1 else parts[0]


def training_steps(sample: Examples, data: Dataset, layout: InputLayout) -> Iterator[TrainingStep]:
    """The batches that a `training_step` might take, the likeliest first."""

    def options(target: Tensor) -> list[Conversion]:
        moved: list[Conversion] = [lambda y: y.movedim(-1, 1).contiguous()]
        if layout.frames and target.ndim == _VIDEO_AXES:
            moved.insert(0, lambda y: y.movedim(-1, 2).contiguous())
        inputs_moved = bool(layout.channels_first or layout.frames)
        like_inputs = inputs_moved and target.ndim > 2 and target.is_floating_point()
        found = target_conversions(target, data.classes)
        return moved + found if like_inputs else found + moved * (target.ndim > 2)

    forms: list[Literal["nested", "flat", "dict"]] = ["nested", "flat", "dict"]
    for conversions in itertools.product(*map(options, members(sample.targets))):
        for form in forms[: 2 + isinstance(sample.inputs, dict)]:
            yield TrainingStep(conversions, form)


def _ignore(*args: Any, **kwargs: Any) -> None:
    pass


def _refused(name: str) -> property:
    def refuse(_: object) -> None:
        raise UnsupportedStepError(f"it reads self.{name}, so it may change as training goes on")

    return property(refuse)
