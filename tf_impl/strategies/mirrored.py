"""`framework=tf_mirrored`: `MirroredStrategy`, with a custom step over a distributed dataset."""

import copy
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_impl import compat
from tf_impl.graphs import compiled
from tf_impl.input_pipeline import DeviceBatch, HostFeed
from tf_impl.inspect.optimizers import unwrapped
from tf_impl.replica import KerasReplica
from tf_impl.step import combined, seed_state
from tf_impl.strategies import process
from twinrun.shared.distributed.job import Job
from twinrun.shared.distributed.replica_threads import ReplicaThreads, ThreadGroup
from twinrun.shared.train.plan import Batch
from twinrun.shared.train.replica import ReplicaSpec
from twinrun.shared.train.step import Intercept, PendingMetrics, StepLoop, StepMetrics, take_steps

Element = tuple[tuple[DeviceBatch, ...], tf.Tensor]
"""A replica's passes in one step, and its seed."""


class Mirror:
    def __init__(self, job: Job) -> None:
        layout, kind = job.config.layout, "GPU" if job.on_gpu else "CPU"
        devices = tf.config.list_physical_devices(kind)
        cut = len(devices) < layout.workers
        if cut:
            limit = {"memory_limit": layout.gpu_memory_mb} if job.on_gpu else {}
            parts = [tf.config.LogicalDeviceConfiguration(**limit)] * layout.workers
            tf.config.set_logical_device_configuration(devices[0], parts)
        nccl = job.on_gpu and not cut
        self.transport = "mirrored-nccl" if nccl else "mirrored-copies"
        self.strategy = tf.distribute.MirroredStrategy(
            [device.name for device in tf.config.list_logical_devices(kind)],
            tf.distribute.NcclAllReduce() if nccl else tf.distribute.ReductionToOneDevice(),
        )

    def sum(self, values: list[float]) -> float:
        own = self.strategy.experimental_distribute_values_from_function(
            lambda context: tf.constant(values[context.replica_id_in_sync_group])
        )
        sums = compiled(lambda: self.strategy.run(_allreduce, ([own],)))()
        return float(self.strategy.experimental_local_results(sums[0])[0])


def _allreduce(tensors: list[tf.Tensor]) -> list[tf.Tensor]:
    context = tf.distribute.get_replica_context()
    return list(context.all_reduce(tf.distribute.ReduceOp.SUM, tensors))


class _Stepper:
    """Steps all the replicas at once."""

    def __init__(
        self, replica: KerasReplica, strategy: tf.distribute.Strategy, loops: list[StepLoop]
    ) -> None:
        self._replica, self._strategy, self._config = replica, strategy, replica.spec.config
        # The optimizer would sum the gradients a second time.
        compat.disable_gradient_allreduce(unwrapped(replica.updater.optimizer))
        self._elements = iter(
            strategy.distribute_datasets_from_function(lambda _: self._dataset(loops))
        )
        self._passes: Callable[..., Any] = self._replica_passes
        if self._config.compile:
            self._passes = compiled(self._passes, jit_compile=True)
        self.combine, self.update = compiled(self._combined), compiled(self._updated)
        self.whole = compiled(lambda batch, rate: self._updated(*self._combined(batch), rate))

    def next_element(self) -> Any:
        return self._elements.get_next()

    def _dataset(self, loops: list[StepLoop]) -> tf.data.Dataset:
        """The strategy deals consecutive elements to consecutive replicas."""

        def elements() -> Iterator[Element]:
            for step in loops[0].steps:
                yield from (self._element(loop.batch(step)) for loop in loops)

        def signature(value: np.ndarray) -> tf.TensorSpec:
            return tf.TensorSpec((None, *value.shape[1:]) if value.ndim else (), value.dtype)

        first = next(elements())
        return tf.data.Dataset.from_generator(
            elements, output_signature=tf.nest.map_structure(signature, first)
        ).prefetch(len(loops))

    def _element(self, batch: Batch) -> Element:
        passes = batch.passes()
        idle = [replace(passes[0], share=0.0)] * (self._config.train.backward_passes - len(passes))
        return tuple(map(HostFeed().send, passes + idle)), np.array(batch.native_seed)

    def _replica_passes(self, element: Element) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
        """The passes' sums, and the state after them. Assigning state here would make the
        strategy average it without regard to the replicas' shares."""
        (passes, seed), replica = element, self._replica
        seeds = {id(v): seed_state(v, index, seed) for index, v in enumerate(replica.seeds)}
        variables = replica.model.non_trainable_variables
        state = [seeds.get(id(v), tf.identity(v.value)) for v in variables]
        trained = [(variable, variable.value) for variable in replica.model.trainable_variables]
        so_far: list[tf.Tensor] = []
        for batch in passes:
            scope = keras.StatelessScope(zip(variables, state, strict=True), collect_losses=True)
            scope.state_mapping |= {id(variable): value for variable, value in trained}
            with tf.control_dependencies(so_far), scope:
                so_far = replica.objective.accumulate(replica.updater, batch, so_far)
            after = map(scope.get_current_value, variables)
            state = [tf.where(batch.share > 0, a, b) for a, b in zip(after, state, strict=True)]
        return so_far, state

    def _combined(self, element: Any) -> tuple[list[tf.Tensor], tf.Tensor]:
        replica, strategy = self._replica, self._strategy
        variables = replica.model.non_trainable_variables
        positions = {id(variable): index for index, variable in enumerate(variables)}
        averaged = [positions[id(variable)] for variable in replica.statistics]

        def on_replica(element: Element) -> tuple[Any, ...]:
            (*gradients, sums), state = self._passes(element)
            share = tf.cast(tf.add_n([batch.share for batch in element[0]]), sums.dtype)
            others = [*(share * state[index] for index in averaged), sums]
            gradients, others, seconds = combined(self._config, _allreduce, gradients, others)
            for index, average in zip(averaged, others, strict=False):
                state[index] = average
            return gradients, state, tf.concat([tf.cast(others[-1], tf.float64), [seconds]], 0)

        gradients, state, sums = strategy.run(on_replica, (element,))
        for variable, value in zip(variables, state, strict=True):
            variable.assign(self.first(value))
        return gradients, self.first(sums)

    def _updated(self, gradients: list[Any], sums: tf.Tensor, planned: tf.Tensor) -> tf.Tensor:
        rate = self._replica.updater.take_rate(planned)
        self._strategy.run(self._replica.updater.apply, (gradients,))
        return tf.concat([sums, [rate]], 0)

    def first(self, values: Any) -> tf.Tensor:
        return self._strategy.experimental_local_results(values)[0]


def join(job: Job, rank: int) -> ReplicaThreads:
    process.configure(job, rank, replicas=job.config.layout.workers)
    mirror = Mirror(job)
    return ReplicaThreads(mirror.strategy.num_replicas_in_sync, mirror.transport, mirror)


def build(spec: ReplicaSpec, member: ThreadGroup) -> KerasReplica:
    def in_scope() -> KerasReplica:
        with member.common.strategy.scope():
            return KerasReplica(spec)

    view = copy.copy(member.once(in_scope))
    view.data_on_device = False
    view.observer = copy.copy(view.observer)
    view.observer.device_index = member.rank
    return view


def fit(replica: KerasReplica, member: ThreadGroup, loop: StepLoop) -> None:
    loops = member.gather(loop)
    stepper = member.once(lambda: _Stepper(replica, member.common.strategy, loops))

    def step(batch: Batch, intercept: Intercept | None) -> PendingMetrics:
        stop, save = map(sum, zip(*member.gather(batch.votes), strict=True))
        rate, began = np.array(batch.rate), time.perf_counter()
        element = stepper.next_element() if member.rank == 0 else None
        input_seconds = time.perf_counter() - began
        if intercept is None:
            figures, waited = member.once(lambda: (stepper.whole(element, rate), input_seconds))
        else:
            gradients, sums = member.once(lambda: stepper.combine(element))
            neutral = replica.updater.neutral_gradients(list(map(stepper.first, gradients)))
            chosen = replica.updater.native_gradients(intercept(neutral))
            figures, waited = member.once(lambda: (stepper.update(chosen, sums, rate), 0.0))

        def metrics() -> StepMetrics:
            loss, penalty, correct, seconds, rate = figures.numpy().tolist()
            return StepMetrics(loss, penalty, correct, stop, save, rate, seconds, waited)

        return metrics

    take_steps(loop, step)
