"""A `script` job on the Keras side: observes the script, and records the reference's steps."""

from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_impl import compat
from tf_impl.inspect.construction import BuildMonitor
from tf_impl.inspect.describe import TracedModel
from tf_impl.passes import Loss
from tf_impl.recipe import RecipeBuilder
from tf_impl.replica import KerasReplica
from tf_impl.script.watcher import KerasWatcher
from tf_impl.strategies import horovod, process
from twinrun.shared.distributed.group import SingleWorker
from twinrun.shared.distributed.job import Job
from twinrun.shared.model.optimizer import CLIPS
from twinrun.shared.script import steps
from twinrun.shared.script.gradients import GradientPath
from twinrun.shared.script.log import ScriptLog
from twinrun.shared.script.reply import ScriptReply
from twinrun.shared.script.running import ScriptRun
from twinrun.shared.script.steps import ScriptRecording
from twinrun.shared.script.tape import UnsupportedLossError
from twinrun.shared.script.task import observe_and_step
from twinrun.shared.train.initial_state import initialize
from twinrun.shared.train.replica import ReplicaSpec
from twinrun.shared.train.run_folder import save_tensors


class _ObservedRates(keras.optimizers.schedules.LearningRateSchedule):
    """The rates that the script used. The last one holds from there on."""

    def __init__(self, rates: np.ndarray) -> None:
        self._rates = tf.constant(rates, keras.backend.floatx())

    def __call__(self, step: tf.Tensor) -> tf.Tensor:
        return tf.gather(self._rates, tf.minimum(tf.cast(step, tf.int32), len(self._rates) - 1))


class _ObservedRecipe(RecipeBuilder):
    """The script's optimizer. Its loss is the compiled one, unless one was lifted from its loop."""

    def __init__(self, optimizer: Any, loss: Loss | None, *arguments: Any) -> None:
        self._observed = optimizer
        self._lifted = loss
        super().__init__(*arguments)

    def loss(self, traced: TracedModel, *, overridden: bool) -> Loss | None:
        if not self._lifted:
            return super().loss(traced, overridden=overridden)
        self.recipe.chose("loss", "factory", "the script's")
        return self._lifted

    def _optimizer(self, saved: Any) -> keras.optimizers.Optimizer:
        self.recipe.chose("optimizer", "factory", type(self._observed).__name__)
        self.recipe.follows_plan = False
        return self._observed


def observe(job: Job, rank: int) -> ScriptReply:
    process.configure(job, rank)
    run = ScriptRun(job, rank)
    build = BuildMonitor(job.config)
    watcher = KerasWatcher(run.monitor, build)
    return observe_and_step(job, run, watcher, partial(_record, job, watcher, build))


def _record(
    job: Job, watcher: KerasWatcher, build: BuildMonitor, log: ScriptLog, path: GradientPath
) -> ScriptReply:
    training = watcher.training
    assert training
    job = steps.step_job(job, log)
    data = steps.dataset_of(log, training.structure)
    data.save(steps.folder_of(job) / steps.DATA)
    spec = ReplicaSpec(config=job.config, data=data, on_gpu=job.on_gpu).for_check()
    changes: dict[str, Any] = {"learning_rate": _ObservedRates(log.rate_table[0])}
    if path.clip:
        if any(getattr(training.optimizer, each, None) for each in CLIPS):
            raise UnsupportedLossError("both its loop and its optimizer clip the gradients")
        changes.update([path.clip])
    loss = None if log.replays_step else watcher.tape_hooks.loss(training, path.factor)
    optimizer = training.new_optimizer(changes)
    if limit := changes.get("global_clipnorm"):
        compat.clip_globally_as_tensorflow(optimizer, limit)
    recipe = partial(_ObservedRecipe, optimizer, loss)
    replica = KerasReplica(spec, lambda _: training.rewound(), recipe, build)
    trained = replica.updater.trained.items()
    replica.updater.densified = {name for name, each in trained if not training.is_sparse(each)}
    group = SingleWorker()
    native = replica.weights()
    initialize(job, replica, group, native)
    assert log.train
    responses = steps.responses(replica.observer, spec, log.train.names)
    save_tensors(steps.folder_of(job) / steps.RESPONSES, responses)
    loop = ScriptRecording(log, log.rate_table, job, spec, replica, group, native)
    horovod.fit(replica, group, loop)
    return ScriptReply(check=loop.finish())
