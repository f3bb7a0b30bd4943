"""Multi-head attention. Keras's other attention layers are traced."""

from typing import Any

import numpy as np

from twinrun.shared.port.code import call, code, method
from twinrun.shared.port.emitters.core import bias_of, matrix_of
from twinrun.shared.port.emitters.registry import Settings, layer, operation, require
from twinrun.shared.port.emitters.regularization import mode_of
from twinrun.shared.port.parameter_groups import sees_whole_tensors
from twinrun.shared.port.program import Attribute, Parameter, construct
from twinrun.shared.port.writer import Tensor, Writer

_INPUTS = ("query", "key", "value")


def _is_unusual(settings: Settings) -> bool:
    axes = settings["attention_axes"] or [1]
    partly = axes != list(range(1, len(axes) + 1)) or np.size(settings["output_shape"]) > 1
    return bool(partly or settings.get("use_gate") or settings.get("sliding_window"))


@layer("MultiHeadAttention", traced_if=_is_unusual)
def _multi_head(
    w: Writer,
    query: Tensor,
    value: Tensor,
    num_heads: int,
    key_dim: int,
    value_dim: int,
    dropout: float,
    use_bias: bool,
    output_shape: Any,
    attention_axes: Any,
    key: Tensor | None = None,
    query_mask: Tensor | None = None,
    value_mask: Tensor | None = None,
    key_mask: Tensor | None = None,
    attention_mask: Any = None,
    return_attention_scores: bool = False,
    use_causal_mask: bool = False,
) -> Any:
    """`output_shape` shows in the output's."""
    inputs = [w.arranged(each) for each in (query, key or value, value)]
    mask = _joint_mask(w, query_mask, [value_mask, key_mask], attention_mask)
    if query.rank > 3:
        plain = not (mask or return_attention_scores or use_causal_mask)
        require(plain and len(attention_axes) == query.rank - 2, "such attention over several axes")
        flat = {x: w.step(method(x, "flatten", 1, -2), x) for x in dict.fromkeys(inputs)}
        inputs = [flat[each] for each in inputs]

    def restored(x: Tensor) -> Tensor:
        lengths = tuple(w.length(query, axis) for axis in range(1, query.rank - 1))
        return w.step(method(x, "unflatten", 1, lengths)) if query.rank > 3 else x

    mode = mode_of(w) if dropout else "any"
    require(mode, "dropout that does not follow the model's mode")
    features = (*(each.shape[-1] for each in inputs), w.output.shape[-1])
    whole = {*features, num_heads * key_dim, num_heads * value_dim}
    if len(whole) == 1 and not (mask or return_attention_scores) and _can_be_joined(w):
        module = _stock(w, num_heads, dropout, use_bias, mode)
        options: dict[str, Any] = {"need_weights": False}
        if use_causal_mask:
            shape = w.length(inputs[0], 1), w.length(inputs[1], 1)
            future = method(call("torch.ones", shape, **w.placement("bool")), "triu", 1)
            options["attn_mask"] = w.step(future, Tensor(future, (None, None), "bool", (0, 1)))
        return restored(
            w.unpack(
                call(module, *inputs, **options), w.outputs_like(), pattern="{}, _", calls=module
            )[0]
        )
    made = construct(
        "keras_compat.MultiHeadAttention",
        {"features": features, "num_heads": num_heads, "key_dim": key_dim},
        value_dim=(value_dim if value_dim != key_dim else None, None),
        dropout=(dropout, 0),
        bias=(use_bias, True),
    )
    parameters = [
        parameter
        for name in (*_INPUTS, "output")
        for parameter in (
            matrix_of(w, f"{name}/kernel", f"{name}.weight", 1 + (name == "output")),
            *bias_of(w, f"{name}/bias", f"{name}.bias"),
        )
    ]
    module = w.attribute(made, parameters, mode=mode)
    given = {"mask": mask, "is_causal": use_causal_mask, "need_weights": return_attention_scores}
    result = call(module, *inputs, **{name: each for name, each in given.items() if each})
    if return_attention_scores:
        return w.unpack(result, w.outputs_like(), calls=module)
    return restored(w.step(result, calls=module))


def _joint_mask(
    w: Writer, of_query: Tensor | None, of_keys: list[Any], given: Any
) -> Tensor | None:
    def as_bool(mask: Any) -> Any:
        mask = w.arranged(w.tensor(mask))
        return mask if mask.kind == "bool" else method(mask, "bool")

    terms = [code("{}[:, :, None]", as_bool(of_query))] if of_query else []
    terms += [code("{}[:, None]", as_bool(each)) for each in dict.fromkeys(filter(None, of_keys))]
    if given is not None:
        # Keras puts the axes that a mask lacks before its last two.
        terms.append(code("{}", as_bool(given)))
    joint = code(" & ".join(["{}"] * len(terms)), *terms)
    return w.step(joint, Tensor(joint, (None,) * 3, "bool", (0, 1, 2))) if terms else None


def _can_be_joined(w: Writer) -> bool:
    """Whether it changes nothing that PyTorch's layer holds query, key and value in one tensor."""
    if sees_whole_tensors(w.graph.optimizer):
        return False
    held = {role: w.graph.variables[key] for role, key in w.layer.variables.items()}
    if any(x.regularizer or x.constraint for x in held.values()):
        return False
    if any(map(w.graph.is_read, w.layer.variables.values())):
        return False
    kinds = [
        [
            (x.initializer, x.trainable, x.group)
            for name in _INPUTS
            if (x := held.get(f"{name}/{role}"))
        ]
        for role in ("kernel", "bias")
    ]
    return all(each == listed[0] for listed in kinds for each in listed)


def _stock(w: Writer, num_heads: int, dropout: float, use_bias: bool, mode: Any) -> Attribute:
    def joined(name: str, parts: list[Parameter]) -> Parameter:
        def convert(*arrays: np.ndarray) -> np.ndarray:
            return np.concatenate([each.convert(x) for each, x in zip(parts, arrays, strict=True)])

        return Parameter(name, tuple(each.keys[0] for each in parts), convert, view="")

    parameters = [
        joined("in_proj_weight", [matrix_of(w, f"{name}/kernel", "") for name in _INPUTS]),
        matrix_of(w, "output/kernel", "out_proj.weight", 2),
    ]
    if use_bias:
        biases = [bias for name in _INPUTS for bias in bias_of(w, f"{name}/bias")]
        parameters += [joined("in_proj_bias", biases), *bias_of(w, "output/bias", "out_proj.bias")]
    made = construct(
        "nn.MultiheadAttention",
        {"embed_dim": w.output.shape[-1], "num_heads": num_heads},
        dropout=(dropout, 0),
        bias=(use_bias, True),
        batch_first=(True, False),
    )
    return w.attribute(made, parameters, mode=mode)


@operation("dot_product_attention")
def _dot_product(
    w: Writer,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Any,
    mask: Any,
    scale: Any,
    is_causal: bool,
    attn_logits_soft_cap: Any,
) -> Tensor:
    require(attn_logits_soft_cap is None, "the setting attn_logits_soft_cap")
    order = 0, 2, 1, 3
    heads = [w.arranged(each, order) for each in (query, key, value)]
    given = {"bias": bias, "mask": mask}
    options = {name: w.arranged(w.tensor(each)) for name, each in given.items() if each is not None}
    flags = {"scale": scale, "is_causal": is_causal}
    function = "keras_compat.masked_attention" if options else "F.scaled_dot_product_attention"
    grouped = {"enable_gqa": True} if query.shape[2] != key.shape[2] and not options else {}
    flags = {name: each for name, each in flags.items() if each}
    return w.step(call(function, *heads, **options, **flags, **grouped), order=order)
