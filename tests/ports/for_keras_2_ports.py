"""Ports of `for_keras_2.py`."""

import torch
from torch import nn
from torch.nn import functional as F

from torch_impl.layers import BatchNorm


class Convolutions(nn.Module):
    def __init__(self, norm=None):
        super().__init__()
        self.conv = nn.Conv2d(1, 4, 3, stride=3, bias=False)
        self.norm = norm or nn.BatchNorm2d(4, eps=1e-3)
        self.depthwise = nn.Conv2d(4, 4, 3, groups=4)
        self.frozen = nn.BatchNorm2d(4, eps=1e-3).requires_grad_(False)
        self.head = nn.Linear(4, 10)

    def train(self, mode=True):
        super().train(mode)
        self.frozen.eval()
        return self

    def penalty(self):
        return 0.01 * self.conv.weight.square().sum()

    def forward(self, x):
        x = self.depthwise(F.leaky_relu(self.norm(self.conv(x * 2)), 0.25))
        x = self.frozen(F.dropout2d(x, 0.25, self.training).relu())
        return self.head(F.dropout(x[:, :, 1:].mean((2, 3)), 0.25, self.training))


def biased():
    """Right for Keras 3, and for Keras 2 in float64 only."""
    return Convolutions(BatchNorm(4, momentum=0.9))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(20, 4)
        self.lstm = nn.LSTM(4, 5, batch_first=True)
        self.lstm.bias_hh_l0.requires_grad_(False).zero_()
        self.gru = nn.GRU(5, 5, batch_first=True)
        self.head = nn.Linear(5, 3)

    def forward(self, x):
        return self.head(self.gru(self.lstm(self.embedding(x))[0])[0][:, -1])


def dense(optimizer=None):
    return nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 1))


def rmsprop(model):
    return torch.optim.RMSprop(model.parameters(), 0.01, alpha=0.9, eps=1e-7)


class Stepping(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(20, 4)
        self.attention = nn.MultiheadAttention(4, 2, dropout=0.25, batch_first=True)
        self.norm = BatchNorm(4, momentum=0.9)
        self.head = nn.Linear(4, 3)

    def forward(self, x):
        x = self.embedding(x)
        return self.head(self.norm(self.attention(x, x, x)[0].mean(1)))


def cross_entropy():
    return nn.CrossEntropyLoss()
