"""Ports of `judged_keras`, wrong ones beside right ones."""

import copy
from collections import OrderedDict
from functools import partial

import pretrained
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from torch_impl import layers


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def mlp(*middle, outputs=3, activation=nn.ReLU):
    between = nn.Sequential(activation(), *middle)
    return nn.Sequential(OrderedDict(body=nn.Linear(6, 8), mid=between, top=nn.Linear(8, outputs)))


one_output = partial(mlp, outputs=1)


def initialized(initialize):
    model = mlp()
    initialize(model.body.weight)
    return model


zero_kernel = partial(initialized, nn.init.zeros_)
wide_kernel = partial(initialized, partial(nn.init.normal_, std=10))


def table(embedding=None, **options):
    if not embedding:
        embedding = nn.Embedding(20, 4, **options)
        nn.init.uniform_(embedding.weight, -0.05, 0.05)
    return nn.Sequential(embedding, Apply(lambda x: x.mean(1)), nn.Linear(4, 3))


sparse_table = partial(table, sparse=True)


def wrapping_table():
    return nn.Sequential(Apply(lambda x: x % 19), sparse_table())


def frozen_table(values=pretrained.TABLE):
    return table(nn.Embedding.from_pretrained(torch.tensor(values)))


table_shifted_by_a_row = partial(frozen_table, pretrained.TABLE[range(-1, 19), :])
table_of_other_values = partial(frozen_table, pretrained.TABLE + 0.01)


def frozen_norm(variance=pretrained.VARIANCE):
    norm = nn.BatchNorm1d(8, eps=1e-3, momentum=0.01).requires_grad_(False).eval()
    norm.running_mean.copy_(torch.tensor(pretrained.MEAN))
    norm.running_var.copy_(torch.tensor(variance))
    return mlp(norm)


norm_with_deviations = partial(frozen_norm, pretrained.VARIANCE**0.5)


def unconverted(flatten=nn.Flatten):
    return nn.Sequential(nn.Conv2d(3, 2, 2), nn.Tanh(), flatten(), nn.Linear(40, 3))


def converted(reorder=True, flatten=nn.Flatten):
    model = unconverted(flatten)
    kernel, bias, head, head_bias = map(torch.tensor, (*pretrained.CONVOLUTION, *pretrained.HEAD))
    if reorder:
        head = head.reshape(4, 5, 2, 3).permute(2, 0, 1, 3).reshape(40, 3)
    weights = kernel.permute(3, 2, 0, 1), bias, head.T, head_bias
    model.load_state_dict(dict(zip(model.state_dict(), weights, strict=True)))
    return model


not_reordered = partial(converted, reorder=False)
flattened_as_keras = partial(converted, reorder=False, flatten=layers.Flatten)


def dropped():
    return mlp(nn.Dropout(0.4))


def drops_samples():
    return mlp(nn.Dropout1d(0.4))


def dropout_in_eval():
    return mlp(nn.Dropout(0.4).eval())


class Recurrent(nn.Module):
    def __init__(self, before=None, between=None):
        super().__init__()
        self.before, self.between = before, between
        self.first = nn.GRU(4, 3, batch_first=True)
        self.second = nn.GRU(3, 3, batch_first=True) if between else None
        self.top = nn.Linear(3, 3)

    def forward(self, x):
        x = self.first(self.before(x, self.training) if self.before else x)[0]
        if self.between:
            x = self.second(self.between(x, self.training))[0]
        return self.top(x[:, -1])


def drop(x, training):
    return F.dropout(x, 0.4, training)


def drop_features(x, training):
    return F.dropout1d(x.transpose(1, 2), 0.4, training).transpose(1, 2)


def drop_and_forget(x, training):
    drop(x, training)
    return x


def drop_in_part(x, training):
    return torch.lerp(x, drop(x, training), 0.1)


two_grus = partial(Recurrent, between=drop)
grus_drop_features = partial(Recurrent, between=drop_features)
grus_discard = partial(Recurrent, between=drop_and_forget)
grus_drop_in_part = partial(Recurrent, between=drop_in_part)
gru_dropout = partial(Recurrent, before=drop_features)
gru_drops_in_part = partial(Recurrent, before=drop_in_part)


class Attention(nn.Module):
    def __init__(self, rate=0.25, in_evaluation=False):
        super().__init__()
        self.rate, self.in_evaluation = rate, in_evaluation
        self.projections = nn.ModuleList(nn.Linear(4, 4, bias=False) for _ in range(3))
        self.top = nn.Linear(4, 3)

    def forward(self, x):
        rate = self.rate if self.training or self.in_evaluation else 0.0
        projected = (projection(x) for projection in self.projections)
        return self.top(F.scaled_dot_product_attention(*projected, dropout_p=rate).mean(1))


attention_always_drops = partial(Attention, in_evaluation=True)
attention_drops_more, attention_without_dropout = partial(Attention, 0.5), partial(Attention, 0.0)


def bfloat16():
    return mlp().bfloat16()


class Autocast(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp()

    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            return self.net(x).float()


capped = partial(mlp, activation=nn.ReLU6)
clamped_below = partial(mlp, activation=partial(Apply, lambda x: x.clamp(min=0)))


def capped_by_hand():
    return mlp(Apply(lambda x: torch.where(x > 20, 20, x)))


def clips_in_a_hook(limit=0.01):
    model = mlp()
    for parameter in model.parameters():
        parameter.register_hook(lambda gradient: gradient.clamp(-limit, limit))
    return model


clips_too_late = partial(clips_in_a_hook, 0.02)


def rescaled(scale=1 / 127.5):
    stem = Apply(lambda x: x * scale - 1), nn.Conv2d(3, 3, 1, bias=False)
    return nn.Sequential(*stem, layers.BatchNorm(3), nn.AdaptiveMaxPool2d(1), nn.Flatten())


rescaled_in_float32 = partial(rescaled, torch.tensor(1 / 127.5, dtype=torch.float32).item())
rescaled_by_128 = partial(rescaled, 1 / 128)


def normalized(deviation=2.0):
    return nn.Sequential(Apply(lambda x: (x - 0.5) / deviation), one_output())


divided_by_the_variance = partial(normalized, 4.0)
linear, recolouring = partial(nn.Linear, 6, 1), partial(nn.Conv2d, 3, 3, 1)
saturating = partial(mlp, activation=nn.Tanh, outputs=1)


def output_capped():
    return nn.Sequential(saturating(), Apply(lambda x: x.clamp(-20, 20)))


def not_the_identity():
    return mlp(nn.Linear(8, 8))


def offset():
    model = one_output()
    nn.init.constant_(model.top.bias, 200)
    return model


class Branches(nn.Module):
    def __init__(self, rate=0.0, copied=False):
        super().__init__()
        self.left, self.top, self.drop = nn.Linear(6, 4), nn.Linear(8, 3), nn.Dropout(rate)
        self.right = copy.deepcopy(self.left) if copied else nn.Linear(6, 4)

    def forward(self, x):
        parts = self.left(x).relu(), self.right(x).tanh()
        return self.top(torch.cat([*map(self.drop, parts)], 1))


copied_branches, branches_dropped = partial(Branches, copied=True), partial(Branches, 0.4)


class SeveralDropouts(nn.Module):
    def __init__(self, rates):
        super().__init__()
        self.body, self.top, self.rates = nn.Linear(6, 8), nn.Linear(8, 3), rates

    def forward(self, x):
        x = self.body(x)
        return sum(self.top(F.dropout(x, rate, self.training)) for rate in self.rates)


rising_rates = partial(SeveralDropouts, (0.1, 0.5))
falling_rates = partial(SeveralDropouts, (0.5, 0.1))


class Checkpointed(nn.Module):
    def __init__(self, reentrant=False):
        super().__init__()
        self.net, self.reentrant = dropped(), reentrant

    def forward(self, x):
        return checkpoint(self.net[1:], self.net.body(x), use_reentrant=self.reentrant)


checkpointed_reentrant = partial(Checkpointed, True)


def checkpointed_with_another_backward():
    """The forward pass is the same, and one feature's gradient is doubled."""
    model = Checkpointed(reentrant=True)
    first = torch.eye(8)[0]
    model.net.mid.append(Apply(lambda x: x + first * (x - x.detach())))
    return model


def reseeded():
    return mlp(Apply(lambda x: (torch.manual_seed(0), x)[1]), nn.Dropout(0.4))


def _relu(x):
    return torch.relu(x)


def scripted():
    return mlp(nn.Dropout(0.4), activation=partial(Apply, torch.jit.script(_relu)))


def detached_table(values=pretrained.TABLE):
    embedding = nn.Embedding.from_pretrained(torch.tensor(values), freeze=False)
    return table(nn.Sequential(embedding, Apply(torch.detach)))


class WithoutGradient(nn.Sequential):
    def forward(self, x):
        with torch.no_grad():
            return super().forward(x)


def other_table_without_gradient():
    values = torch.tensor(pretrained.TABLE + 0.01)
    return table(WithoutGradient(nn.Embedding.from_pretrained(values, freeze=False)))


detached_table_of_other_values = partial(detached_table, pretrained.TABLE + 0.01)


def each_step():
    return nn.Sequential(table()[0], nn.Linear(4, 1))


def gru_drops_steps():
    return Recurrent(before=lambda x, training: F.dropout1d(x, 0.4, training))


gru_drops_anew_at_each_step = partial(Recurrent, before=drop)


def batch_norm():
    return mlp(layers.BatchNorm(8))
