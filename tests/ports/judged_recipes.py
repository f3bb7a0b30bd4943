"""PyTorch optimizers and losses for the ports in `judged_torch`."""

from functools import partial

import torch
from torch import nn
from torch.nn import functional as F

from torch_impl import optimizers


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.05)


def clipped_norm(model):
    return optimizers.SGD(model.parameters(), 0.05, clipnorm=1e6)


def adam(model, **options):
    return optimizers.Adam(model.parameters(), **options)


amsgrad = partial(adam, amsgrad=True)


def rmsprop(model):
    return optimizers.RMSprop(model.parameters(), 0.02, rho=0.8)


def late_drop(model):
    optimizer = sgd(model)
    return optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [32_000])


def decayed(model, decay=0.1):
    groups = [{"params": [model.weight], "weight_decay": decay}, {"params": [model.bias]}]
    return torch.optim.SGD(groups, 0.05)


overdecayed = partial(decayed, decay=1.0)


def biases_only(model):
    kernels, biases = ([p for p in model.parameters() if p.ndim == rank] for rank in (2, 1))
    return torch.optim.SGD([{"params": kernels, "lr": 0.0}, {"params": biases}], 0.05)


def squared_entropy():
    return lambda output, target: F.cross_entropy(output, target, reduction="none").square().mean()


def weighted_positives():
    return nn.BCEWithLogitsLoss(pos_weight=torch.tensor(20.0))


def divided_by_16():
    return lambda output, target: F.cross_entropy(output, target, reduction="sum") / 16


def squeezed_l1():
    return lambda output, target: F.l1_loss(output.squeeze(-1), target)


def permuting_mse():
    return lambda output, target: F.mse_loss(output, target.permute(0, 3, 1, 2))


entropy, binary_entropy, l1, mse = nn.CrossEntropyLoss, nn.BCEWithLogitsLoss, nn.L1Loss, nn.MSELoss


def hinge(floor=0):
    return lambda score, label: (1 - (2 * label - 1) * score).clamp(min=floor).mean()


hinge_without_a_floor = partial(hinge, -1e9)


def clamping(model):
    def clamp(*_):
        for parameter in model.parameters():
            parameter.data.clamp_(-500, 500)

    optimizer = sgd(model)
    optimizer.register_step_post_hook(clamp)
    return optimizer


class Counting(torch.optim.SGD):
    """Calls `before(group, count)` ahead of each step."""

    def __init__(self, model, before):
        super().__init__(model.parameters(), 0.05)
        self.before, self.count = before, 0

    def step(self):
        self.count += 1
        self.before(self.param_groups[0], self.count)
        super().step()


noam = partial(Counting, before=lambda g, n: g.update(lr=0.3 * min(n**-0.5, n * 8**-1.5)))
drops_in_its_step = partial(Counting, before=lambda g, n: g.update(lr=0.05 if n < 5000 else 0.005))
decays_later = partial(Counting, before=lambda g, n: g.update(weight_decay=0.01 * (n > 50)))


def decaying(model):
    return torch.optim.SGD(model.parameters(), 0.05, weight_decay=0.01)


def restarts(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    return optimizer, torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 10, 2)


def cosine(model):
    optimizer = sgd(model)
    return optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 45)


def masked_mse():
    """The tests' targets are zero just where the token is."""
    return lambda output, target: (output - target)[target != 0].square().mean()


def floored_entropy():
    return lambda output, target: F.nll_loss(output.softmax(1).clamp(min=1e-3).log(), target)


clipping_adam = partial(adam, clipnorm=0.1)


def dice():
    return lambda found, mask: 1 - 2 * (mask * found).sum() / (mask.sum() + found.sum())


def permuting_dice():
    return lambda found, mask: dice()(found, mask.permute(0, 3, 1, 2))
