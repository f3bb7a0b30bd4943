"""Dense layers and embeddings."""

import math
import re
from dataclasses import replace
from typing import Any

import numpy as np

from twinrun.shared.port.code import call, code, method
from twinrun.shared.port.emitters.activations import activate
from twinrun.shared.port.emitters.registry import Settings, layer, operation
from twinrun.shared.port.program import Parameter, construct
from twinrun.shared.port.writer import Tensor, Writer

SPARSE = "Sparse, since Keras's optimizer squares each token's gradient by itself."


def bias_of(w: Writer, role: str = "bias", name: str = "bias") -> list[Parameter]:
    if not (key := w.layer.variables.get(role)):
        return []
    shape = w.graph.variables[key].value.shape
    return [Parameter(name, (key,), np.ravel, f"{{}}.view{shape}" if len(shape) > 1 else "{}")]


def matrix_of(w: Writer, role: str, name: str, summed: int = 1) -> Parameter:
    """A kernel whose first axes are its inputs and the rest its outputs, for an `nn.Linear`."""
    key = w.layer.variables[role]
    shape: Any = w.graph.variables[key].value.shape
    view = "{}.T"
    for axis, sizes in ((1, shape[summed:]), (0, shape[:summed])):
        view += f".unflatten({axis}, {sizes})" * (len(sizes) > 1)
    return Parameter(
        name, (key,), lambda kernel: kernel.reshape(math.prod(shape[:summed]), -1).T, view
    )


@layer("Dense")
def _dense(w: Writer, x: Tensor, units: int, activation: str, use_bias: bool) -> Tensor:
    weight = matrix_of(w, "kernel", "weight")
    comment = ""
    if shape := x.features:
        comment = "Its inputs are in C, H, W order, and Keras's in H, W, C."
        weight = replace(
            weight,
            convert=lambda k: np.moveaxis(k.reshape(*shape, -1), (-1, -2), (0, 1)).reshape(
                units, -1
            ),
        )
    sizes = {"in_features": w.graph.variables[weight.keys[0]].value.shape[0], "out_features": units}
    linear = w.attribute(
        construct("nn.Linear", sizes, bias=(use_bias, True)),
        [weight, *bias_of(w)],
        comment=comment,
        takes_features=not x.features,
    )
    x = replace(w.arranged(w.floating(x)), features=None)
    return activate(w, w.apply(linear, x), activation)


def _summed_axes(settings: Settings) -> int:
    """How many last axes an `EinsumDense` maps to new last axes. 0 if it does anything else."""
    inputs, kernel, output = re.split(",|->", settings["equation"])
    summed = "".join(axis for axis in kernel if axis not in output)
    new = kernel.removeprefix(summed)
    is_dense = inputs.endswith(summed) and output == inputs.removesuffix(summed) + new
    return len(summed) if is_dense and new and set(settings["bias_axes"] or new) == set(new) else 0


@layer("EinsumDense", traced_if=lambda settings: not _summed_axes(settings))
def _einsum_dense(
    w: Writer, x: Tensor, equation: str, output_shape: Any, bias_axes: Any, activation: str
) -> Tensor:
    """`output_shape` shows in the kernel's."""
    summed = _summed_axes({"equation": equation, "bias_axes": bias_axes})
    shape: Any = w.graph.variables[w.layer.variables["kernel"]].value.shape
    sizes = {"in_features": math.prod(shape[:summed]), "out_features": math.prod(shape[summed:])}
    parameters = [matrix_of(w, "kernel", "weight", summed), *bias_of(w)]
    linear = w.attribute(construct("nn.Linear", sizes, bias=(bool(bias_axes), True)), parameters)
    x = w.arranged(x)
    x = w.step(call(linear, method(x, "flatten", -summed) if summed > 1 else x), calls=linear)
    if len(shape) > summed + 1:
        x = w.step(method(x, "unflatten", -1, shape[summed:]))
    return activate(w, x, activation)


@layer("Embedding")
def _embedding(w: Writer, x: Any, input_dim: int, output_dim: int, mask_zero: bool) -> Tensor:
    """The mask of `mask_zero` is traced, for the layers that use it."""
    key = w.layer.variables["embeddings"]
    table = w.graph.variables[key]
    nodes = w.graph.training.nodes
    used_densely = table.regularizer or w.graph.is_read(key)
    sparse = w.graph.squares_each_row and table.trainable and not used_densely
    sizes = {"num_embeddings": input_dim, "embedding_dim": output_dim}
    made = construct("nn.Embedding", sizes, sparse=(sparse, False))
    if sparse and sum(each.layer == w.node.layer for each in nodes) > 1:
        made = construct("keras_compat.SharedEmbedding", sizes)
    comment = SPARSE if sparse else ""
    embedding = w.attribute(made, [Parameter("weight", (key,))], comment=comment, is_sparse=sparse)
    x = w.arranged(w.tensor(x))
    return w.step(call(embedding, x if x.kind == "int" else method(x, "long")), calls=embedding)


@operation("same")
def _same(w: Writer, x: Tensor) -> Tensor:
    return x


@operation("with_mask")
def _with_mask(w: Writer, x: Tensor, mask: Tensor) -> Tensor:
    return w.step(call("keras_compat.with_mask", w.arranged(x), w.arranged(mask)))


@operation("StopGradient")
def _stop_gradient(w: Writer, x: Tensor) -> Tensor:
    return w.step(code("{}.detach()", x), x)
