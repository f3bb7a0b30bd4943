"""LightningModules with hooks around the update, for the models in `hooked_keras`."""

from functools import partial

import judged_lit
import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import lr_scheduler

from torch_impl import optimizers


class Plain(judged_lit.Lit):
    def training_step(self, batch, index):
        return F.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return optimizers.SGD(self.parameters(), 0.05, momentum=0.9)


def hooked(**hooks):
    return type("Hooked", (Plain,), hooks)


def clipping(limit, algorithm=None):
    def hook(self, optimizer, gradient_clip_val, gradient_clip_algorithm):
        self.clip_gradients(optimizer, limit, algorithm)

    return hooked(configure_gradient_clipping=hook)


def clipping_by_hand(limit, part="net"):
    def hook(self, optimizer):
        self.log("norm", nn.utils.clip_grad_norm_(self.get_submodule(part).parameters(), limit))

    return hooked(on_before_optimizer_step=hook)


class ClipsBeforeTheClosure(Plain):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        optimizer.register_step_pre_hook(self.clip)
        return optimizer

    def clip(self, *_):
        nn.utils.clip_grad_norm_(self.parameters(), 0.1)


def constraining(change, hook="on_train_batch_end"):
    def apply(self, *_):
        self.net.body.weight.data = change(self.net.body.weight.data)

    return hooked(**{hook: apply})


def renorm(limit, axis=0):
    return partial(torch.renorm, p=2, dim=axis, maxnorm=limit)


def scheduled(rate_of_update):
    def configure_optimizers(self):
        optimizer = Plain.configure_optimizers(self)
        scheduler = lr_scheduler.LambdaLR(optimizer, rate_of_update)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    return hooked(configure_optimizers=configure_optimizers)


by_norm, by_value, by_larger_norm = clipping(0.1), clipping(0.01, "value"), clipping(0.3)
seldom = clipping(10.0)
by_hand, by_hand_in_part = clipping_by_hand(0.1), clipping_by_hand(0.1, "net.top")
by_hand_seldom = clipping_by_hand(1e6)
as_keras_counts = scheduled(lambda update: 0.9 ** (3 * update + 2))
counting_updates = scheduled(lambda update: 0.9**update)
max_norm, tight_max_norm = constraining(renorm(3.0)), constraining(renorm(0.9))
other_axis = constraining(renorm(0.9, axis=1))
unit_norm = constraining(lambda weight: 3 * F.normalize(weight))
non_negative = constraining(torch.relu)
before_the_update = constraining(renorm(3.0), "on_before_optimizer_step")
after_the_next_forward = constraining(renorm(3.0), "on_before_zero_grad")


class Unrunnable(Plain):
    batches = 0

    def on_before_zero_grad(self, optimizer):
        self.batches += 1

    def on_before_optimizer_step(self, optimizer):
        if self.global_step > 100:
            optimizer.zero_grad()

    def configure_gradient_clipping(self, optimizer):
        pass

    def on_train_batch_end(self, outputs, batch, index):
        if index == 9 and outputs["loss"].item() < 0.1:
            self.freeze()


class Everything(Plain):
    """Each hook changes the result, and so would any other order of them."""

    def __init__(self):
        super().__init__()
        for parameter in self.parameters():
            values = torch.arange(parameter.numel(), dtype=torch.float64).sin() / 2
            parameter.data = values.reshape(parameter.shape)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.05)
        scheduler = lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def on_before_zero_grad(self, optimizer):
        self.net.top.bias.data *= 0.9

    def on_before_optimizer_step(self, optimizer):
        self.net.top.weight.grad *= 3

    def on_train_batch_end(self, outputs, batch, index):
        self.log("loss", outputs["loss"])
        self.net.body.weight.data *= 1 - index / 100
