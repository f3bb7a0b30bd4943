"""`framework=torch_ddp`: a plain step through `DistributedDataParallel`."""

from typing import Any

import torch
from torch import Tensor, distributed
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from torch_impl.capture.step import captured_if_asked
from torch_impl.gradients import gathered
from torch_impl.replica import TorchReplica
from torch_impl.step import TrainStep
from torch_impl.strategies import process
from torch_impl.strategies.horovod import build
from twinrun.shared.distributed.group import Group, SingleWorker
from twinrun.shared.distributed.job import Job
from twinrun.shared.train.step import StepLoop, take_steps

__all__ = ["build", "fit", "join"]

# BatchNorm statistics are averaged over the workers; DDP would hand out rank 0's.
DDP_OPTIONS: dict[str, Any] = {"broadcast_buffers": False, "gradient_as_bucket_view": True}


class TorchGroup:
    """A process group on `torch.distributed`."""

    def __init__(self, job: Job, rank: int) -> None:
        self.backend = "nccl" if job.on_gpu and not job.gpus_shared else "gloo"
        self.transport = f"ddp-{self.backend}"
        self._device = "cuda" if job.on_gpu else "cpu"
        distributed.init_process_group(
            "cpu:gloo,cuda:nccl" if self.backend == "nccl" else "gloo",
            store=process.store(job, rank),
            rank=rank,
            world_size=job.config.layout.workers,
            timeout=process.NEVER,
        )
        self.rank = distributed.get_rank()
        self.size = distributed.get_world_size()

    def gather(self, value: Any) -> list[Any]:
        values: list[Any] = [None] * self.size
        distributed.all_gather_object(values, value)
        return values

    def sum(self, value: float) -> float:
        distributed.all_reduce(total := torch.tensor([value], device=self._device))
        return total.item()

    def leave(self) -> None:
        distributed.destroy_process_group()


class DdpStep(TrainStep):
    """Has DDP sum each bucket of gradients during the backward pass."""

    reduces_in_backward = True

    def __init__(self, replica: TorchReplica, ddp: DistributedDataParallel, group: Group) -> None:
        super().__init__(replica)
        self._group = group
        self.without_communication = ddp.no_sync
        ddp.register_comm_hook(None, self._sum_bucket)

    def last_backward(self, total: Tensor, extras: Tensor) -> None:
        summing = distributed.all_reduce(extras, async_op=True)
        self.backward(total)
        summing.wait()

    def _sum_bucket(self, _: None, bucket: distributed.GradBucket) -> Future[Tensor]:
        """Sums where DDP would average: each worker's gradients are weighted by its share."""
        if bucket.is_last():
            self.wait_began = self.now()
        gradients = bucket.buffer()
        if gradients.is_sparse:
            joined: Future[Tensor] = Future()
            joined.set_result(gathered(gradients, self._group.gather))
            return joined
        sent = gradients.half() if self.compresses else gradients

        def received(summing: Future[Any]) -> Tensor:
            summing.wait()  # Raises if a peer was lost.
            return gradients.copy_(sent)

        return distributed.all_reduce(sent, async_op=True).get_future().then(received)


def join(job: Job, rank: int) -> Group:
    process.configure(job, rank)
    return TorchGroup(job, rank) if job.config.layout.workers > 1 else SingleWorker()


def fit(replica: TorchReplica, group: Group, loop: StepLoop) -> None:
    if group.size > 1:
        ddp = DistributedDataParallel(replica.objective, **DDP_OPTIONS)
        step: TrainStep = DdpStep(replica, ddp, group)
        step.objective = ddp
    else:
        step = TrainStep(replica)
    take_steps(loop, captured_if_asked(step))
