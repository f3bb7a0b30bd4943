"""`framework=lightning`: a real `Trainer`, with the gradients combined by DDP."""

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy
from torch.optim import Optimizer

from torch_impl.capture.step import captured_if_asked
from torch_impl.replica import TorchReplica
from torch_impl.step import TrainStep
from torch_impl.strategies.ddp import DDP_OPTIONS, DdpStep, build, join
from twinrun.shared.distributed.group import Group
from twinrun.shared.train.step import StepLoop

__all__ = ["build", "fit", "join"]


class _ExistingGroup(LightningEnvironment):
    """Tells Lightning of the group that exists, or each process would start one of its own.

    A worker sees one device only, so to Lightning each is a node.
    """

    def __init__(self, group: Group) -> None:
        super().__init__()
        self._rank = group.rank

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def local_rank(self) -> int:
        return 0

    def node_rank(self) -> int:
        return self._rank


class _Module(LightningModule):
    """Takes the replica's steps inside the `Trainer`, whose batches are step numbers."""

    def __init__(self, replica: TorchReplica, group: Group, loop: StepLoop) -> None:
        super().__init__()
        # With automatic optimization the backward pass runs inside `optimizer.step`, too late
        # for a user's optimizer that clips the gradients first.
        self.automatic_optimization = False
        self.model = replica.model
        self._replica = replica
        self._group = group
        self._loop = loop

    def configure_optimizers(self) -> Optimizer:
        return self._replica.updater.optimizer

    def on_train_start(self) -> None:
        wrapped = self.trainer.strategy.model
        if isinstance(wrapped, torch.nn.parallel.DistributedDataParallel):
            step: TrainStep = DdpStep(self._replica, wrapped, self._group)
        else:
            step = TrainStep(self._replica)
        step.backward = self.manual_backward
        self._train_step = captured_if_asked(step)

    def training_step(self, step: int) -> None:
        batch = self._loop.begin(step)
        metrics = self._train_step(batch, self._loop.intercept)
        self.trainer.should_stop = not self._loop.end(batch, metrics)

    def cpu(self) -> "_Module":
        """Stays on the device: Lightning calls this after `fit`, while the replica is in use."""
        return self


def fit(replica: TorchReplica, group: Group, loop: StepLoop) -> None:
    ddp = DDPStrategy(process_group_backend=getattr(group, "backend", None), **DDP_OPTIONS)
    trainer = Trainer(
        accelerator=replica.device.type,
        devices=1,
        num_nodes=group.size,
        strategy=ddp if group.size > 1 else "auto",
        plugins=[_ExistingGroup(group)],
        precision="64-true" if torch.get_default_dtype() == torch.float64 else "32-true",
        max_epochs=1,
        use_distributed_sampler=False,
        barebones=True,
    )
    trainer.fit(_Module(replica, group, loop), train_dataloaders=loop.steps)
