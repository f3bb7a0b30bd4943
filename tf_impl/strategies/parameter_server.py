"""`framework=tf_ps`: asynchronous training on TensorFlow's own gRPC servers.

Keras 3 does not support `ParameterServerStrategy`. So every worker builds one and the same graph,
whose variables and optimizer lie on the servers, and runs it in a session of its own.
"""

import time
from dataclasses import fields
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_impl import compat
from tf_impl.graphs import compiled
from tf_impl.inspect.catalog import Weight
from tf_impl.replica import KerasReplica
from tf_impl.step import Stepper
from tf_impl.strategies import process
from tf_impl.updater import Updater, assignments, state_of
from twinrun.shared.distributed.job import Job
from twinrun.shared.model.description import STATISTICS, Tensors
from twinrun.shared.model.state import TrainingState
from twinrun.shared.train.asynchronous import TALLIES, Tally, Update, shards
from twinrun.shared.train.plan import Batch
from twinrun.shared.train.replica import ReplicaSpec
from twinrun.shared.train.step import StepMetrics

v1 = tf.compat.v1
_ENDLESS = 2**62


def _device(server: int) -> Any:
    return tf.device(f"/job:ps/task:{server}/CPU:0")


def _start(job: Job, rank: int) -> tuple[tf.distribute.Server, Any]:
    workers, addresses = job.config.layout.workers, [f"{p.address}:{p.port}" for p in job.places]
    name, index = ("worker", rank) if rank < workers else ("ps", rank - workers)
    # A task that knew of other workers would wait for them, and fail with them.
    options = v1.ConfigProto(
        device_filters=[*(["/job:ps"] if name == "worker" else []), f"/job:{name}/task:{index}"],
        device_count={"GPU": 0},
        log_device_placement=job.config.layout.log_placement,
    )
    cluster = {"worker": addresses[:workers], "ps": addresses[workers:]}
    return tf.distribute.Server(cluster, name, index, config=options), options


def _end_queue(server: int) -> tf.queue.FIFOQueue:
    with _device(server):
        return tf.queue.FIFOQueue(1, tf.int32, (), shared_name="end")


def serve(job: Job, rank: int, spec: ReplicaSpec) -> None:
    server, options = _start(job, rank)
    with tf.Graph().as_default(), v1.Session(server.target, config=options) as session:
        session.run(_end_queue(rank - job.config.layout.workers).dequeue())
    time.sleep(1)  # For the chief to get its answer.


class TensorFlowServers:
    transport = "grpc"

    def __init__(self, job: Job, rank: int, replica: KerasReplica) -> None:
        self._replica, self._stepper = replica, Stepper(replica, None)
        self._server, options = _start(job, rank)
        held = shards(replica.description, job.config.layout.servers)
        self._session = v1.Session(self._server.target, tf.Graph(), options)
        self._weights: dict[str, Weight] = {}
        self._updaters: list[Updater] = []
        with self._session.graph.as_default():
            for server, names in enumerate(held):
                with _device(server):
                    self._build_shard(names, f"tf/server {server}")
            with _device(0):
                self._build_counts()
                self._build_pull_and_push()
            self._ends = [_end_queue(server).enqueue(1) for server in range(len(held))]
        self._ready = False

    def step_alone(self, batch: Batch) -> tuple[Tensors, StepMetrics]:
        gradients, metrics = self._stepper.gradients(batch)
        weights = self._replica.weights() if self._replica.statistics else {}
        statistics = {name: weights[name] for name in weights if name.endswith(STATISTICS)}
        return self._replica.updater.neutral_gradients(gradients).dense | statistics, metrics

    def initialize(self, state: TrainingState) -> None:
        with self._session.graph.as_default():
            self._session.run([v.initializer for v in v1.global_variables() if v is not self._open])
        values = [(variable.value, value) for variable, value in assignments(self._updaters, state)]
        values += [(v.value, state.weights[name]) for name, (v, _) in self._weights.items()]
        values += [(self._step, state.step), (self._tickets, state.step)]
        for variable, value in values:
            start = variable.initializer
            self._session.run(start, {start.inputs[1]: np.reshape(value, variable.shape)})
        self._session.run(self._open.initializer)

    def tally(self, name: Tally, add: int = 0) -> int:
        while not self._ready and not self._session.run(self._is_open):
            time.sleep(0.05)
        self._ready = True
        return int(self._session.run(self._tallies[name], {self._addend: add}))

    def ticket(self) -> int | None:
        ticket, stopped = self._take_ticket()
        return None if stopped else int(ticket) + 1

    def pull(self) -> tuple[int, Tensors]:
        step, *values = self._pull()
        pairs = zip(self._weights.items(), values, strict=True)
        return int(step), {name: np.reshape(value, shape) for (name, (_, shape)), value in pairs}

    def push(self, changes: Tensors, update: list[float]) -> None:
        values = (changes[name].reshape(self._weights[name][0].shape) for name in self._changes)
        self._push(np.array(update), *values)

    def updates(self) -> list[list[float]]:
        return list(self._take_updates().tolist())

    def state(self, step: int) -> TrainingState:
        state = state_of(
            self._updaters, step, lambda each: self._session.run([v.value for v in each])
        )
        state.weights.update(self.pull()[1])
        return state

    def close(self) -> None:
        self._session.run(self._ends)

    def _build_shard(self, names: list[str], prefix: str) -> None:
        """Creates one server's copies of the named weights, and an optimizer for them."""
        for name in names:
            local, shape = self._replica.updater.weights[name]
            remote = keras.Variable(
                "zeros", local.shape, local.dtype, local.trainable, name=local.name
            )
            remote.constraint = local.constraint
            self._weights[name] = remote, shape
        weights = {name: self._weights[name] for name in names}
        if trained := [variable for variable, _ in weights.values() if variable.trainable]:
            optimizer = self._replica.recipe_builder.another_optimizer()
            optimizer.build(trained)
            follows_plan = self._replica.recipe.follows_plan
            self._updaters.append(Updater(optimizer, weights, follows_plan, prefix))

    def _build_counts(self) -> None:
        self._step, self._tickets, self._open = (tf.Variable(np.int64(0)) for _ in range(3))
        self._is_open, self._addend = self._open.is_initialized(), v1.placeholder(tf.int64, ())
        counts = {name: tf.Variable(np.int64(0)) for name in TALLIES}
        self._tallies = {
            name: tf.identity(v.assign_add(self._addend)) for name, v in counts.items()
        }
        self._take_ticket = self._session.make_callable(
            [self._tickets.count_up_to(_ENDLESS), counts["stopped"].read_value()]
        )

    def _build_pull_and_push(self) -> None:
        names = [field.name for field in fields(Update)]
        update = v1.placeholder(tf.float64, [len(names)])
        noted = dict(zip(names, tf.unstack(update), strict=True))
        self._changes, done = {}, []
        for name, (variable, _) in self._weights.items():
            if variable.trainable or name.endswith(STATISTICS):
                with tf.device(variable.value.device):
                    self._changes[name] = change = v1.placeholder(variable.dtype, variable.shape)
                    done += [] if variable.trainable else [variable.value.assign(change)]
        planned = noted["rate"]
        for updater in self._updaters:
            with tf.device(compat.step_counter(updater.optimizer).value.device):
                gradients = [self._changes[name] for name in updater.trained]
                noted["rate"] = compiled(_update)(updater, gradients, planned)
                done.append(noted["rate"])
        with tf.control_dependencies(done):
            step = self._step.count_up_to(_ENDLESS)
        noted["staleness"] = tf.cast(step, tf.float64) - noted["staleness"]
        queue = tf.queue.FIFOQueue(-1, tf.float64, [update.shape], shared_name="updates")
        call = self._session.make_callable
        self._push = call(
            queue.enqueue(tf.stack([*noted.values()])), [update, *self._changes.values()]
        )
        self._take_updates = call(queue.dequeue_many(queue.size()))
        read_at = self._step.read_value()
        with tf.control_dependencies([read_at]):
            self._pull = call([read_at, *(v.value.read_value() for v, _ in self._weights.values())])


def _update(updater: Updater, gradients: list[tf.Tensor], planned: tf.Tensor) -> tf.Tensor:
    rate = updater.take_rate(planned)
    updater.apply(gradients)
    return tf.identity(rate)


def connect(job: Job, rank: int, spec: ReplicaSpec) -> tuple[KerasReplica, TensorFlowServers]:
    process.configure(job, rank)
    replica = KerasReplica(spec)
    return replica, TensorFlowServers(job, rank, replica)
