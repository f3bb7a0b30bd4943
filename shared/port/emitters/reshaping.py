"""Layers and operations that move, pad, repeat or resize."""

from dataclasses import replace
from typing import Any

import numpy as np

from twinrun.shared.data.arrays import members
from twinrun.shared.port.code import Expression, Slot, call, code, method
from twinrun.shared.port.emitters.convolution import last_axis_first, zero_pad
from twinrun.shared.port.emitters.registry import layer, operation, require, single
from twinrun.shared.port.program import construct
from twinrun.shared.port.writer import Tensor, Writer, channels_first, keras_order, without

_INTERPOLATIONS = {"nearest": "nearest-exact", "bilinear": "bilinear", "bicubic": "bicubic"}


@layer("Flatten")
def _flatten(w: Writer, x: Tensor, data_format: str) -> Tensor:
    if x.rank < 3:
        return w.step(code("{}[:, None]", x)) if x.rank == 1 else x
    wanted = (0, *range(2, x.rank), 1) if data_format == "channels_first" else keras_order(x.rank)
    moving = [[axis for axis in order if x.shape[axis] != 1] for order in (x.order, wanted)]
    features = None
    if moving[0] != moving[1]:
        plain = x.order == channels_first(x.rank) and data_format != "channels_first"
        if plain and None not in x.shape[1:] and _only_into_dense(w, w.node.outputs[0]):
            features = x.shape[1:]
        elif plain:
            value = method(method(x, "movedim", 1, -1), "flatten", 1)
            made = construct("keras_compat.Flatten")
            return replace(w.function_or_layer(value, x, made), order=(0, 1))
        else:
            x = w.arranged(x, wanted)
    flat = w.function_or_layer(method(x, "flatten", 1), x, construct("nn.Flatten"))
    return replace(flat, order=(0, 1), features=features)  # type: ignore[arg-type]


def _only_into_dense(w: Writer, value: int) -> bool:
    """Whether only dropout and plain `Dense` layers get the features, so their order is free."""
    function = w.function
    # After Keras's own permutation, `check` could not tell which order the features are in.
    if value in members(function.outputs) or w.graph.moves_axes:
        return False
    for node in (each for each in function.nodes if value in each.needs):
        if node.scope != w.node.scope or node.layer is None:
            return False
        described = w.graph.layers[node.layer]
        if node.operation == "Dropout" and not described.settings["noise_shape"]:
            if not _only_into_dense(w, node.outputs[0]):
                return False
            continue
        if node.operation != "Dense" or sum(n.layer == node.layer for n in function.nodes) > 1:
            return False
        key = described.variables["kernel"]
        kernel = w.graph.variables[key]
        traced = (each and each.function for each in (kernel.regularizer, kernel.constraint))
        if any(traced) or w.graph.is_read(key):
            return False
    return True


@layer("ZeroPadding?D")
def _zero_padding(w: Writer, x: Tensor, padding: Any, data_format: str = "channels_last") -> Tensor:
    return zero_pad(w, w.for_convolution(x, data_format), np.reshape(padding, (-1, 2)).tolist())


@layer("UpSampling?D")
def _up_sampling(
    w: Writer,
    x: Tensor,
    size: Any,
    data_format: str = "channels_last",
    interpolation: str = "nearest",
) -> Tensor:
    x = w.for_convolution(x, data_format)
    if interpolation not in ("nearest", "bilinear"):
        options = _interpolation(interpolation, antialias=False, shrinks=False)
        return w.step(call("F.interpolate", x, scale_factor=single(size), **options), x)
    made = construct(
        "nn.Upsample", scale_factor=(single(size), None), mode=(interpolation, "nearest")
    )
    return w.apply(w.attribute(made), x)


def _interpolation(name: str, *, antialias: bool, shrinks: bool) -> dict[str, Any]:
    require(name in _INTERPOLATIONS, f"{ascii(name)[:20]} interpolation")
    # Only PyTorch's antialiased kernel has TensorFlow's cubic, and it differs only in shrinking.
    require(name != "bicubic" or antialias or not shrinks, "bicubic shrinking without antialias")
    smooth = name == "bicubic" or (antialias and name != "nearest")
    return {"mode": _INTERPOLATIONS[name]} | ({"antialias": True} if smooth else {})


@operation("resize")
def _resize(
    w: Writer, x: Tensor, size: Any, method: str, preserve_aspect_ratio: bool, antialias: bool
) -> Tensor:
    require(x.rank == 4 and isinstance(size, list), "resizing anything but a batch to a known size")
    require(not preserve_aspect_ratio, "the setting preserve_aspect_ratio=True")
    pairs = zip(x.shape[1:3], w.output.shape[1:3], strict=True)
    shrinks = any(None in pair or pair[0] > pair[1] for pair in pairs)  # type: ignore[operator]
    options = _interpolation(method, antialias=antialias, shrinks=shrinks)
    x = w.for_convolution(x, "channels_last")
    return w.step(call("F.interpolate", x, tuple(size), **options), x)


@operation("Reshape")
def _reshape(w: Writer, x: Any, shape: Any) -> Tensor:
    require(isinstance(shape, list), "a reshape to a shape that is a tensor")
    x = w.tensor(x)
    wanted = w.output.shape
    long = [axis for axis in range(x.rank) if x.shape[axis] != 1]
    keeps_batch = x.shape[:1] == wanted[:1] == (None,) and _is_first_length(shape[0], x, wanted)
    if [axis for axis in x.order if axis in long] != long:
        x = w.arranged(x)
    if keeps_batch and len(wanted) == 2 and x.rank > 1:
        return w.step(method(x, "flatten", 1))
    if (
        keeps_batch
        and x.rank == 2
        and wanted[1:] == (1, 1, x.shape[1])
        and not w.graph.channels_first
    ):
        return w.step(code("{}[:, :, None, None]", x), order=channels_first(4))
    sizes = [
        Slot("size", known) if known else given for known, given in zip(wanted, shape, strict=True)
    ]
    if wanted.count(None) == 1:
        sizes[wanted.index(None)] = -1
    return w.step(method(x, "reshape", *(sizes or [()])))


def _is_first_length(given: Any, x: Tensor, wanted: Any) -> bool:
    if None in (*x.shape[1:], *wanted[1:]):
        return bool(given == code("{}.shape[{}]", x, x.order.index(0)))
    return bool(np.prod(x.shape[1:]) == np.prod(wanted[1:]))  # type: ignore[arg-type]


@operation("Transpose")
def _transpose(w: Writer, x: Any, permutation: list[int]) -> Tensor:
    """Nothing moves until a later step needs it to."""
    x = w.tensor(x)
    moved = [each % x.rank for each in permutation]
    return replace(x, order=tuple(map(moved.index, x.order)))


@operation("ExpandDims")
def _expand_dims(w: Writer, x: Any, axis: Any) -> Tensor:
    x = w.tensor(x)
    axis = int(np.ravel(axis)[0]) % (x.rank + 1)
    order = [each + (each >= axis) for each in x.order]
    if x.rank == 3 and axis in (1, 2) and x.shape[1] == 1 and not w.graph.channels_first:
        x = w.arranged(x, channels_first(3))  # As for a gate on an image's channels.
        order = [each + (each >= axis) for each in x.order]
    at = order.index(axis + 1) if axis < x.rank and x.order != keras_order(x.rank) else axis
    order.insert(at, axis)
    return w.step(method(x, "unsqueeze", -1 if at == x.rank else at), order=tuple(order))


@operation("Squeeze")
def _squeeze(w: Writer, x: Tensor, squeeze_dims: list[int]) -> Tensor:
    axes = [each % x.rank for each in squeeze_dims] or [a for a, n in enumerate(x.shape) if n == 1]
    return w.step(method(x, "squeeze", x.dims(axes)), order=without(x.order, axes)) if axes else x


def _in_one_order(w: Writer, values: Any) -> list[Tensor]:
    tensors = [w.tensor(each, w.output.kind) for each in values]
    orders = [each.order for each in tensors]
    order = max(orders, key=lambda each: (orders.count(each), each == channels_first(len(each))))
    return [w.arranged(each, order) for each in tensors]


@operation("ConcatV2")
def _concatenate(w: Writer, *given: Any) -> Tensor:
    tensors = _in_one_order(w, given[:-1])
    return w.step(call("torch.cat", tensors, tensors[0].dim(given[-1])), order=tensors[0].order)


@operation("Pack")
def _stack(w: Writer, *given: Any, axis: int) -> Tensor:
    return w.step(call("torch.stack", [w.arranged(w.tensor(each)) for each in given], axis))


@operation("Unpack")
def _unstack(w: Writer, x: Tensor, num: int, axis: int) -> list[Tensor]:
    return w.unpack(
        method(x, "unbind", x.dim(axis)), w.outputs_like(without(x.order, [axis % x.rank]))
    )


@operation("Split")
def _split(w: Writer, axis: int, x: Tensor, num_split: int) -> list[Tensor]:
    return w.unpack(method(x, "chunk", num_split, x.dim(axis)), w.outputs_like(x.order))


@operation("SplitV")
def _split_unevenly(w: Writer, x: Tensor, sizes: Any, axis: int, num_split: int) -> list[Tensor]:
    parts = w.outputs_like(x.order)
    lengths = [part.shape[axis] or given for part, given in zip(parts, sizes, strict=True)]
    require(-1 not in lengths, "a split with a part of unknown length")
    return w.unpack(method(x, "split", lengths, x.dim(axis)), parts)


@operation("Pad", "PadV2", "MirrorPad")
def _pad(w: Writer, x: Tensor, sides: Any, value: Any = 0, mode: str = "CONSTANT") -> Tensor:
    require(isinstance(sides, list) and mode != "SYMMETRIC", "symmetric or computed padding")
    padded = [axis for axis in range(x.rank) if sides[axis] != [0, 0]]
    if mode == "REFLECT":
        require(x.rank - len(padded) in (1, 2), "reflection on these axes")
        x = w.arranged(x, (*(a for a in range(x.rank) if a not in padded), *padded))
    first = min(map(x.order.index, padded), default=x.rank)
    amounts = last_axis_first([sides[axis] for axis in x.order[first:]])
    options = {"mode": "reflect"} if mode == "REFLECT" else {"value": value} if value else {}
    return w.step(call("F.pad", x, amounts, **options), x)


@operation("Tile")
def _tile(w: Writer, x: Any, multiples: Any) -> Tensor:
    require(isinstance(multiples, list), "tiling by a tensor")
    x = w.tensor(x)
    return w.step(method(x, "repeat", *(multiples[axis] for axis in x.order)), x)


@operation("BroadcastTo")
def _broadcast(w: Writer, x: Any, shape: Any) -> Tensor:
    require(isinstance(shape, list), "broadcasting to a shape that is a tensor")
    return w.step(method(w.arranged(w.tensor(x)), "expand", tuple(shape)))


@operation("repeat")
def _repeat(w: Writer, x: Any, repeats: Any, axis: int | None) -> Tensor:
    x = w.tensor(x)
    count = repeats if isinstance(repeats, int | Expression) else w.tensor(repeats)
    if axis is None:
        return w.step(method(w.arranged(x), "repeat_interleave", count))
    return w.step(method(x, "repeat_interleave", count, x.dim(axis)), x)


@operation("ReverseV2")
def _reverse(w: Writer, x: Tensor, axes: list[int]) -> Tensor:
    return w.step(method(x, "flip", x.dims(axes)), x)


@operation("roll")
def _roll(w: Writer, x: Tensor, shift: Any, axis: Any) -> Tensor:
    if axis is None:
        return w.step(method(w.arranged(x), "roll", shift))
    dims = tuple(map(x.dim, axis)) if isinstance(axis, list) else x.dim(axis)
    return w.step(method(x, "roll", shift, dims), x)


@operation("DepthToSpace")
def _depth_to_space(w: Writer, x: Tensor, block_size: int, data_format: str) -> Tensor:
    x = w.for_convolution(x, data_format)
    template = "F.pixel_shuffle(F.channel_shuffle({}, {}), {})"
    comment = "TensorFlow has the channels innermost, and pixel_shuffle outermost."
    return w.step(code(template, x, block_size**2, block_size), x, comment=comment)


@operation("SpaceToDepth")
def _space_to_depth(w: Writer, x: Tensor, block_size: int, data_format: str) -> Tensor:
    x = w.for_convolution(x, data_format)
    template = "F.channel_shuffle(F.pixel_unshuffle({}, {}), {})"
    comment = "TensorFlow has the channels innermost, and pixel_unshuffle outermost."
    return w.step(code(template, x, block_size, x.torch_shape[1]), x, comment=comment)


@operation("ExtractImagePatches")
def _patches(w: Writer, x: Tensor, ksizes: Any, strides: Any, rates: Any, padding: str) -> Tensor:
    require(set(rates) == {1}, "dilated patches")
    if padding == "SAME":
        x = w.for_convolution(x, "channels_last")
        sides = call("keras_compat.same_padding", x, ksizes[1:3], strides[1:3])
        x = w.step(call("F.pad", x, sides), x)
    template = "{}.unfold(1, {}, {}).unfold(2, {}, {}).movedim(3, -1).flatten(3)"
    return w.step(code(template, w.arranged(x), ksizes[1], strides[1], ksizes[2], strides[2]))


@operation("fold_time")
def _fold_time(w: Writer, x: Tensor) -> Tensor:
    x = w.arranged(x, (0, 1, *(axis for axis in x.order if axis > 1)))
    return w.step(method(x, "flatten", 0, 1), order=without(x.order, [1]))


@operation("unfold_time")
def _unfold_time(w: Writer, x: Tensor, steps: Any) -> Tensor:
    x = w.arranged(x, (0, *(axis for axis in x.order if axis)))
    order = (0, 1, *(axis + 1 for axis in x.order[1:]))
    return w.step(method(x, "unflatten", 0, (-1, steps)), order=order)
