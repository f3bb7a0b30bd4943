"""LightningModules around the ports in `judged_torch`. Apart, since Lightning is slow to import."""

import judged_recipes
import judged_torch
import torch
from lightning.pytorch import LightningModule
from torch.nn import functional as F


class Lit(LightningModule):
    def __init__(self, build=judged_torch.mlp):
        super().__init__()
        self.net = build()

    def forward(self, x):
        return self.net(x)


class Configured(Lit):
    def configure_optimizers(self):
        return judged_recipes.rmsprop(self)


class OtherOptimizer(Lit):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.02)


class OwnStep(Configured):
    def training_step(self, batch, index):
        return F.cross_entropy(self(batch[0]).softmax(1), batch[1])


class RightStep(Configured):
    def training_step(self, batch, index):
        return F.cross_entropy(self(batch[0]), batch[1])


class Hooked(Configured):
    def on_after_backward(self):
        self.net.body.weight.grad.zero_()


def lit_frozen_norm():
    return Lit(judged_torch.frozen_norm)


def lit_norm_with_deviations():
    return Lit(judged_torch.norm_with_deviations)


def lit_dropout_in_eval():
    return Lit(judged_torch.dropout_in_eval)


lit_configured, lit_other_optimizer = Configured, OtherOptimizer
lit_own_step, lit_right_step, lit_hooked = OwnStep, RightStep, Hooked
