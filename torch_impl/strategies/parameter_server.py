"""`framework=torch_ps`: asynchronous training on `torch.distributed.rpc`.

Every server builds the model and its optimizer, and updates only the tensors of its own shard.
"""

import threading
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import astuple, replace
from typing import Any

from torch.distributed import register_rendezvous_handler, rpc

from torch_impl.compat import tcp_only
from torch_impl.replica import TorchReplica
from torch_impl.step import TrainStep
from torch_impl.strategies import process
from twinrun.shared.distributed.job import Job
from twinrun.shared.model.description import Tensors
from twinrun.shared.model.gradients import StepGradients
from twinrun.shared.model.state import TrainingState
from twinrun.shared.train.asynchronous import LoggedUpdate, Tally, shards
from twinrun.shared.train.plan import Batch
from twinrun.shared.train.replica import ReplicaSpec
from twinrun.shared.train.step import StepMetrics


class _Server:
    """One server's shard of the weights. Server 0 also keeps the job's counters."""

    instance: "_Server"

    def __init__(self, replica: TorchReplica, names: list[str]) -> None:
        self._replica = replica
        self._names = names
        self._counts = Counter[str]()
        self._updates: list[list[float]] = []
        self.lock = threading.Lock()
        self.ended = threading.Event()

    def initialize(self, state: TrainingState) -> None:
        if state.step:
            self._replica.restore(state)
        self._replica.set_weights(state.weights)
        self._counts.update(step=state.step, tickets=state.step, open=1)

    def tally(self, name: str, add: int) -> int:
        self._counts[name] += add
        return self._counts[name]

    def ticket(self) -> int | None:
        return None if self._counts["stopped"] else self.tally("tickets", 1)

    def pull(self) -> tuple[int, Tensors]:
        return self._counts["step"], self._replica.weights(self._names)

    def push(self, changes: Tensors, update: LoggedUpdate, logs: bool) -> None:
        statistics = {n: changes.pop(n) for n in self._replica.statistics if n in changes}
        self._replica.set_weights(statistics)
        self._replica.set_gradients(StepGradients(changes))
        step = self.tally("step", 1)
        rate = self._replica.update(step, update.rate)
        if logs:
            staleness = step - 1 - update.staleness
            self._updates.append([*astuple(replace(update, rate=rate, staleness=staleness))])

    def updates(self) -> list[list[float]]:
        taken = self._updates
        self._updates = []
        return taken

    def state(self, step: int) -> TrainingState:
        state = self._replica.state(step)
        slots = {n: v for n, v in state.optimizer.items() if n.rpartition("/")[0] in self._names}
        return replace(state, weights=self._replica.weights(self._names), optimizer=slots)

    def close(self) -> None:
        self.ended.set()


def _on_server(method: str, *arguments: Any) -> Any:
    with _Server.instance.lock:
        return getattr(_Server.instance, method)(*arguments)


def _join(job: Job, rank: int) -> None:
    def handler(*_: Any, **__: Any) -> Iterator[tuple[Any, int, int]]:
        yield process.store(job, rank), rank, len(job.places)

    register_rendezvous_handler("twinrun", handler)
    options = rpc.TensorPipeRpcBackendOptions(
        init_method="twinrun://",
        rpc_timeout=process.NEVER.total_seconds(),
        num_worker_threads=4,
        **tcp_only(rpc.TensorPipeRpcBackendOptions),
    )
    rpc.init_rpc(f"task-{rank}", rank=rank, world_size=len(job.places), rpc_backend_options=options)


def serve(job: Job, rank: int, spec: ReplicaSpec) -> None:
    process.configure(job, rank)
    replica = TorchReplica(spec)
    layout = job.config.layout
    names = shards(replica.description, layout.servers)[rank - layout.workers]
    _Server.instance = _Server(replica, names)
    _join(job, rank)
    _Server.instance.ended.wait()
    time.sleep(1)  # Lets the reply to the chief's `close` go out.


class TorchServers:
    """A worker's client of the parameter servers."""

    transport = "torch-rpc"

    def __init__(self, job: Job, replica: TorchReplica) -> None:
        self._replica = replica
        self._train_step = TrainStep(replica)
        self._first = job.config.layout.workers
        self._shards = shards(replica.description, job.config.layout.servers)
        self._ready = False

    def compute_gradients(self, batch: Batch) -> tuple[Tensors, StepMetrics]:
        metrics, _ = self._train_step.compute_gradients(batch)
        changes = self._replica.gradients().dense | self._replica.weights(self._replica.statistics)
        return changes, StepMetrics(*[*metrics.tolist(), batch.rate])

    def initialize(self, state: TrainingState) -> None:
        for server in reversed(range(len(self._shards))):
            self._call(server, "initialize", state)

    def tally(self, name: Tally, add: int = 0) -> int:
        while not self._ready and not self._call(0, "tally", "open", 0):
            time.sleep(0.05)
        self._ready = True
        return int(self._call(0, "tally", name, add))

    def ticket(self) -> int | None:
        ticket: int | None = self._call(0, "ticket")
        return ticket

    def pull(self) -> tuple[int, Tensors]:
        answers = self._on_all("pull")
        return answers[0][0], {name: value for _, held in answers for name, value in held.items()}

    def push(self, changes: Tensors, update: list[float]) -> None:
        for server, names in reversed(list(enumerate(self._shards))):
            shard = {name: changes[name] for name in names if name in changes}
            self._call(server, "push", shard, LoggedUpdate(*update), server == 0)

    def updates(self) -> list[list[float]]:
        return list(self._call(0, "updates"))

    def state(self, step: int) -> TrainingState:
        first: TrainingState
        first, *others = self._on_all("state", step)
        for other in others:
            first.weights.update(other.weights)
            first.optimizer.update(other.optimizer)
        return replace(first, native={}) if others else first

    def close(self) -> None:
        self._on_all("close")

    def _call(self, server: int, *arguments: Any) -> Any:
        return rpc.rpc_sync(self._first + server, _on_server, arguments)

    def _on_all(self, *arguments: Any) -> list[Any]:
        servers = range(self._first, self._first + len(self._shards))
        return [f.wait() for f in [rpc.rpc_async(s, _on_server, arguments) for s in servers]]


def connect(job: Job, rank: int, spec: ReplicaSpec) -> tuple[TorchReplica, TorchServers]:
    process.configure(job, rank)
    replica = TorchReplica(spec)
    _join(job, rank)
    return replica, TorchServers(job, replica)
