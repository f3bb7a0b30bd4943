"""Prints each model's training FLOPs and size, and this machine's peak FLOP/s."""

import json
import sys
import time

import torch
from torch.utils.flop_counter import FlopCounterMode

from torch_impl import models


def peak_flops(device: str) -> float:
    size = 8192 if device == "cuda" else 2048
    matrix = torch.rand(size, size, device=device)
    times = []
    for _ in range(10):
        began = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        times.append(time.perf_counter() - began)
    return 2 * size**3 / min(times)


def work_of(name: str) -> dict[str, float]:
    model = getattr(models, name)()
    samples = 2
    with FlopCounterMode(display=False) as counter:
        model(torch.rand(samples, 1, 28, 28)).sum().backward()
    size = sum(parameter.nbytes for parameter in model.parameters())
    return {"flops": counter.get_total_flops() / samples, "bytes": size}


if __name__ == "__main__":
    device, *names = sys.argv[1:]
    print(json.dumps({"peak": peak_flops(device)} | {name: work_of(name) for name in names}))
