"""What a side is like as the user wrote it, before twinrun changes anything for a comparison."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from twinrun.shared.model.description import Description
from twinrun.shared.model.recipe import Recipe


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    description: Description
    recipe: Recipe
    untrained: list[str]
    """The tensors that do not train: frozen, given no gradient, or in no optimizer."""
    loaded: list[str] = field(default_factory=list)
    """The tensors whose values were loaded and not drawn. Only Keras tells."""
    low_precision: list[str] = field(default_factory=list)
    """What was widened, such as `bfloat16 weights`."""
    half_layers: list[str] = field(default_factory=list)
    """The layers that would have computed in that precision."""
    averages_weights: bool = False
    gradient_hooks: bool = False
    squares_each_row: bool = False
    """It has an embedding, and an optimizer to which the rows of a sparse gradient matter."""
    tf32: dict[str, bool] = field(default_factory=dict)
    """Whether the model's own code leaves TF32 on for `matrix products`, `convolutions`."""
    eval_undone: list[str] = field(default_factory=list)
    """The modules that were built in evaluation mode, until `model.train()` was called."""
    warnings: list[str] = field(default_factory=list)
    """The framework's own, from the first pass."""

    @property
    def notes(self) -> list[str]:
        """For a run, which has no verdict to state its scope."""
        widened = [f"twinrun widened the model's {each}." for each in self.low_precision]
        return self.recipe.notes + widened


@contextmanager
def collecting_warnings(into: list[str]) -> Iterator[None]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    about_training = (w for w in caught if w.category in (UserWarning, RuntimeWarning))
    into += dict.fromkeys(" ".join(str(each.message).split()) for each in about_training)
