"""More ports of `judged_keras`, in idioms that twinrun has to see through."""

from functools import partial

import torch
from judged_torch import Apply, dropped, mlp
from torch import nn
from torch.nn import functional as F


class SelfAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(4, 2, batch_first=True)
        self.gru, self.top = nn.GRU(4, 3, batch_first=True), nn.Linear(3, 3)

    def forward(self, x):
        return self.top(self.gru(self.attention(x, x, x)[0])[0][:, -1])


class StochasticDepth(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.branch, self.top = nn.Linear(6, 8), nn.Linear(8, 8), nn.Linear(8, 3)

    def forward(self, x):
        x = self.body(x)
        return self.top(x + self.branch(x) * F.dropout(x.new_ones(len(x), 1), 0.3, self.training))


class StaysInEval(nn.Sequential):
    def train(self, mode=True):
        return self if mode else super().train(False)


def stays_in_eval():
    return StaysInEval(dropped())


softplus = partial(mlp, activation=nn.Softplus)
naive_softplus = partial(mlp, activation=partial(Apply, lambda x: torch.log(1 + x.exp())))


class Lstm(nn.Module):
    def __init__(self, open_gate=1):
        super().__init__()
        self.lstm, self.top = nn.LSTM(4, 3, batch_first=True), nn.Linear(3, 3)
        nn.init.zeros_(self.lstm.bias_hh_l0).requires_grad_(False)
        nn.init.zeros_(self.lstm.bias_ih_l0).detach().view(4, 3)[open_gate] = 1

    def forward(self, x):
        return self.top(self.lstm(x)[0][:, -1])


opens_the_input_gate = partial(Lstm, 0)


def segmenting():
    return nn.Sequential(nn.Conv2d(3, 1, 1), nn.Sigmoid())
