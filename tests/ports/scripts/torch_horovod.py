"""PyTorch on Horovod. Faults: no_broadcast same_shard no_set_epoch unscaled_rate not_averaged."""

import digits
import horovod.torch as hvd
import torch
import torch_net
from torch.nn import functional as F
from torch.utils.data import DataLoader, DistributedSampler

path, words = digits.command_line("no_broadcast same_shard no_set_epoch unscaled_rate not_averaged")
hvd.init()
rank, size = hvd.rank(), hvd.size()
torch.manual_seed(rank)
train, validation = torch_net.load(path)
sampler = DistributedSampler(train, size, 0 if "same_shard" in words else rank)
train_loader = DataLoader(train, digits.BATCH, sampler=sampler)
validation_loader = DataLoader(
    validation, digits.BATCH, sampler=DistributedSampler(validation, size, rank, shuffle=False)
)

model = torch_net.Net()
rate = digits.RATE * (1 if "unscaled_rate" in words else size)
optimizer = torch.optim.SGD(model.parameters(), rate)
if "no_broadcast" not in words:
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    hvd.broadcast_optimizer_state(optimizer, root_rank=0)
if "not_averaged" not in words:
    optimizer = hvd.DistributedOptimizer(optimizer, named_parameters=model.named_parameters())
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, digits.DECAY)

for epoch in range(digits.EPOCHS):
    if "no_set_epoch" not in words:
        sampler.set_epoch(epoch)
    model.train()
    for images, labels in train_loader:
        optimizer.zero_grad()
        F.cross_entropy(model(images), labels).backward()
        if "not_averaged" in words:
            torch.nn.utils.clip_grad_norm_(model.parameters(), digits.CLIP)
            optimizer.step()
        else:
            optimizer.synchronize()
            torch.nn.utils.clip_grad_norm_(model.parameters(), digits.CLIP)
            with optimizer.skip_synchronize():
                optimizer.step()
    scheduler.step()
    model.eval()
    metrics = hvd.allreduce(torch.tensor(torch_net.evaluate(model, validation_loader)))
    if rank == 0:
        print(epoch, *metrics.tolist())
        torch.save(model.state_dict(), "best.pt")
