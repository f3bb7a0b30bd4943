"""The statements with which `build` initializes, loads and freezes the weights as Keras does."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator

from twinrun.shared.port.code import literal
from twinrun.shared.port.statements import indented
from twinrun.shared.port.tensors import Held, by_class, can_loop, fewest_names, reference

_TRUNCATION = 0.8796256610342398
"""The deviation of a standard normal distribution that is cut off at 2."""
_AS_BUILT = {"weight": 1, "bias": 0, "running_mean": 0, "running_var": 1}
"""How PyTorch's normalization layers start."""


def is_loaded(held: Held) -> bool:
    """Whether its first values are Keras's very own, and follow from no initializer."""
    return not (held.variable.initializer or held.parameter.in_source or held.parameter.unused)


def setup_lines(every: list[Held]) -> Iterator[str]:
    yield from _initialization(every)
    if loaded := [each.key for each in every if is_loaded(each)]:
        drawn = [
            each.key for each in every if each.variable.initializer and not each.parameter.unused
        ]
        names = fewest_names(loaded, drawn)
        yield "# Keras starts from these very values."
        if names == [""]:
            yield "model.load_state_dict(torch.load(WEIGHTS))"
        else:
            yield f"prefixes = {tuple(f'{name}.' for name in names)!a}"
            yield "saved = torch.load(WEIGHTS).items()"
            yield 'kept = {name: value for name, value in saved if f"{name}.".startswith(prefixes)}'
            yield "model.load_state_dict(kept, strict=False)"
    parameters = [each for each in every if each.is_parameter]
    frozen = [each.key for each in parameters if not each.variable.trainable]
    trained = [each.key for each in parameters if each.variable.trainable]
    yield from for_each("model", fewest_names(frozen, trained), "frozen", ".requires_grad_(False)")


def for_each(root: str, keys: list[str], name: str, action: str) -> Iterator[str]:
    targets = [reference(root, key) for key in keys]
    if len(targets) > 2:
        yield f"for {name} in ({', '.join(targets)}):"
        yield f"    {name}{action}"
    else:
        yield from (target + action for target in targets)


def _initialization(every: list[Held]) -> Iterator[str]:
    """A loop for what most layers of a class have, and then the exceptions."""
    in_loop: dict[str, list[str]] = defaultdict(list)
    covered = set()
    for (holder, role), group in by_class(every).items():
        templates = {each: _template(each) for each in group}
        (usual, count), *_ = Counter(templates.values()).most_common()
        condition = can_loop(group, every)
        if usual and condition is not None and count > 1 and not _is_as_built(holder, role, usual):
            lines = usual.format(f"module.{role}").splitlines()
            in_loop[holder] += [f"if {condition}:", *indented(lines)] if condition else lines
            covered |= {each for each in group if templates[each] == usual}
        else:
            covered |= {x for x in group if _is_as_built(holder, role, templates[x])}
    holders = defaultdict(list)
    for holder, lines in in_loop.items():
        holders[tuple(lines)].append(holder)
    if holders:
        yield "for module in model.modules():"
    for index, (statements, classes) in enumerate(holders.items()):
        yield f"    {'elif' if index else 'if'} isinstance(module, {' | '.join(classes)}):"
        yield from indented(indented(list(statements)))
    for each in (each for each in every if each not in covered):
        yield from _template(each).format(reference("model", each.key)).splitlines()


def _is_as_built(holder: str, role: str, template: str) -> bool:
    return (
        "." in holder
        and "Norm" in holder
        and role in _AS_BUILT
        and template == _constant(_AS_BUILT[role])
    )


def _constant(value: float) -> str:
    if value in (0, 1):
        return f"nn.init.{'ones' if value else 'zeros'}_({{0}})"
    return f"nn.init.constant_({{0}}, {literal(value)})"


def _template(held: Held) -> str:
    """The statements that initialize `{0}`. Empty if it is loaded or is in the source."""
    if held.parameter.unused:
        return "nn.init.zeros_({0}).requires_grad_(False)  # Keras has one bias."
    if not (initializer := held.variable.initializer):
        return ""
    settings = initializer.settings
    if initializer.name == "Constant":
        return _constant(settings["value"])
    if initializer.name == "UnitForgetBias":
        return f"{_constant(0)}\nnn.init.ones_({{0}}.data.chunk(4)[1])  # The forget gate."
    if initializer.name == "Orthogonal":
        gain = float(settings["gain"])
        return f"nn.init.orthogonal_({{0}}{f', {gain!r}' * (gain != 1)})"
    if initializer.name == "RandomUniform":
        low, high = float(settings["minval"]), float(settings["maxval"])
        plain = f"nn.init.uniform_({{0}}, {low:.6g}, {high:.6g})"
        return _scaled(held, high / math.sqrt(3), "uniform") or plain
    mean, deviation = float(settings["mean"]), float(settings["stddev"])
    options = f"std={deviation:.6g}" + f", mean={mean:.6g}" * bool(mean)
    if initializer.name == "RandomNormal":
        return _scaled(held, deviation, "normal") or f"nn.init.normal_({{0}}, {options})"
    plain = f"keras_compat.truncated_normal_({{0}}, {options})"
    return _scaled(held, deviation * _TRUNCATION, "truncated_normal") or plain


def _scaled(held: Held, deviation: float, distribution: str) -> str | None:
    """An initializer that follows the tensor's size, if one gives this deviation.

    PyTorch's fans are not Keras's for every kind of layer, so each mode is tried.
    """
    assert held.variable.initializer
    shape = held.values.shape
    scale = held.variable.initializer.settings.get("scale")
    if scale is None or len(shape) < 2:
        return None
    fan_in, fan_out = (size * math.prod(shape[2:]) for size in (shape[1], shape[0]))
    fans = {"fan_avg": (fan_in + fan_out) / 2, "fan_in": fan_in, "fan_out": fan_out}
    modes = sorted(fans, key=lambda each: each != held.variable.initializer.settings["mode"])  # type: ignore[union-attr]
    mode = next((each for each in modes if math.isclose(scale / fans[each], deviation**2)), None)
    if not mode:
        return None
    if distribution != "truncated_normal" and (mode, scale) == ("fan_avg", 1):
        return f"nn.init.xavier_{distribution}_({{0}})"
    if distribution != "truncated_normal" and (mode, scale) == ("fan_in", 2):
        return f"nn.init.kaiming_{distribution}_({{0}})"
    other = f", {distribution!r}" * (distribution != "truncated_normal")
    return f"keras_compat.variance_scaling_({{0}}, {float(scale):.8g}, {mode!r}{other})"
