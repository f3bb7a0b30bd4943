"""Finds how a PyTorch model takes a batch, by trying the ways in which models are written."""

import warnings
from collections.abc import Iterable
from contextlib import AbstractContextManager, suppress

import torch

from torch_impl.build import defines
from torch_impl.inspect.calling import (
    InputLayout,
    TrainingStep,
    UnsupportedStepError,
    input_layouts,
    training_steps,
)
from torch_impl.inspect.hooks import HookedModel
from torch_impl.inspect.traced_pass import TracedPass
from twinrun.shared.data.arrays import members
from twinrun.shared.data.dataset import Examples
from twinrun.shared.errors import Float64UnavailableError, InputError
from twinrun.shared.model.factories import first_use, inputs_hint, users_traceback
from twinrun.shared.model.recipe import OVERRIDE_ADVICE
from twinrun.shared.train.replica import ReplicaSpec

_LATE_BATCH = 10**6
_Call = tuple[InputLayout, TrainingStep | None]


def first_call(
    spec: ReplicaSpec, hooked: HookedModel, sample: Examples
) -> AbstractContextManager[None]:
    """Reports an error in the block as bad input, with what the model was given."""
    hint = inputs_hint(hooked.model_inputs(sample.inputs), spec.config.data)
    what = "training_step" if hooked.step else "first call"
    return first_use(f"The PyTorch model's {what}", spec.config.precision, hint)


def choose_call(spec: ReplicaSpec, hooked: HookedModel, sample: Examples) -> str:
    """Sets the layout and any step of `hooked`. Returns advice if a `training_step` is not run."""
    config = spec.config
    model = hooked.model
    layouts = input_layouts(
        model, spec.data, config.model, bool(spec.guide and spec.guide.channels_first)
    )
    advice = _why_not_run(spec, hooked)
    if defines(model, "training_step") and not advice:
        steps = (
            (each, step) for each in layouts for step in training_steps(sample, spec.data, each)
        )
        try:
            _choose(spec, hooked, sample, steps)
            with first_call(spec, hooked, sample):
                _require_the_same_at_each_batch(spec, hooked, sample)
        except InputError as error:
            if isinstance(error, Float64UnavailableError) or not defines(model, "forward"):
                raise
            cause = error.__cause__ or error
            words = users_traceback(cause).splitlines()[-1][:300]
            words = (
                f"It failed ({words})."
                if not isinstance(cause, UnsupportedStepError)
                else f"twinrun cannot run it, since {cause}."
            )
            advice = f"{words} {OVERRIDE_ADVICE}"
        else:
            return ""
    _choose(spec, hooked, sample, ((layout, None) for layout in layouts))
    return advice


def _why_not_run(spec: ReplicaSpec, hooked: HookedModel) -> str:
    config = spec.config
    if not defines(hooked.model, "training_step"):
        return ""
    if not getattr(hooked.model, "automatic_optimization", True):
        return f"It optimizes manually. {OVERRIDE_ADVICE}"
    if config.model.recipe != "own":
        return "model.recipe=own runs it."
    if config.loss.torch or any(key.startswith("loss.") for key in config.model.explicit_keys):
        return "Leave out the loss.* keys to have it run, or set it aside with model.recipe=config."
    return ""


def _choose(
    spec: ReplicaSpec, hooked: HookedModel, sample: Examples, calls: Iterable[_Call]
) -> None:
    """Takes the first call that runs. If none does, raises the error of the likeliest."""
    running = []
    first = None
    for call in calls:
        first = first or call
        hooked.layout, hooked.step = call
        with suppress(Exception), warnings.catch_warnings(action="ignore"):
            _run(hooked, sample)
            running.append(call)
            if not _misreads_input(spec, hooked, sample):
                return
    assert first
    hooked.layout, hooked.step = running[0] if running else first
    with first_call(spec, hooked, sample):
        _run(hooked, sample)


def _require_the_same_at_each_batch(
    spec: ReplicaSpec, hooked: HookedModel, sample: Examples
) -> None:
    """Tries the step in training mode, at an epoch's first batch and at later ones."""
    step = hooked.step
    assert step
    losses = set()
    for step.batch_index in (spec.plan.steps_per_epoch - 1, _LATE_BATCH, _LATE_BATCH + 1, 0):
        with (
            torch.random.fork_rng([]),
            torch.no_grad(),
            hooked.keeping_buffers(),
            hooked.op_overrides(),
        ):
            losses.add(repr(float(hooked.run(hooked.model_inputs(sample.inputs), sample)[1] or 0)))
    if len(losses) > 1:
        raise UnsupportedStepError("its loss changes with batch_idx, or from one call to the next")


def _run(hooked: HookedModel, sample: Examples) -> None:
    with hooked.evaluating(), hooked.op_overrides():
        hooked.run(hooked.model_inputs(sample.inputs), sample)


def _misreads_input(spec: ReplicaSpec, hooked: HookedModel, sample: Examples) -> bool:
    """With as many steps or rows as channels, a convolution runs on either layout."""
    ambiguous = any(x.ndim > 2 and x.shape[1] == x.shape[-1] for x in members(sample.inputs))
    if not ambiguous or (spec.guide and spec.guide.moves_input_axes):
        return False
    with hooked.evaluating():
        return TracedPass(hooked, sample, (), spec.guide).misreads_input
