"""Right ports of `originals.py`, in the many ways that PyTorch is written."""

import torch
from torch import nn
from torch.nn import functional as F

from torch_impl import optimizers
from torch_impl.layers import BatchNorm


class Net(nn.Module):
    """Declared out of order, with functional calls, an explicit pad and a C, H, W flatten."""

    def __init__(self):
        super().__init__()
        self.head = nn.Sequential(nn.Linear(784, 16), nn.LayerNorm(16, eps=1e-3))
        self.last = nn.Linear(16, 10)
        self.norm = BatchNorm(4)
        self.conv = nn.Conv2d(1, 4, 3, stride=2)

    def pad(self, x):
        return F.pad(x, (0, 1, 0, 1))

    def pool(self, x):
        return F.avg_pool2d(x, 3, 1, 1, count_include_pad=False)

    def drop(self, x):
        return F.dropout(x, 0.2, self.training)

    def activate(self, x):
        return F.gelu(x)

    def forward(self, x):
        x = self.drop(self.pool(self.norm(self.conv(self.pad(x))).relu()))
        return self.last(self.activate(self.head(x.view(len(x), -1))))


def embedding(**options):
    """Initialized as Keras's is, and with its sparse gradient."""
    table = nn.Embedding(20, 8, sparse=True, **options)
    nn.init.uniform_(table.weight, -0.05, 0.05)
    return table


def tiny():
    layers = nn.Linear(784, 16), nn.ReLU(), nn.Dropout(0.25), nn.Linear(16, 10)
    return nn.Sequential(nn.Flatten(), *layers)


def kinked():
    layers = nn.Linear(784, 16), nn.LeakyReLU(0.1), nn.Linear(16, 16), nn.ReLU()
    return nn.Sequential(nn.Flatten(), *layers, nn.Linear(16, 10))


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.conv, self.last = nn.Linear(784, 48), nn.Conv2d(3, 2, 3), nn.Linear(8, 10)

    def unflatten(self, x):
        return x.reshape(-1, 4, 4, 3).permute(0, 3, 1, 2)

    def forward(self, x):
        return self.last(self.conv(self.unflatten(self.first(x.flatten(1)))).flatten(1))


class Convolutions(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(1, 4, 5, stride=3),
            nn.LeakyReLU(0.1, inplace=True),
            nn.Conv2d(4, 4, 3, groups=2, padding="same", dilation=2),
            nn.Tanh(),
            nn.Conv2d(4, 8, 3, groups=4),
            nn.Dropout2d(0.25),
        )
        depthwise = nn.Conv2d(8, 8, 3, padding=1, groups=8, bias=False)
        self.separable = nn.Sequential(depthwise, nn.Conv2d(8, 6, 1), nn.ReLU())
        self.norm, self.up = nn.GroupNorm(2, 14, eps=1e-3), nn.ConvTranspose2d(14, 3, 3, stride=2)
        self.head = nn.Sequential(nn.Flatten(), BatchNorm(48), nn.Dropout(0.3), nn.LazyLinear(10))

    def forward(self, x):
        x = self.stem(x)
        x = self.up(self.norm(torch.cat([x, self.separable(x)], dim=1)))
        return self.head(F.max_pool2d(x[:, :, :-1, :-1], 3))


class Branches(nn.Module):
    """Runs the two in the other order than the original."""

    def __init__(self):
        super().__init__()
        self.a, self.b, self.last = nn.Linear(784, 8), nn.Linear(784, 8), nn.Linear(8, 10)

    def forward(self, x):
        x = x.flatten(1)
        return self.last(self.a(x).relu() * self.b(x).sigmoid())


class Lstm(nn.Module):
    """Sequence first."""

    def __init__(self):
        super().__init__()
        self.embedding, self.lstm, self.last = embedding(), nn.LSTM(8, 6), nn.Linear(6, 3)
        self.lstm.bias_hh_l0.requires_grad_(False)

    def forward(self, tokens):
        return self.last(self.lstm(self.embedding(tokens.t()))[0][-1])


class Stacked(nn.Module):
    rate = 0.2

    def __init__(self):
        super().__init__()
        self.embedding, self.last = embedding(), nn.Linear(4, 3)
        self.gru = nn.GRU(8, 4, 2, batch_first=True, dropout=self.rate)

    def forward(self, tokens):
        return self.last(F.dropout(self.gru(self.embedding(tokens))[1][-1], 0.1, self.training))


class Oddities(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Conv2d(1, 2, 3, stride=4), nn.Linear(98, 10)
        self.near, self.far = (nn.Conv2d(2, 2, 3, padding=rate, dilation=rate) for rate in (1, 2))

    def forward(self, x):
        x = F.selu(self.first(x))
        x = (2 * self.far(x) + self.near(x)).permute(0, 3, 2, 1).flatten(1)
        return self.last(F.layer_norm(x, (98,), eps=1e-3))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.conv = embedding(), nn.Conv1d(8, 5, 3)
        self.gru = nn.GRU(5, 4, 2, batch_first=True, bidirectional=True, dropout=0.2)
        self.last = nn.Linear(8, 3)

    def forward(self, tokens):
        x = self.conv(F.pad(self.embedding(tokens).transpose(1, 2), (2, 0))).relu()
        _, states = self.gru(F.max_pool1d(F.dropout(x, 0.1, self.training), 2).permute(0, 2, 1))
        return self.last(torch.cat([states[-2], states[-1]], dim=1))


class Transformer(nn.Module):
    heads = 2

    def __init__(self):
        super().__init__()
        self.embedding, self.last = embedding(), nn.Linear(8, 3)
        self.positions = nn.Parameter(0.05 * torch.randn(1, 12, 8))
        self.block = nn.TransformerEncoderLayer(8, self.heads, 16, layer_norm_eps=1e-3)

    def forward(self, tokens):
        x = (self.embedding(tokens) + self.positions).transpose(0, 1)
        return self.last(self.block(x).mean(0))


def regressor():
    return nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 1))


def decay_for_l2(model):
    penalized = model.head[0].weight
    others = [each for each in model.parameters() if each is not penalized]
    return torch.optim.SGD(
        [{"params": [penalized], "weight_decay": 0.02}, {"params": others}], 0.05
    )


def adam_with_l2(model):
    groups = decay_for_l2(model).param_groups
    return optimizers.Adam(
        [{"params": groups[0]["params"], "l2": 0.01}, {"params": groups[1]["params"]}]
    )


class AdamByHand(torch.optim.Optimizer):
    """Keras's formula with exact constants, under names of its own."""

    def __init__(self, model):
        super().__init__(model.parameters(), {"lr": 0.001})
        self.count = 0

    @torch.no_grad()
    def step(self):
        self.count += 1
        for weight in self.param_groups[0]["params"]:
            state = self.state[weight]
            state["m"] = 0.9 * state.get("m", 0) + 0.1 * weight.grad
            state["v"] = 0.999 * state.get("v", 0) + 0.001 * weight.grad**2
            rate = 0.001 * (1 - 0.999**self.count) ** 0.5 / (1 - 0.9**self.count)
            weight -= rate * state["m"] / (state["v"].sqrt() + 1e-7)


def clipped_globally(model):
    optimizer = optimizers.SGD(model.parameters(), 0.05)

    def clip(*_):
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)

    optimizer.register_step_pre_hook(clip)
    return optimizer


def smoothed():
    return nn.CrossEntropyLoss(label_smoothing=0.1)


def squared_error():
    return lambda output, target: F.mse_loss(output.squeeze(1), target)


def with_a_schedule(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    return optimizer, torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=20)
