"""The built-in networks as plain PyTorch has them: its own BatchNorm, flatten and optimizers."""

import torch
from torch import Tensor, nn

from benchmarks.stock import Stock
from torch_impl import layers, models
from torch_impl.tf32 import set_tf32

_OPTIMIZERS = {"adam": torch.optim.Adam, "sgd": torch.optim.SGD, "adadelta": torch.optim.Adadelta}


def model_for(stock: Stock) -> nn.Module:
    torch.set_num_threads(stock.threads)
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    set_tf32(stock.config.tf32)
    modules = []
    flat = False
    for module in getattr(models, stock.config.name)():
        if isinstance(module, layers.Flatten):
            module = nn.Flatten()
            flat = True
        elif isinstance(module, layers.BatchNorm):
            module = (nn.BatchNorm1d if flat else nn.BatchNorm2d)(module.num_features)
        modules.append(module)
    return nn.Sequential(*modules)


def optimizer_for(stock: Stock, model: nn.Module) -> torch.optim.Optimizer:
    settings = stock.config.optimizer
    return _OPTIMIZERS[settings.name](model.parameters(), lr=settings.lr)


def tensors_for(stock: Stock) -> tuple[Tensor, Tensor]:
    device = "cuda" if stock.on_gpu else "cpu"
    count, height, width, _ = stock.inputs.shape
    inputs = torch.from_numpy(stock.inputs).view(count, 1, height, width)
    return inputs.to(device), torch.from_numpy(stock.targets).to(device)


def synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
