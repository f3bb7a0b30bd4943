"""How each array of a PyTorch script's batch follows from the Keras script's batch.

Single steps are compared on Keras's samples, converted in this way. That the PyTorch script's own
samples are the same ones is for the data stage to show.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from twinrun.shared.model.description import Tensors
from twinrun.shared.script.log import of_part
from twinrun.shared.script.matching import flat, lookalikes

Form = Literal["stored", "channels_first", "class_numbers", "one_hot"]
_QUANTILES = np.linspace(0, 1, 21)
_QUANTILE_ROWS = 2048
_ALIKE = 0.25


class UnmappedError(Exception):
    """An array of the PyTorch script has no counterpart. The message says which."""


@dataclass(frozen=True, kw_only=True)
class Source:
    """The Keras array that a PyTorch array comes from: scaled, put into `form`, and reshaped."""

    name: str
    form: Form
    shape: tuple[int, ...]
    """Of one sample in PyTorch."""
    scale: list[float] = field(default_factory=lambda: [1.0])
    offset: list[float] = field(default_factory=lambda: [0.0])
    """This and `scale` make up for what one model does to its input itself. They have one value,
    one for each channel, or one for each value of a sample."""

    @property
    def is_scaled(self) -> bool:
        return (self.scale, self.offset) != ([1.0], [0.0])

    def scaling(self, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        """`scale` and `offset`, to be broadcast against Keras's samples of this shape."""
        scale, offset = (
            np.reshape(each, shape if len(each) == math.prod(shape) else -1)
            for each in (self.scale, self.offset)
        )
        return scale, offset

    def expected(self, keras: np.ndarray) -> np.ndarray:
        """What PyTorch should be given for these samples, still with Keras's axes."""
        if self.form == "class_numbers":
            return np.asarray(keras.argmax(axis=-1))
        if self.form == "one_hot":
            classes = math.prod(self.shape) // keras[0].size
            return np.asarray(keras[..., None] == np.arange(classes))
        if not self.is_scaled:
            return keras
        scale, offset = (each.astype(np.float32) for each in self.scaling(keras.shape[1:]))
        return np.asarray(keras * scale + offset, np.float32)

    def with_keras_axes(self, given: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """What PyTorch was given, laid out as `expected` samples of this shape are."""
        if self.form != "channels_first":
            return given.reshape(-1, *shape)
        channels = self.with_channels(shape)[-1]
        return given.reshape(len(given), channels, -1).swapaxes(1, 2).reshape(-1, *shape)

    def with_channels(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape with the channels last, which a flat Keras sample takes from PyTorch's."""
        return shape if len(shape) > 1 else (*self.shape[1:], self.shape[0])


Mapping = dict[str, Source]
"""By the name of the PyTorch array."""


def find_mapping(keras: Tensors, torch: Tensors) -> Mapping:
    """Pairs arrays by their shapes, then by their values, and last by their order."""
    mapping: Mapping = {}
    for name, given in torch.items():
        allowed = of_part(keras, "input")
        if not name.startswith("input"):  # An autoencoder's target is its input.
            allowed = of_part(keras, "target") | of_part(keras, "weight") | allowed
        taken = [each.name for other, each in mapping.items() if other[0] == name[0]]
        options = [
            Source(name=other, form=form, shape=given.shape[1:])
            for other, array in allowed.items()
            for form in _forms(array, given)
        ]
        if not options:
            shapes = ", ".join(str(each.shape[1:]) for each in allowed.values())
            raise UnmappedError(
                f"a sample's {name.partition(' ')[0]} has the shape {given.shape[1:]} in PyTorch, "
                f"which none of Keras's can be given: {shapes}"
            )
        best = min(options, key=lambda each: (_unlike(each, keras, given), each.name in taken))
        layouts = [each for each in options if each.name == best.name]
        if len(layouts) > 1:
            best = max(layouts, key=lambda each: _likeness(each, keras[best.name], given))
        mapping[name] = best
    return mapping


def with_scaling(mapping: Mapping, name: str, scale: np.ndarray, offset: np.ndarray) -> Mapping:
    """Scales whatever comes from the Keras input of this name."""
    if np.ptp(scale) == np.ptp(offset) == 0:
        scale, offset = scale[:1], offset[:1]
    scaling = {"scale": scale.tolist(), "offset": offset.tolist()}
    return {
        n: replace(each, **scaling) if each.name == name else each for n, each in mapping.items()
    }


def _forms(keras: np.ndarray, given: np.ndarray) -> Iterator[Form]:
    shape, wanted = ([n for n in each.shape[1:] if n != 1] for each in (keras, given))
    size, wanted_size = math.prod(shape), math.prod(wanted)
    if size == wanted_size:
        moved = [*shape[-1:], *shape[:-1]]
        is_flat_image = keras.ndim == 2 and len(wanted) > 1 and given.shape[1] > 1
        can_move = is_flat_image or (len(shape) > 1 and keras.shape[-1] > 1)
        if shape == wanted or not (can_move and moved == wanted):
            yield "stored"
        if can_move and (moved == wanted or shape != wanted):
            yield "channels_first"
    elif shape and size == wanted_size * keras.shape[-1] and given.dtype.kind in "iu":
        yield "class_numbers"
    elif wanted and wanted_size == size * given.shape[-1] and np.isin(given[:64], (0, 1)).all():
        yield "one_hot"


def _unlike(source: Source, keras: Tensors, given: np.ndarray) -> bool:
    arrays = source.expected(keras[source.name][:_QUANTILE_ROWS]), given[:_QUANTILE_ROWS]
    one, other = (np.quantile(each.astype(np.float64), _QUANTILES) for each in arrays)
    return bool(np.abs(one - other).mean() > _ALIKE * np.abs(one).mean())


def _likeness(source: Source, keras: np.ndarray, given: np.ndarray) -> float:
    laid_out = source.with_keras_axes(given, keras.shape[1:])
    return float(np.median(lookalikes(flat(laid_out), flat(keras))[2]))
