"""Recurrent layers and their cells."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from twinrun.shared.port.code import Source, call, code, method
from twinrun.shared.port.emitters.activations import as_function
from twinrun.shared.port.emitters.convolution import kernel_of
from twinrun.shared.port.emitters.registry import Settings, call_with, layer, require
from twinrun.shared.port.emitters.regularization import mode_of
from twinrun.shared.port.graph import Layer
from twinrun.shared.port.program import Attribute, Parameter, construct
from twinrun.shared.port.writer import Tensor, Writer, channels_first, keras_order

_CLASSES = {"LSTMCell": "LSTM", "GRUCell": "GRU", "SimpleRNNCell": "SimpleRNN"}
_OF_THE_LOOP = ("return_sequences", "return_state", "go_backwards", "zero_output_for_mask")


def _cell_options(
    units: int,
    activation: Any,
    use_bias: bool,
    dropout: float,
    recurrent_dropout: float,
    recurrent_activation: Any = "sigmoid",
    reset_after: bool = True,
    implementation: int = 2,
) -> Settings:
    """What `keras_compat`'s layers take beyond PyTorch's own, each with its default.

    `units` and `use_bias` show in the weights, and `implementation` changes only the speed.
    """
    return {
        "activation": (as_function(activation), "torch.tanh"),
        "recurrent_activation": (as_function(recurrent_activation), "torch.sigmoid"),
        "input_dropout": (dropout, 0),
        "recurrent_dropout": (recurrent_dropout, 0),
        "reset_after": (reset_after, True),
    }


def _parameters(cell: Layer, suffix: str) -> list[Parameter]:
    def in_gate_order(array: np.ndarray) -> np.ndarray:
        """Keras's GRU has z, r, h, and PyTorch's r, z, n."""
        if cell.class_name != "GRUCell":
            return array.T
        z, r, h = np.split(array.T, 3)
        return np.concatenate([r, z, h])

    keys = cell.variables
    swapped = f"[..., torch.arange({3 * cell.settings['units']}).view(3, -1)[[1, 0, 2]].flatten()]"
    index = swapped if cell.class_name == "GRUCell" else ""
    parameters = [
        Parameter(f"weight_{name}{suffix}", (keys[role],), in_gate_order, "{}.T", index)
        for name, role in (("ih", "kernel"), ("hh", "recurrent_kernel"))
    ]
    if not (bias := keys.get("bias")):
        return parameters
    if cell.settings.get("reset_after"):
        rows = (partial(lambda row, array: in_gate_order(array[row]), row) for row in (0, 1))
        names = f"bias_ih{suffix}", f"bias_hh{suffix}"
        return [
            *parameters,
            *(Parameter(x, (bias,), row, view="") for x, row in zip(names, rows, strict=True)),
        ]
    unused = Parameter(f"bias_hh{suffix}", (bias,), np.zeros_like, unused=True)
    return [*parameters, Parameter(f"bias_ih{suffix}", (bias,), in_gate_order, index=index), unused]


def _module(
    w: Writer,
    cells: list[Layer],
    features: Any,
    *,
    masked: bool,
    zero_masked: bool,
    suffix: str = "",
) -> Attribute:
    """The layer for one cell, or for a cell in each direction."""
    cell = cells[0]
    require(cell.class_name in _CLASSES, f"a recurrent layer around a {cell.class_name}")
    options, *others = (call_with(_cell_options, each.settings) for each in cells)
    alike = all(each.class_name == cell.class_name for each in cells)
    alike &= len({each.settings["units"] for each in cells}) == 1
    require(alike and all(each == options for each in others), "directions with different settings")
    name = _CLASSES[cell.class_name]
    unusual = {key: value for key, (value, default) in options.items() if value != default}
    common: dict[str, Any] = {
        "bias": (cell.settings["use_bias"], True),
        "bidirectional": (bool(others), False),
    }
    sizes = {"input_size": features, "hidden_size": cell.settings["units"]}
    if name == "SimpleRNN" and unusual == {"activation": "F.relu"} and not masked:
        made = construct(
            "nn.RNN", sizes, nonlinearity=("relu", "tanh"), batch_first=(True, False), **common
        )
    elif masked or unusual:
        made = construct(
            f"keras_compat.{name}",
            sizes,
            **common,
            **options,
            zero_masked=(masked and zero_masked, False),
        )
    else:
        made = construct(
            f"nn.{name.removeprefix('Simple')}", sizes, batch_first=(True, False), **common
        )
    parameters = [
        p
        for each, end in zip(cells, ("_l0", "_l0_reverse"), strict=False)
        for p in _parameters(each, end)
    ]
    mode = mode_of(w) if any("dropout" in key for key in unusual) else "any"
    require(mode, "dropout that does not follow the model's mode")
    return w.attribute(made, parameters, suffix, mode=mode, takes_features=True)


def _run(
    w: Writer, module: Attribute, x: Tensor, initial: list[list[Tensor]], mask: Tensor | None
) -> tuple[Tensor, list[Tensor]]:
    """`initial` has each direction's states. Gives all outputs, and the last states stacked."""
    states = [
        code("{}[None]", w.arranged(each[0]))
        if len(each) == 1
        else call("torch.stack", list(map(w.arranged, each)))
        for each in zip(*initial, strict=True)
    ]
    given = [tuple(states) if len(states) > 1 else states[0]] if states else []
    masks = {"mask": mask} if mask else {}
    count = 2 if module.constructor.callee.endswith("LSTM") else 1
    like = [replace(x, order=keras_order(3))] * (1 + count)
    pattern = "{}, ({}, {})" if count == 2 else "{}, {}"
    outputs, *last = w.unpack(call(module, x, *given, **masks), like, pattern=pattern, calls=module)
    for target, hint in zip(w.steps[-1].targets[1:], ("hidden", "cell"), strict=False):
        target.hint = hint
    return outputs, last


def _row(w: Writer, x: Tensor, template: str, *others: Any) -> Tensor:
    """A step that takes one state or one time step."""
    return w.step(code(template, x, *others), Tensor(x.expression, (None, None), "float", (0, 1)))


def _listed(states: Any) -> list[Tensor]:
    return (
        [x for each in states for x in _listed(each)]
        if isinstance(states, list)
        else [states] * bool(states)
    )


def _one_mask(w: Writer, mask: Any) -> Tensor | None:
    first = next(iter(mask), None) if isinstance(mask, list) else mask
    return first and w.arranged(first)


def _loop_settings(settings: Settings) -> Settings:
    """Raises for a setting of a recurrent layer that is neither the loop's nor its cell's."""
    ignored = {*_OF_THE_LOOP, "cell", *_cell_options.__annotations__}
    call_with(lambda: None, {k: v for k, v in settings.items() if k not in ignored})
    return {name: bool(settings.get(name)) for name in _OF_THE_LOOP}


def _has_own_cell(settings: Settings) -> bool:
    cell = settings.get("cell", {"class_name": "LSTMCell"})
    cells = cell["config"]["cells"] if cell["class_name"] == "StackedRNNCells" else [cell]
    return any(each["class_name"] not in _CLASSES for each in cells)


@layer("LSTM", "GRU", "SimpleRNN", "RNN", traced_if=_has_own_cell)
def _recurrent(
    w: Writer, x: Tensor, initial_state: Any = None, mask: Any = None, **settings: Any
) -> list[Tensor]:
    loop = _loop_settings(settings)
    cells = [w.graph.layers[each] for each in w.layer.parts]
    x = w.arranged(w.floating(x))
    mask = _one_mask(w, mask)
    if loop["go_backwards"]:
        x, mask = (each and w.step(method(each, "flip", 1), each) for each in (x, mask))
    initial = _listed(initial_state)
    features = x.shape[-1]
    states = []
    for cell in cells:
        suffix = cell.name * (len(cells) > 1)
        module = _module(
            w,
            [cell],
            features,
            masked=bool(mask),
            zero_masked=loop["zero_output_for_mask"],
            suffix=suffix,
        )
        count = 1 + (cell.class_name == "LSTMCell")
        x, last = _run(w, module, x, [initial[:count]], mask)
        initial = initial[count:]
        features = cell.settings["units"]
        states += [_row(w, each, "{}[0]") for each in last]
    output = x if loop["return_sequences"] else _row(w, x, "{}[:, -1]")
    return [output, *(states if loop["return_state"] else ())]


@layer("Bidirectional")
def _bidirectional(
    w: Writer,
    x: Tensor,
    merge_mode: str | None,
    layer: Any,
    backward_layer: Any = None,
    initial_state: Any = None,
    mask: Any = None,
) -> list[Tensor]:
    """`layer` and `backward_layer` are read from the graph's layers."""
    directions = [w.graph.layers[each] for each in w.layer.parts]
    loop, other = (_loop_settings(each.settings) for each in directions)
    plain = (
        all(len(each.parts) == 1 for each in directions)
        and other["go_backwards"]
        and not loop["go_backwards"]
    )
    require(plain, "anything but one cell forwards and one backwards")
    cells = [w.graph.layers[each.parts[0]] for each in directions]
    mask = _one_mask(w, mask)
    module = _module(w, cells, x.shape[-1], masked=bool(mask), zero_masked=loop["return_sequences"])
    initial = _listed(initial_state)
    halves = [initial[: len(initial) // 2], initial[len(initial) // 2 :]]
    outputs, last = _run(w, module, w.arranged(w.floating(x)), halves, mask)
    states = [_row(w, each, "{}[{}]", direction) for direction in (0, 1) for each in last]
    pair = [states[0], states[len(last)]]
    if loop["return_sequences"]:
        pair = w.unpack(method(outputs, "chunk", 2, -1), [outputs] * 2)
    merged = {
        "concat": "torch.cat([{}, {}], -1)",
        "sum": "{} + {}",
        "mul": "{} * {}",
        "ave": "({} + {}) / 2",
    }
    if merge_mode == "concat" and loop["return_sequences"]:
        pair = [outputs]
    elif merge_mode:
        pair = [w.step(code(merged[merge_mode], *pair), pair[0])]
    return [*pair, *(states if loop["return_state"] else ())]


@layer(*_CLASSES)
def _cell(w: Writer, x: Tensor, states: Any, **settings: Any) -> list[Tensor]:
    """A cell that the user's own loop calls."""
    options = call_with(_cell_options, settings)
    require(
        all(value == default for value, default in options.values()), "a cell with unusual settings"
    )
    name = f"nn.{w.node.operation.removeprefix('Simple')}"
    sizes = {"input_size": x.shape[-1], "hidden_size": w.layer.settings["units"]}
    made = construct(name, sizes, bias=(w.layer.settings["use_bias"], True))
    module = w.attribute(made, _parameters(w.layer, ""))
    given = list(map(w.arranged, _listed(states)))
    value = call(module, w.arranged(x), tuple(given) if len(given) > 1 else given[0])
    new = w.unpack(value, given, calls=module) if len(given) > 1 else [w.step(value, calls=module)]
    return [new[0], *new]


@layer("ConvLSTM?D")
def _conv_lstm(
    w: Writer,
    x: Tensor,
    filters: int,
    kernel_size: list[int],
    strides: list[int],
    padding: str,
    data_format: str,
    dilation_rate: list[int],
    activation: Any,
    recurrent_activation: Any,
    use_bias: bool,
    dropout: float,
    recurrent_dropout: float,
    return_sequences: bool,
    return_state: bool,
    go_backwards: bool,
    zero_output_for_mask: bool = False,
    initial_state: Any = None,
    mask: Any = None,
) -> list[Tensor]:
    require(not (dropout or recurrent_dropout), "dropout in a convolutional LSTM")
    require(not zero_output_for_mask, "the setting zero_output_for_mask=True")
    frame = (
        keras_order(x.rank - 1) if data_format == "channels_first" else channels_first(x.rank - 1)
    )
    x = w.arranged(x, (0, 1, *(axis + 1 for axis in frame[1:])))
    mask = _one_mask(w, mask)
    if go_backwards:
        x, mask = (each and w.step(method(each, "flip", 1), each) for each in (x, mask))
    window = {"kernel_size": kernel_size, "stride": strides, "dilation": dilation_rate}
    made = construct(
        "keras_compat.ConvLSTM",
        {"in_channels": x.torch_shape[2], "out_channels": filters}
        | {k: tuple(v) for k, v in window.items()},
        padding=(padding, "valid"),
        bias=(use_bias, True),
        activation=(as_function(activation), Source("torch.tanh")),
        recurrent_activation=(as_function(recurrent_activation), Source("torch.sigmoid")),
    )
    cell = w.graph.layers[w.layer.parts[0]].variables
    parameters = [
        kernel_of(w, cell["kernel"], "input.weight"),
        kernel_of(w, cell["recurrent_kernel"], "recurrent.weight"),
    ]
    parameters += [Parameter("input.bias", (cell["bias"],))] if use_bias else []
    module = w.attribute(made, parameters)
    initial = [w.arranged(each, frame) for each in _listed(initial_state)]
    given = {name: each for name, each in {"hx": initial, "mask": mask}.items() if each}
    state = Tensor(x.expression, x.shape[1:], "float", frame)
    outputs, *states = w.unpack(
        call(module, x, **given), [x, state, state], pattern="{}, ({}, {})", calls=module
    )
    output = outputs if return_sequences else w.step(code("{}[:, -1]", outputs), state)
    return [output, *(states if return_state else ())]
