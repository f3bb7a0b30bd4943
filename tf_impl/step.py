"""One worker's compiled training step: its backward passes, the allreduce, and the update."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tf_impl import compat
from tf_impl.compat import compiled
from tf_impl.input_pipeline import DeviceDataset, from_host, shares
from tf_impl.replica import KerasReplica
from twinrun.shared.config.schema import Config
from twinrun.shared.train.plan import Batch
from twinrun.shared.train.step import Intercept, PendingMetrics, StepMetrics

Allreduce = Callable[[list[tf.Tensor]], list[tf.Tensor]]
"""Sums each tensor over the workers."""
# With more weights than this the update is memory-bound, and gains from XLA's fusion.
_XLA_UPDATE_THRESHOLD = 10**7


def timed_allreduce(
    config: Config, allreduce: Allreduce, gradients: list[tf.Tensor], others: list[tf.Tensor]
) -> tuple[list[tf.Tensor], list[tf.Tensor], tf.Tensor]:
    """Returns both lists summed over the workers, and the seconds taken. Compresses gradients."""
    with tf.control_dependencies(tf.nest.flatten(gradients, expand_composites=True)):
        began = tf.timestamp()
    with tf.control_dependencies([began]):
        if config.layout.compression == "none":
            sums = allreduce([*gradients, *others])
        else:  # A grouped allreduce takes one dtype.
            sums = allreduce([tf.cast(each, tf.float16) for each in gradients]) + allreduce(others)
    with tf.control_dependencies(tf.nest.flatten(sums, expand_composites=True)):
        seconds = tf.timestamp() - began
    count = len(gradients)
    return [tf.cast(each, config.dtype) for each in sums[:count]], sums[count:], seconds


def seed_state(variable: compat.Variable, index: int, seed: tf.Tensor) -> tf.Tensor:
    """The state in which the model's `index`th seed generator starts a step."""
    return tf.cast(tf.stack([seed + index, tf.zeros_like(seed)]), variable.dtype)


def with_xla(function: Callable[..., Any], enabled: bool) -> Callable[..., Any]:
    return compiled(function, jit_compile=True) if enabled else function


class TrainStep:
    """Takes a worker's steps. The last pass, the allreduce and the update are one graph call."""

    def __init__(self, replica: KerasReplica, allreduce: Allreduce | None) -> None:
        self._replica = replica
        self._allreduce = allreduce
        self._config = replica.spec.config
        sites = replica.description.dropouts
        self._dataset = DeviceDataset(replica.spec, sites) if replica.data_on_device else None
        builtin_optimizer = replica.recipe.sources["optimizer"] == "config"
        large = builtin_optimizer and replica.description.weight_count > _XLA_UPDATE_THRESHOLD
        # Horovod's ops cannot sit inside XLA, so the parts on either side are compiled apart.
        xla = replica.execution.mode == "xla"
        self._accumulate = with_xla(replica.objective.accumulate, xla)
        self._apply = with_xla(replica.updater.apply, xla or large)
        self._run_pass = compiled(self._pass)
        self._run_last_pass = compiled(self._last_pass)
        self._run_update = compiled(self._update)
        self._run_both = compiled(lambda *args: self._update(*self._last_pass(*args), args[-1]))

    def step(self, batch: Batch, intercept: Intercept | None) -> PendingMetrics:
        args, input_seconds = self._up_to_last_pass(batch)
        if intercept is None:
            metrics = self._run_both(*args)
        else:
            gradients, sums = self._run_last_pass(*args)
            updater = self._replica.updater
            gradients = updater.native_gradients(intercept(updater.neutral_gradients(gradients)))
            metrics = self._run_update(gradients, sums, args[-1])
        return lambda: StepMetrics(*[*metrics.numpy().tolist(), input_seconds])

    def gradients(self, batch: Batch) -> tuple[list[tf.Tensor], StepMetrics]:
        """Runs a step's backward passes, and makes no update."""
        gradients, sums = self._run_last_pass(*self._up_to_last_pass(batch)[0])
        loss, penalty, correct, *_ = sums.numpy().tolist()
        return gradients, StepMetrics(loss, penalty, correct, 0, 0, batch.rate)

    def _up_to_last_pass(self, batch: Batch) -> tuple[tuple[Any, ...], float]:
        """Returns the arguments of the last pass, and the seconds spent on preparing inputs."""
        scalars = np.array([batch.native_seed, batch.rate, *batch.votes, batch.share])
        accumulated: list[tf.Tensor] = []
        feed: Any = None
        input_seconds = 0.0
        for part in batch.passes():
            if feed is not None:
                accumulated = self._run_pass(feed, accumulated, scalars)
            began = time.perf_counter()
            feed = (part.indices, *shares(part)) if self._dataset else from_host(part)
            input_seconds += time.perf_counter() - began
        return (feed, accumulated, scalars), input_seconds

    def _pass(self, feed: Any, accumulated: list[tf.Tensor], scalars: tf.Tensor) -> list[tf.Tensor]:
        for index, variable in enumerate([] if accumulated else self._replica.seeds):
            variable.assign(seed_state(variable, index, scalars[0]))
        return self._accumulate(self._dataset.gather(*feed) if self._dataset else feed, accumulated)

    def _last_pass(
        self, feed: Any, accumulated: list[tf.Tensor], scalars: tf.Tensor
    ) -> tuple[Any, Any]:
        """Returns the reduced gradients, and `[loss, penalty, correct, *votes, seconds]`."""
        *gradients, sums = self._pass(feed, accumulated, scalars)
        sums = tf.concat([sums, tf.cast(scalars[2:4], sums.dtype)], 0)
        seconds = tf.zeros((), tf.float64)
        if allreduce := self._allreduce:
            share = tf.cast(scalars[4], sums.dtype)
            others = [*(share * compat.value_of(each) for each in self._replica.statistics), sums]
            gradients, others, seconds = timed_allreduce(self._config, allreduce, gradients, others)
            *averages, sums = others
            for variable, average in zip(self._replica.statistics, averages, strict=True):
                variable.assign(average)
        return gradients, tf.concat([tf.cast(sums, tf.float64), [seconds]], 0)

    def _update(self, gradients: list[tf.Tensor], sums: tf.Tensor, scalars: tf.Tensor) -> tf.Tensor:
        """Applies the gradients, and returns the fields of `StepMetrics`."""
        rate = self._replica.updater.set_rate_if_planned(scalars[1])
        self._apply(gradients)
        return tf.concat([sums[:-1], [rate], sums[-1:]], 0)
