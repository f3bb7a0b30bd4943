"""Inferring whether the inputs are images, vectors or tokens, and converting them."""

import math
from dataclasses import replace

import numpy as np

from twinrun.shared.config.schema import DataConfig
from twinrun.shared.data.dataset import InputKind
from twinrun.shared.data.samples import Rows, require_one_shape
from twinrun.shared.data.values import ValueStats, narrowest, unscaled
from twinrun.shared.errors import InputError

MNIST_PIXELS = 28 * 28
_USUAL_CHANNELS = (1, 3, 4)
_SMALLEST_SIDE = 8
_SMALLEST_FLAT_IMAGE = 16 * 16
_BRIGHT = 128
"""Images nearly always reach this value. Letters and small counts do not."""
Inputs = tuple[list[np.ndarray], InputKind, float]
"""Each split's inputs, their kind, and what to divide them by unless they are standardized."""


def convert_inputs(
    parts: list[Rows], stored_as: str, config: DataConfig, notes: list[str]
) -> Inputs:
    for rows in parts:
        rows.require_numbers()
    is_nhwc = stored_as == "images" and len(config.shape or ()) != 1
    # Image files take their size from `data.shape`, but always have a channel axis.
    shape = (*config.shape, 1)[:3] if config.shape and is_nhwc else config.shape
    parts = [replace(rows, values=_reshaped(rows, shape)) for rows in parts]
    require_one_shape(parts)
    stats = ValueStats.of(*(rows.values for rows in parts))
    kind: InputKind
    if config.inputs != "auto":
        kind = config.inputs
    else:
        kind = "image" if is_nhwc else _infer_kind(parts[0], stats, stored_as, config, notes)

    arrays = [rows.values for rows in parts]
    if kind == "tokens":
        _require_tokens(parts, config)
    if kind == "image" and not is_nhwc:
        arrays = _as_nhwc(parts, config, notes)
    if kind == "image" or config.normalize == "pixels":
        _require_one_scale(parts)
        arrays = [unscaled(array) for array in arrays] if stats.scaled_bytes else narrowest(arrays)
        return arrays, kind, _pixel_scale(stats, config, notes)
    spans_bytes = stats.plain_bytes and stats.high == 255
    if kind == "vector" and config.normalize == "auto" and spans_bytes:
        notes.append("The inputs stay in 0..255; data.normalize=pixels divides them by 255.")
    return narrowest(arrays), kind, 1.0


def _reshaped(rows: Rows, shape: tuple[int, ...] | None) -> np.ndarray:
    values = rows.values if rows.values.ndim > 1 else rows.values[:, None]
    have = values.shape[1:]
    if shape is None or tuple(shape) == have:
        return values
    have_axes, wanted_axes = ([n for n in lengths if n > 1] for lengths in (have, shape))
    # Any other change of shape would scramble the values.
    if math.prod(shape) == math.prod(have):
        if have_axes == wanted_axes or len(have_axes) == 1 or len(wanted_axes) == 1:
            return values.reshape(-1, *shape)
        if len(have) == 3 and tuple(shape) == (*have[1:], have[0]):
            return values.transpose(0, 2, 3, 1)
    raise InputError(
        f"data.shape={_format_shape(shape)} does not fit {rows.source}, where a sample has shape "
        f"{_format_shape(have)}. Correct data.shape, or remove it."
    )


def _infer_kind(
    rows: Rows, stats: ValueStats, stored_as: str, config: DataConfig, notes: list[str]
) -> InputKind:
    shape = rows.values.shape[1:]
    could_be_pixels = stats.plain_bytes or stats.scaled_bytes
    if len(shape) == 2:
        return _infer_two_axes(rows, stats, notes)
    if len(shape) > 2:
        return "image" if len(shape) == 3 else "vector"
    if config.shape is None and could_be_pixels:
        if shape == (MNIST_PIXELS,):
            return "image"
        bright = stats.high >= _BRIGHT or (stats.scaled_bytes and not stats.binary)
        squares = ((side := math.isqrt(shape[0] // depth), side, depth) for depth in (1, 3))
        image = next((each for each in squares if math.prod(each) == shape[0]), None)
        if bright and shape[0] >= _SMALLEST_FLAT_IMAGE and image:
            raise InputError(
                f"{rows.source} has rows of {shape[0]:,} bytes, which may or may not be pixels. "
                f"Set data.shape (perhaps {_format_shape(image)}), or data.inputs=vector or tokens."
            )
    if not stats.whole or stats.low < 0:
        return "vector"
    # `data.shape=[784]` asks for flat pixels, which are not tokens.
    flattened = could_be_pixels and config.shape is not None
    if rows.values.dtype.kind in "iu" and not (stored_as == "table" or stats.binary or flattened):
        notes.append("Rows of integers are read as tokens; data.inputs=vector reads quantities.")
        return "tokens"
    notes.append("Rows of whole numbers are read as quantities; data.inputs=tokens reads tokens.")
    return "vector"


def _infer_two_axes(rows: Rows, stats: ValueStats, notes: list[str]) -> InputKind:
    """A sample with two axes is a grey image, or a sequence of feature vectors."""
    height, width = rows.values.shape[1:]
    is_square = height == width >= _SMALLEST_SIDE
    has_shades = stats.plain_bytes or (stats.scaled_bytes and not stats.binary)
    if stats.plain_bytes and stats.high < _BRIGHT and not is_square:
        raise InputError(
            f"{rows.source} has {height}x{width} samples of small whole numbers, which may be "
            "images or sequences. Set data.inputs=image, vector or tokens."
        )
    if is_square or has_shades:
        if not (is_square and has_shades):
            notes.append(
                f"Samples of {height}x{width} are read as grey images; "
                "data.inputs=vector reads sequences."
            )
        return "image"
    notes.append(
        f"Samples are read as sequences of {height} steps with {width} features; "
        "data.inputs=image reads images."
    )
    return "vector"


def _as_nhwc(parts: list[Rows], config: DataConfig, notes: list[str]) -> list[np.ndarray]:
    arrays = [rows.values for rows in parts]
    shape = arrays[0].shape[1:]
    if len(shape) == 1 and (side := math.isqrt(shape[0])) ** 2 == shape[0]:
        notes.append(
            f"Rows of {shape[0]:,} values are read as {side}x{side} grey images; "
            "data.shape or data.inputs=vector reads them otherwise."
        )
        return [array.reshape(-1, side, side, 1) for array in arrays]
    if len(shape) == 2:
        return [array[..., None] for array in arrays]
    if len(shape) == 3:
        # Whether the first axis, and the last, could be the channels.
        first, last = shape[0] in _USUAL_CHANNELS, shape[2] in _USUAL_CHANNELS
        if first == last and config.shape is None:
            first, last = shape[1] == shape[2], shape[0] == shape[1]
        if first and not last:
            notes.append(f"Images of shape {_format_shape(shape)} are read as channels first.")
            return [array.transpose(0, 2, 3, 1) for array in arrays]
        if config.shape is not None or (last and not first):
            return arrays
    raise InputError(
        f"{parts[0].source} has samples of shape {_format_shape(shape)}, which leaves an image's "
        "axes open. Set data.shape=[height,width,channels], or data.inputs=vector."
    )


def _pixel_scale(stats: ValueStats, config: DataConfig, notes: list[str]) -> float:
    if stats.scaled_bytes or stats.plain_bytes:
        return 1.0 if stats.plain_bytes and config.normalize == "none" else 255.0
    extent = f"{stats.low:.4g}..{stats.high:.4g}"
    if config.normalize == "pixels":
        raise InputError(
            f"data.normalize=pixels needs bytes, but the inputs are other numbers in {extent}. "
            "Set data.normalize=none or standardize."
        )
    if config.normalize == "auto" and not 0 <= stats.low <= stats.high <= 1:
        notes.append(
            f"The pixels are not bytes, and stay in {extent}; "
            "data.normalize=standardize rescales them."
        )
    return 1.0


def _require_one_scale(parts: list[Rows]) -> None:
    dim = min(parts, key=lambda rows: float(rows.values.max()))
    bright = max(parts, key=lambda rows: float(rows.values.max()))
    if 0 < dim.values.max() <= 1 and float(bright.values.max()) >= _BRIGHT:
        raise InputError(
            f"The pixels of {dim.source} go up to 1, but those of {bright.source} go up to "
            f"{bright.values.max()}. Scale both or neither."
        )


def _require_tokens(parts: list[Rows], config: DataConfig) -> None:
    if config.normalize not in ("auto", "none"):
        raise InputError(
            f"data.normalize={config.normalize} does not apply to the tokens of {parts[0].source}. "
            "Remove it, or set data.inputs=vector."
        )
    for rows in parts:
        rows.reject(
            (rows.values < 0) | (rows.values >= np.int64(2**31)) | (rows.values % 1 != 0),
            "is not a token, a whole number in 0..2147483647. Mend it, or set data.inputs=vector.",
        )


def _format_shape(shape: tuple[int, ...]) -> str:
    return f"[{','.join(map(str, shape))}]"
