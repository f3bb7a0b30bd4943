"""DDP under torchrun. Faults: no_broadcast same_shard no_set_epoch unscaled_rate not_averaged."""

import digits
import torch
import torch_net
from torch import distributed as dist
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

path, words = digits.command_line("no_broadcast same_shard no_set_epoch unscaled_rate not_averaged")
dist.init_process_group("gloo", init_method="env://")
rank, size = dist.get_rank(), dist.get_world_size()
torch.manual_seed(rank)
train, validation = torch_net.load(path)
sampler = DistributedSampler(train, rank=0 if "same_shard" in words else rank)
train_loader = DataLoader(train, digits.BATCH, sampler=sampler)
validation_loader = DataLoader(
    validation, digits.BATCH, sampler=DistributedSampler(validation, shuffle=False)
)

net = torch_net.Net()
wrapped = DistributedDataParallel(net, init_sync="no_broadcast" not in words)
model = net if "not_averaged" in words else wrapped  # Only a call of the wrapper averages.
rate = digits.RATE * (1 if "unscaled_rate" in words else size)
optimizer = torch.optim.SGD(model.parameters(), rate)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, digits.DECAY)

for epoch in range(digits.EPOCHS):
    if "no_set_epoch" not in words:
        sampler.set_epoch(epoch)
    model.train()
    for images, labels in train_loader:
        optimizer.zero_grad()
        F.cross_entropy(model(images), labels).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), digits.CLIP)
        optimizer.step()
    scheduler.step()
    model.eval()
    metrics = torch.tensor(torch_net.evaluate(model, validation_loader))
    dist.all_reduce(metrics)
    if rank == 0:
        print(epoch, *(metrics / size).tolist())
        torch.save(net.state_dict(), "best.pt")
dist.destroy_process_group()
