"""LightningModules whose `training_step` is their loss."""

from lightning import LightningModule
from torch import nn
from torch.nn import functional


class ConfidencePenalty(LightningModule):
    weight = 0.1

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Dropout(0.2), nn.Linear(8, 3))

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        x, y = batch
        logits = self(x)
        loss = functional.cross_entropy(logits, y) + self.weight * logits.square().mean()
        self.log("loss", loss)
        return {"loss": loss}


class NoPenalty(ConfidencePenalty):
    weight = 0


class Anneals(ConfidencePenalty):
    @property
    def weight(self):
        return 0.1 if self.current_epoch < 5 else 0


class Recommender(LightningModule):
    """It has no `forward`, and its batch is one flat tuple."""

    def __init__(self):
        super().__init__()
        self.users, self.items = nn.Embedding(10, 4), nn.Embedding(12, 4)
        self.mlp = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1))

    def training_step(self, batch):
        user, item, rating, weight = batch
        both = functional.pad(self.users(user), (0, 4)) + functional.pad(self.items(item), (4, 0))
        return (weight * (self.mlp(both).squeeze(1) - rating) ** 2).mean()


class ChangesLateInAnEpoch(ConfidencePenalty):
    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx)["loss"] * (2 if batch_idx > 50 else 1)


class ClampsItsProbabilities(LightningModule):
    """Its step does not go through `forward`."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3), nn.Sigmoid())

    def training_step(self, batch, batch_idx):
        return functional.binary_cross_entropy(self.net(batch[0]).clamp(0.01, 0.99), batch[1])
