"""Finds a node's emitter, and holds it to taking every setting and argument of the node.

An emitter is called with the `Writer`, the node's inputs, and by name its settings and other
arguments. It returns a `Tensor`, or one for each output. What it does not take is an error.
A small constant comes as a literal, unless the parameter is annotated as a `Tensor`.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from twinrun.shared.port.program import UnsupportedError
from twinrun.shared.port.writer import Tensor, Writer

Settings = dict[str, Any]
E = TypeVar("E", bound=Callable[..., Any])

_WITHOUT_EFFECT = {
    *("name", "dtype", "autocast", "seed", "unroll", "use_cudnn", "flash_attention"),
    # The weights carry these, and `Writer.graph` how each call's mode follows the model's.
    *("trainable", "unit_forget_bias", "training"),
}
_IN_THE_WEIGHTS = ("_initializer", "_regularizer", "_constraint")
_SWITCHED_OFF = {
    **dict.fromkeys(("lora_rank", "lora_alpha", "quantization_config", "renorm_clipping")),
    **dict.fromkeys(("renorm", "synchronized", "stateful", "time_major", "sparse"), False),
    **dict.fromkeys(("use_gate", "rms_scaling"), False),
    "renorm_momentum": 0.99,
    "sliding_window": None,
}
"""Settings that have no port, with the value at which they do nothing."""


@dataclass(frozen=True)
class LayerEmitter:
    function: Callable[..., Any]
    traced_if: Callable[[Settings], Any]
    """With such settings the layer's operations are traced, like those of a custom layer."""


LAYERS: dict[str, LayerEmitter] = {}
OPERATIONS: dict[str, Callable[..., Any]] = {}


def layer(*names: str, traced_if: Callable[[Settings], Any] = lambda _: False) -> Callable[[E], E]:
    """Registers an emitter for Keras's classes of these names. `?` stands for 1, 2 and 3."""

    def register(function: E) -> E:
        every = {name.replace("?", rank) for name in names for rank in "123"}
        LAYERS.update(dict.fromkeys(every, LayerEmitter(function, traced_if)))
        return function

    return register


def operation(*names: str, **each_with: Any) -> Callable[[E], E]:
    """Registers an emitter for operations. For one of `each_with`, it first gets that value."""

    def register(function: E) -> E:
        OPERATIONS.update(dict.fromkeys(names, function))
        OPERATIONS.update({name: partial(function, value) for name, value in each_with.items()})
        return function

    return register


def emit(writer: Writer) -> list[Tensor]:
    node = writer.node
    given = {name: writer.resolve(value) for name, value in node.keywords.items()}
    if node.operation == "hole":
        raise UnsupportedError(given["reason"])
    if node.layer is not None:
        function = LAYERS[node.operation].function
        given = writer.layer.settings | given
    elif not (function := OPERATIONS.get(node.operation)):  # type: ignore[assignment]
        raise UnsupportedError(f"the operation {node.operation}")
    inputs = writer.resolve(node.inputs)
    _, *parameters = inspect.signature(function).parameters.values()
    for index, parameter in enumerate(parameters[: len(inputs)]):
        if parameter.annotation is Tensor:
            inputs[index] = writer.tensor(inputs[index])
    result = call_with(function, given, writer, *inputs)
    return [result] if isinstance(result, Tensor) else list(result)


def call_with(function: Callable[..., Any], settings: Settings, *arguments: Any) -> Any:
    """Calls a function with the settings that it names. Raises for any other that has an effect."""
    parameters = inspect.signature(function).parameters
    if any(each.kind is each.VAR_KEYWORD for each in parameters.values()):  # It checks them itself.
        return function(*arguments, **settings)
    for name, value in settings.items():
        harmless = name in _WITHOUT_EFFECT or name.endswith(_IN_THE_WEIGHTS)
        harmless |= name in _SWITCHED_OFF and value == _SWITCHED_OFF[name]
        if not (
            name in parameters or harmless or (name.endswith("mask") and not _holds_a_tensor(value))
        ):
            shown = "a tensor" if isinstance(value, Tensor) else ascii(value)[:60]
            raise UnsupportedError(f"the setting {name}={shown}")
    return function(*arguments, **{k: v for k, v in settings.items() if k in parameters})


def _holds_a_tensor(value: Any) -> bool:
    return any(map(_holds_a_tensor, value)) if isinstance(value, list) else value is not None


def require(condition: Any, otherwise: str) -> None:
    if not condition:
        raise UnsupportedError(otherwise)


def single(values: Any) -> Any:
    """One number for all axes if they have the same, as PyTorch programmers write it."""
    return (
        values if isinstance(values, int) else values[0] if len(set(values)) == 1 else tuple(values)
    )
