"""A `script` job on the PyTorch side: observes the script, and replays the reference's steps."""

import math
from dataclasses import replace
from functools import partial

import torch

from torch_impl.input_pipeline import from_host
from torch_impl.replica import TorchReplica
from torch_impl.script.recipe import Adapter, ObservedRecipe, observed_loss
from torch_impl.script.watcher import TorchWatcher
from torch_impl.strategies import horovod, process
from twinrun.shared.data.dataset import Dataset
from twinrun.shared.distributed.group import SingleWorker
from twinrun.shared.distributed.job import Job
from twinrun.shared.parity.scripts.loop import comparable_updates
from twinrun.shared.parity.trace import EVALUATION_LOSS
from twinrun.shared.script import steps
from twinrun.shared.script.gradients import GradientPath
from twinrun.shared.script.log import ScriptLog, load_logs
from twinrun.shared.script.mapping import find_mapping
from twinrun.shared.script.reply import ScriptReply
from twinrun.shared.script.running import ScriptRun
from twinrun.shared.script.steps import ScriptReplay
from twinrun.shared.script.task import observe_and_step
from twinrun.shared.train.replica import ReplicaSpec
from twinrun.shared.train.run_folder import load_tensors

_LOSS_RTOL = 1e-4


def observe(job: Job, rank: int) -> ScriptReply:
    process.configure(job, rank)
    torch.manual_seed(job.config.seed + rank)
    run = ScriptRun(job, rank)
    watcher = TorchWatcher(run.monitor, job, rank)
    return observe_and_step(job, run, watcher, partial(_replay, job, watcher))


def _replay(job: Job, watcher: TorchWatcher, log: ScriptLog, path: GradientPath) -> ScriptReply:
    if not (guide := job.guide):  # The Keras script's steps could not be recorded.
        return ScriptReply()
    training = watcher.training
    folder = steps.folder_of(job)
    (keras,) = load_logs(folder, "tf", 1)
    assert training and watcher.first_call and keras.train and log.train
    job = steps.step_job(job, keras)
    torch.set_default_dtype(getattr(torch, job.config.dtype))
    torch.set_grad_enabled(True)
    mapping = find_mapping(keras.train.arrays, log.train.arrays)
    adapter = Adapter(watcher.first_call, watcher.losses, mapping)
    training.model.register_forward_pre_hook(adapter.arguments, prepend=True, with_kwargs=True)
    is_update = keras.batch_size == log.update_size or log.accumulation == 1
    sizes = steps.step_sizes(keras)
    loss = observed_loss(training, watcher.losses, adapter, path.factor, sizes, is_update=is_update)
    rates = log.rate_table[:, : comparable_updates(keras, log)]
    recipe = partial(ObservedRecipe, training, loss, path, rates)

    def build(spec: ReplicaSpec) -> TorchReplica:
        replica = TorchReplica(spec, lambda _: training.rewound(), recipe, watcher.half)
        replica.objective.adds_penalty = False
        return replica

    data = Dataset.open(folder / steps.DATA)
    spec = ReplicaSpec(
        config=job.config, data=data, on_gpu=job.on_gpu, keras_recipe=job.keras_recipe
    )
    # Layers pair by their values, so the inputs must have their scale before the guide is used.
    unguided = replace(guide, fingerprint={})
    floats = [mapping[n].name for n, x in log.train.arrays.items() if x.dtype.kind == "f"]
    responses = steps.responses(build(replace(spec, guide=unguided)).observer, spec, floats)
    adapter.mapping = steps.compensated(
        mapping, load_tensors(folder / steps.RESPONSES), responses, data
    )
    spec = replace(spec, guide=guide).for_check()
    replica = build(spec)
    loop = ScriptReplay(keras, rates, job, spec, replica, SingleWorker())
    differs = _evaluation_loss_differs(watcher, adapter, replica, loop) if loop.steps else None
    if loop.steps:
        horovod.fit(replica, loop.group, loop)
    return ScriptReply(
        check=loop.finish(), mapping=adapter.mapping, evaluation_loss_differs=differs
    )


def _evaluation_loss_differs(
    watcher: TorchWatcher, adapter: Adapter, replica: TorchReplica, loop: ScriptReplay
) -> bool | None:
    """Whether the evaluation's loss is neither training's nor Keras's, as a mean or as a sum."""
    terms = watcher.losses.terms
    size = len(loop.evaluation_rows)
    fitting = all(each.size == size or each.fits_any_size for each in terms.values())
    if not (len(terms) == 2 and len(watcher.losses.forms) == 1 and fitting and watcher.training):
        return None
    batch, noise = from_host(loop.eval_batch, replica.device)
    with replica.objective.hooked.evaluating():
        outputs = replica.objective.compute(batch, noise, training=False).returned
        run = partial(adapter.run, modules=watcher.training.modules, outputs=outputs, batch=batch)
        trained, evaluated = (float(run(terms[each], rows=slice(None))) for each in (True, False))
    forward = loop.load_reference().steps[0].forward
    in_keras = forward.values[EVALUATION_LOSS].item() - forward.penalty
    values = math.prod(adapter.mapping["target 0"].shape)
    return not any(
        math.isclose(evaluated / count, wanted, rel_tol=_LOSS_RTOL)
        for wanted in (trained, in_keras)
        for count in (1, size, size * values)
    )
