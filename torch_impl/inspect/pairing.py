"""Traces a port with the choices under which its outputs come nearest to the Keras model's."""

from contextlib import suppress
from dataclasses import replace

import torch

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
_TRIALS = range(16, 200)


def trace_paired(
    hooked: HookedModel, sample: Examples, config: ModelConfig, guide: Description | None
) -> TracedModel:
    first = Choices()
    traced = trace(hooked, sample, config, guide, first)
    if not (guide and guide.fingerprint and any(first.offered.values())):
        return traced

    def attempt(taken: Taken) -> Trial | None:
        choices = Choices(taken)
        # Two choices may exclude each other, and a model may refuse the fingerprint's weights.
        with suppress(Exception):
            other = trace(hooked, sample, config, guide, choices) if taken else traced
            outputs = fingerprint.fingerprint_of(_outputs(hooked, sample, other))
            errors = fingerprint.relative_errors(guide.fingerprint, outputs)
            errors |= dict.fromkeys(_transposed_outputs(guide, other.description), 1.0)
            return Trial(choices if taken else first, errors)
        return None

    budget = min(max(_TRACED_LAYERS // len(guide.layers), _TRIALS.start), _TRIALS.stop)
    with torch.random.fork_rng([]):
        taken = search(start, attempt, budget) if (start := attempt({})) else {}
        if not taken:
            return traced
        return replace(
            trace(hooked, sample, config, guide, Choices(taken)), warnings=traced.warnings
        )


def _transposed_outputs(guide: Description, model: Description) -> list[str]:
    """Those with Keras's axes in another order. They are wrong even if their flat values agree."""
    wanted, found = (
        {x.name: [length for length in x.shape if length != 1] for x in each.outputs}
        for each in (guide, model)
    )
    both = wanted.keys() & found.keys()
    return [n for n in both if wanted[n] != found[n] and sorted(wanted[n]) == sorted(found[n])]


def _outputs(hooked: HookedModel, sample: Examples, traced: TracedModel) -> Tensors:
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
    return found | {name: each.numpy() for name, each in traced.in_keras_order(returned).items()}
