"""Prints the seconds that Horovod takes to sum `mnist_cnn`'s gradients, and to sum one number."""

import json
import time
from statistics import median

import horovod.torch as hvd
import torch

from torch_impl.models import mnist_cnn


def seconds_to_sum(tensors: list[torch.Tensor], name: str) -> float:
    matrix = torch.rand(700, 700)
    times = []
    for _ in range(200):
        matrix @ matrix  # As in training, the workers arrive anywhere in Horovod's cycle.
        began = time.perf_counter()
        hvd.grouped_allreduce_(tensors, name=name, op=hvd.Sum)
        times.append(time.perf_counter() - began)
    return median(times)


if __name__ == "__main__":
    torch.set_num_threads(1)
    hvd.init()
    gradients = [torch.zeros_like(each) for each in mnist_cnn().parameters()]
    seconds = [seconds_to_sum(gradients, "gradients"), seconds_to_sum([torch.zeros(1)], "number")]
    if hvd.rank() == 0:
        print(json.dumps(seconds))
