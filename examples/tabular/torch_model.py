"""A regression on a table: the port, with nothing but PyTorch's own parts."""

from torch import nn, optim


def build() -> nn.Module:
    hidden = nn.Linear(8, 64), nn.SiLU(), nn.Linear(64, 64), nn.SiLU()
    # The target is (N,). Against an output of (N, 1), the loss would broadcast to (N, N).
    return nn.Sequential(*hidden, nn.Linear(64, 1), nn.Flatten(0))


def optimizer(model: nn.Sequential) -> optim.Optimizer:
    penalized = {"params": [model[0].weight, model[2].weight], "weight_decay": 2 * 1e-3}
    others = {"params": [model[0].bias, model[2].bias, *model[4].parameters()]}
    return optim.SGD([penalized, others], lr=0.005, momentum=0.9)


def loss() -> nn.Module:
    return nn.HuberLoss()
