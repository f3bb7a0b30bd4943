"""Traces a port with the choices under which its outputs come nearest to the Keras model's."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from torch_impl.inspect.choices import Choices, Taken, Trial, search
from torch_impl.inspect.describe import TracedModel, trace
from torch_impl.inspect.hooks import HookedModel, ModuleCall, forward_hooks
from torch_impl.inspect.sampling import SharedSampler
from twinrun.shared.config.schema import ModelConfig
from twinrun.shared.data.dataset import Examples
from twinrun.shared.model import fingerprint
from twinrun.shared.model.description import Description, Tensors

_TRACED_LAYERS = 4000
"""Bounds the search's work by a count and not by time, so that every worker ends alike."""
_MIN_TRIALS = 16
_MAX_TRIALS = 200
_LINKS: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": partial(torch.softmax, dim=-1),
    "sigmoid": torch.sigmoid,
}


def trace_paired(
    hooked: HookedModel, sample: Examples, config: ModelConfig, guide: Description | None
) -> TracedModel:
    """Searches if the guide has a fingerprint, and otherwise takes the guide's own choices."""
    first = Choices(guide.choices if guide else {})
    traced = trace(hooked, sample, config, guide, first)
    if not (guide and guide.fingerprint and any(first.offered.values())):
        return traced

    def attempt(taken: Taken) -> Trial | None:
        choices = Choices(taken) if taken else first
        # Two choices may exclude each other, and a model may refuse the fingerprint's weights.
        with (
            suppress(RuntimeError, IndexError, ValueError, AssertionError),
            hooked.keeping_buffers(),
        ):
            other = trace(hooked, sample, config, guide, choices) if taken else traced
            if _rereads_outputs(guide, traced, other):
                return None
            outputs = fingerprint.fingerprint_of(_outputs(hooked, sample, other, guide))
            errors = fingerprint.relative_errors(guide.fingerprint, outputs)
            return Trial(
                choices, errors | dict.fromkeys(_transposed(guide, other.description), 1.0)
            )
        return None

    budget = min(max(_TRACED_LAYERS // len(guide.layers), _MIN_TRIALS), _MAX_TRIALS)
    with torch.random.fork_rng([]):
        taken = search(start, attempt, budget) if (start := attempt({})) else {}
        chosen = trace(hooked, sample, config, guide, Choices(taken)) if taken else traced
    return replace(chosen, warnings=traced.warnings)


def _transposed(guide: Description, model: Description) -> list[str]:
    """The outputs that have Keras's axes in another order, whatever their flat values are."""
    wanted, found = (
        {x.name: [length for length in x.shape if length != 1] for x in each.outputs}
        for each in (guide, model)
    )
    both = wanted.keys() & found.keys()
    return [n for n in both if wanted[n] != found[n] and sorted(wanted[n]) == sorted(found[n])]


def _rereads_outputs(guide: Description, usual: TracedModel, other: TracedModel) -> bool:
    """Whether choices change which value of an output stands for which of Keras's.

    The port's user would not know. So they may only set right the axes of a transposed output.
    """
    names = ([x.name for x in each.returned_outputs] for each in (usual, other))
    if len(set(map(tuple, names))) > 1:
        return True
    free = set(_transposed(guide, usual.description)) - set(_transposed(guide, other.description))
    orders = usual.output_orders.items()
    return any(
        name not in free and not order.equals(other.output_orders[name]) for name, order in orders
    )


def _outputs(
    hooked: HookedModel, sample: Examples, traced: TracedModel, guide: Description
) -> Tensors:
    """Each layer's first output and the model's, under the fingerprint's weights."""
    found: Tensors = {}

    def record(call: ModuleCall) -> None:
        point = traced.hook_points[call.module][0].get("output")
        if point and point.layer not in found:
            found[point.layer] = point.order.to_keras(call.outputs[0]).numpy()

    sites = traced.description.evaluation_draws
    noise = (torch.full((traced.samples, site.size), fingerprint.NOISE) for site in sites)
    sampler = SharedSampler(zip(noise, traced.evaluation_orders, strict=True), training=False)
    held = {tensor for weight in traced.weights.values() for tensor in weight.tensors}
    before = {tensor: tensor.detach().clone() for tensor in held}
    try:
        for name, value in fingerprint.fingerprint_weights(traced.description).items():
            traced.weights[name].write(value)
        with (
            hooked.evaluating(),
            hooked.op_overrides(),
            sampler,
            forward_hooks(traced.hook_points, record),
        ):
            returned, _ = hooked.run(hooked.model_inputs(sample.inputs), sample)
    finally:
        for tensor, saved in before.items():
            tensor.detach().copy_(saved)
    outputs = traced.in_keras_order(returned)
    for wanted in (each for each in guide.outputs if each.name in outputs):
        for name, link in _LINKS.items():  # The port may leave it to its loss.
            flow = traced.description.output_named(wanted.name).flow
            if wanted.flow.ends_in(name) and not flow.ends_in(name):
                outputs[wanted.name] = link(outputs[wanted.name])
    return found | {name: each.numpy() for name, each in outputs.items()}
