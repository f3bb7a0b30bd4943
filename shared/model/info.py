"""Facts about a model as the user wrote it, before twinrun changes it for a comparison."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from twinrun.shared.model.description import Description
from twinrun.shared.model.recipe import Recipe

LISTED_OPERATIONS = 10


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    """A worker's report on its model: structure, optimizer, loss, and what twinrun changed."""

    description: Description
    recipe: Recipe
    untrained: list[str]
    """The tensors that do not train: frozen, given no gradient, or in no optimizer."""
    loaded: list[str] = field(default_factory=list)
    """The tensors that were loaded rather than initialized. Known only for Keras."""
    low_precision: list[str] = field(default_factory=list)
    """What twinrun cast up to full precision, such as `bfloat16 weights`."""
    half_layers: list[str] = field(default_factory=list)
    """The layers that would have computed in that precision."""
    averages_weights: bool = False
    gradient_hooks: bool = False
    squares_each_row: bool = False
    """Its optimizer squares an embedding's sparse gradient rows before it sums repeated ones."""
    tf32: dict[str, bool] = field(default_factory=dict)
    """Whether the model's code leaves TF32 on for `matrix products`, `convolutions`."""
    eval_undone: list[str] = field(default_factory=list)
    """The modules that were built in evaluation mode, until `model.train()` was called."""
    warnings: list[str] = field(default_factory=list)
    """The framework's warnings during the first pass."""
    operations: dict[str, list[str]] = field(default_factory=dict)
    """By layer or output, what ran on the way to it from the layers before, with file and line."""
    dropout_switched_off: list[str] = field(default_factory=list)
    """Keras `Dropout` layers that a nested model's `training=False` has switched off."""
    run_notes: list[str] = field(default_factory=list)
    """What else the user should know of how it runs, such as under which Keras."""

    @property
    def notes(self) -> list[str]:
        """Sentences for the user on what twinrun replaced or cast in this model."""
        widened = [f"twinrun widened the model's {each}." for each in self.low_precision]
        return self.recipe.notes + widened + self.run_notes


@contextmanager
def collecting_warnings(into: list[str]) -> Iterator[None]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    about_training = (w for w in caught if w.category in (UserWarning, RuntimeWarning))
    into += dict.fromkeys(" ".join(str(each.message).split()) for each in about_training)
