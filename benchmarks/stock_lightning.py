"""Lightning's `Trainer` with its defaults, on tensors in memory. It starts DDP by itself."""

import tempfile

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.stock import Stock
from benchmarks.stock_models import model_for, optimizer_for, synchronize, tensors_for


class Classifier(LightningModule):
    """A built-in model, trained with cross-entropy until enough steps are timed."""

    def __init__(self, stock: Stock) -> None:
        super().__init__()
        self.stock = stock
        self.model = model_for(stock)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return optimizer_for(self.stock, self.model)

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        return functional.cross_entropy(self.model(batch[0]), batch[1])

    def on_train_batch_end(self, *_: object) -> None:
        self.trainer.should_stop = self.stock.timed_enough(synchronize)


def main() -> None:
    stock = Stock()
    data = TensorDataset(*(tensor.cpu() for tensor in tensors_for(stock)))
    with tempfile.TemporaryDirectory() as logs:
        trainer = Trainer(
            accelerator="gpu" if stock.on_gpu else "cpu",
            devices=stock.config.layout.workers,
            max_epochs=-1,
            default_root_dir=logs,
            enable_checkpointing=False,  # twinrun's figures leave checkpoints out too.
        )
        trainer.fit(
            Classifier(stock), DataLoader(data, stock.batch_size, shuffle=True, drop_last=True)
        )
    stock.report()


if __name__ == "__main__":
    main()
