"""Ports of `trained_keras.py`, right and wrong."""

import torch
from torch import nn
from torch.nn import functional


def images(eps=1e-3, padding=(0, 1, 0, 1), activation=nn.ReLU):
    return nn.Sequential(
        nn.ZeroPad2d(padding),
        nn.Conv2d(2, 3, 3, stride=2),
        nn.BatchNorm2d(3, eps=eps),
        activation(),
        nn.Flatten(),
        nn.Dropout(0.1),
        nn.Linear(48, 4),
    )


def in_double():
    return images().double()


def in_bfloat16():
    return images().bfloat16()


def two_faults():
    return images(eps=1e-5, padding=1)


def capped():
    return images(activation=nn.ReLU6)


class _AlwaysDropout(nn.Module):
    def forward(self, x):
        return functional.dropout(x.relu(), 0.2)


def drops_in_evaluation():
    return images(activation=_AlwaysDropout)


class Table(nn.Module):
    def __init__(self, persistent=True):
        super().__init__()
        for name in ("a", "b", "unused"):
            self.register_buffer(name, torch.ones(3), persistent)
        self.linear = nn.Linear(3, 2)

    def forward(self, x):
        return self.linear((x - self.b) / self.a)


def table_without_buffers():
    return Table(persistent=False)


class Squashed(Table):
    def forward(self, x):
        return super().forward(x).sigmoid()


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 2)

    def forward(self, x):
        x = self.linear(x)
        return x + torch.randn_like(x)


def untied():
    return nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 9, bias=False))


def tied():
    model = untied()
    model[1].weight = model[0].weight
    return model


class Several(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(7, 2)
        self.kind = nn.Linear(28, 3)
        self.size = nn.Linear(28, 1)

    def forward(self, words, pixels):
        both = torch.cat([self.table(words).flatten(1), pixels.flatten(1) / 256], 1)
        return self.kind(both), self.size(both)


class WrongSecondOutput(Several):
    def forward(self, words, pixels):
        kind, size = super().forward(words, pixels)
        return kind, size * 1.0001
