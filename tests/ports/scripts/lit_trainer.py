"""Lightning's Trainer. Words: ddp, plateau. Faults: interval_step, on_training, on_accuracy."""

import digits
import lightning as L
import torch
import torch_net
from torch.nn import functional as F
from torch.utils.data import DataLoader


class Classifier(L.LightningModule):
    def __init__(self, interval, plateau_metric):
        super().__init__()
        self.net = torch_net.Net()
        self.interval = interval
        self.plateau_metric = plateau_metric

    def forward(self, images):
        return self.net(images)

    def training_step(self, batch, batch_idx):
        images, labels = batch
        loss = F.cross_entropy(self(images), labels)
        self.log("loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        images, labels = batch
        logits = self(images)
        self.log("val_loss", F.cross_entropy(logits, labels), prog_bar=True, sync_dist=True)
        self.log("val_accuracy", (logits.argmax(1) == labels).float().mean(), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), digits.RATE * self.trainer.world_size)
        if self.plateau_metric:
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "min", 0.5, 1)
            return [optimizer], [{"scheduler": scheduler, "monitor": self.plateau_metric}]
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, digits.DECAY)
        return [optimizer], [{"scheduler": scheduler, "interval": self.interval}]


if __name__ == "__main__":
    path, words = digits.command_line("ddp plateau interval_step on_training on_accuracy")
    L.seed_everything(0)
    train, validation = torch_net.load(path)
    layout = {"strategy": "ddp", "devices": 2} if "ddp" in words else {"devices": 1}
    metric = ("loss" if "on_training" in words else "val_loss") if "plateau" in words else None
    metric = "val_accuracy" if "on_accuracy" in words else metric
    trainer = L.Trainer(
        max_epochs=digits.EPOCHS,
        gradient_clip_val=digits.CLIP,
        callbacks=[L.pytorch.callbacks.EarlyStopping(metric, patience=3)] if metric else [],
        accelerator="cpu",
        **layout,
    )
    trainer.fit(
        Classifier("step" if "interval_step" in words else "epoch", metric),
        DataLoader(train, digits.BATCH, shuffle=True),
        DataLoader(validation, digits.BATCH),
    )
