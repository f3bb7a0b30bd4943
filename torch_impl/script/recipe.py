"""Gives a script's model Keras's batches, with the loss and the update that it was seen to use."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.optim import Optimizer

from torch_impl.compat import flattened, tensors_in
from torch_impl.inspect.hooks import HookedModel
from torch_impl.losses import Loss
from torch_impl.recipe import ListScheduler, RecipeBuilder
from torch_impl.script.calls import Call, is_input, sources_of
from torch_impl.script.lifting import LiftedLosses
from torch_impl.script.operations import widened
from torch_impl.script.training import Training
from torch_impl.trainer import trial
from torch_impl.trainer.hooks import TrainerHooks, parameters_of
from torch_impl.updater import Updater
from twinrun.shared.data.arrays import members
from twinrun.shared.data.dataset import Examples
from twinrun.shared.model.optimizer import Clip
from twinrun.shared.script.gradients import GradientPath
from twinrun.shared.script.log import PARTS
from twinrun.shared.script.mapping import Mapping, Source
from twinrun.shared.script.tape import Program, UnsupportedLossError


class Adapter:
    """Converts Keras's batch to the arguments and the targets that the script's code takes."""

    def __init__(self, call: Call, losses: LiftedLosses, mapping: Mapping) -> None:
        self.mapping = mapping
        self._call = call
        self._losses = losses

    def arguments(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        """A forward pre-hook, so that the tracing of layouts sees what it does."""
        keras = {f"input {at}": each for at, each in enumerate(tensors_in(args, kwargs))}
        device = keras["input 0"].device
        sources = (each for name, each in self.mapping.items() if name.startswith("input"))
        leaves, nest = flattened(self._call.arguments)
        for at, leaf in enumerate(leaves):
            if is_input(leaf, self._call.size):
                leaves[at] = _converted(source := next(sources), keras[source.name], leaf.dtype)
            elif isinstance(leaf, Tensor):
                leaves[at] = widened(leaf, device)
                if leaf.ndim > 1 and leaf.shape[1] == self._call.size and not leaf.any():
                    size = len(keras["input 0"])  # A recurrent layer's first state.
                    leaves[at] = leaves[at].new_zeros(len(leaf), size, *leaf.shape[2:])
        return nest(leaves)

    def run(
        self, program: Program, modules: list[nn.Module], outputs: Any, batch: Examples, rows: slice
    ) -> Tensor:
        """What the program gives for some rows of a batch."""
        parts = zip(PARTS, batch, strict=True)
        keras = {f"{n} {at}": x for n, part in parts for at, x in enumerate(members(part))}
        size, device = len(keras["input 0"]), keras["input 0"].device
        targets = []
        for at, (shape, dtype) in enumerate(self._losses.forms):
            source = self.mapping[f"target {at}"]
            targets.append(_converted(source, keras[source.name][rows], dtype).reshape(-1, *shape))
        sources = sources_of(modules, outputs)

        def source_of(name: Any) -> Tensor:
            tensor = sources[name] if isinstance(name, int) else getattr(*name)
            is_batch = not isinstance(tensor, nn.Parameter) and is_input(tensor, size)
            return tensor[rows].clone() if is_batch else tensor

        given = [each.clone() for each in targets]
        results = program(source_of, given, lambda constant: widened(constant, device))
        return torch.stack([each.sum() for each in results]).sum()


def _converted(source: Source, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    shape = tuple(tensor.shape[1:])
    dtype = torch.get_default_dtype() if dtype.is_floating_point else dtype
    if source.is_scaled:
        wide = {"dtype": torch.get_default_dtype(), "device": tensor.device}
        scale, offset = (torch.tensor(each, **wide) for each in source.scaling(shape))  # type: ignore[arg-type]
        tensor = tensor * scale + offset
    if source.form == "class_numbers":
        tensor = tensor.argmax(-1)
    elif source.form == "one_hot":
        tensor = functional.one_hot(tensor.long(), source.shape[-1])
    elif source.form == "channels_first":
        if (with_channels := source.with_channels(shape)) != shape:
            tensor = tensor.reshape(len(tensor), *with_channels)
        tensor = tensor.movedim(-1, 1).contiguous()
    if tensor.shape[1:] != source.shape:
        tensor = tensor.reshape(len(tensor), *source.shape)
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


class _Clipping(TrainerHooks):
    """Clips as the script was seen to."""

    observed: Clip | None = None

    @property
    def sees_gradients(self) -> bool:
        return bool(self.observed)

    def before_update(self, optimizer: Optimizer) -> None:
        how, limit = self.observed or ("", 0.0)
        parameters = parameters_of(optimizer)
        if how == "clipvalue":
            nn.utils.clip_grad_value_(parameters, limit)
        elif how:
            for together in [parameters] if how == "global_clipnorm" else parameters:
                nn.utils.clip_grad_norm_(together, limit)


class ObservedRecipe(RecipeBuilder):
    """The script's optimizer and loss, in the place of any that the model declares."""

    def __init__(
        self,
        training: Training,
        loss: Loss,
        path: GradientPath,
        rates: np.ndarray,
        *arguments: Any,
    ) -> None:
        self._training = training
        self._loss = loss
        self._path = path
        self._rates = rates
        super().__init__(*arguments)

    def loss(self, hooked: HookedModel, sample: Examples) -> Loss:
        self.recipe.chose("loss", "factory", "the script's")
        return self._loss

    def skip_training_step(self, advice: str) -> None:
        """What it does is in the observed loss."""

    def _choose_hooks(self, optimizer: Optimizer) -> None:
        self.hooks.clip, self.hooks.changes_gradients = trial.measured_clip(self.hooks, optimizer)

    def _choose_updater(self) -> tuple[Updater, Callable[[], Updater]]:
        self.hooks = hooks = _Clipping(self.model, self.config.trainer, 1)
        hooks.observed = self._path.clip

        def make() -> Updater:
            optimizer = self._training.new_optimizer()
            return Updater(optimizer, self.weights, hooks, ListScheduler(optimizer, self._rates))

        self.recipe.chose("optimizer", "factory", type(self._training.optimizer).__name__)
        self.recipe.follows_plan = False
        return make(), make


def observed_loss(
    training: Training,
    losses: LiftedLosses,
    adapter: Adapter,
    factor: float,
    sizes: list[int],
    *,
    is_update: bool,
) -> Loss:
    """The script's loss, for batches of these `sizes`. `is_update`: one is a whole update's."""
    programs = {size: losses.training.for_batch(size, is_update=is_update) for size in sizes}
    if unknown := [size for size in sizes if not programs[size]]:
        raise UnsupportedLossError(f"it has no batch of {unknown[0]}, and its loss needs the size")

    def loss(outputs: Any, batch: Examples) -> Tensor:
        start = 0
        total = torch.zeros((), device=batch.arrays[0].device)
        # The one other size is that of the batch for tracing, whose loss is not used.
        for program, size, count in programs.get(len(batch.arrays[0])) or ():
            rows = slice(start, start := start + size)
            total = total + factor * count * adapter.run(
                program, training.modules, outputs, batch, rows
            )
        return total

    return loss
