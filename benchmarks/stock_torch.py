"""A plain PyTorch loop on tensors in memory. For two workers, start it with horovodrun."""

import torch
from torch.nn import functional

from benchmarks.stock import Stock
from benchmarks.stock_models import model_for, optimizer_for, synchronize, tensors_for


def main() -> None:
    stock = Stock()
    inputs, targets = tensors_for(stock)
    model = model_for(stock).to(inputs.device)
    optimizer = optimizer_for(stock, model)
    workers = stock.config.layout.workers
    rank = 0
    if workers > 1:
        import horovod.torch as hvd

        hvd.init()
        hvd.broadcast_parameters(model.state_dict(), root_rank=0)
        optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
        rank = hvd.rank()
    while True:
        order = torch.randperm(len(inputs), device=inputs.device)[rank::workers]
        for rows in order.split(stock.batch_size)[:-1]:
            optimizer.zero_grad()
            functional.cross_entropy(model(inputs[rows]), targets[rows]).backward()
            optimizer.step()
            if stock.timed_enough(synchronize):
                return stock.report()


if __name__ == "__main__":
    main()
