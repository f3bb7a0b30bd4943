"""The PyTorch and Horovod port of keras_hvd.py."""

import argparse
from pathlib import Path

import horovod.torch as hvd
import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

SAMPLE = Path(__file__).resolve().parents[2] / "shared/data/sample/mnist_sample.npz"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", default=SAMPLE)
parser.add_argument("--epochs", type=int, default=5)
parser.add_argument("--batch-size", type=int, default=64, help="on each worker")
parser.add_argument("--lr", type=float, default=0.5, help="multiplied by the number of workers")
args = parser.parse_args()


def load(part):
    with np.load(args.data) as data:
        images, labels = torch.tensor(data[f"x_{part}"]), torch.tensor(data[f"y_{part}"])
    return TensorDataset(images.unsqueeze(1).float() / 255, labels.long())


def average(value, name):
    return hvd.allreduce(torch.tensor(value), name=name).item()


hvd.init()
torch.manual_seed(42)
torch.set_num_threads(1)

train, test = load("train"), load("test")
train_sampler = DistributedSampler(train, hvd.size(), hvd.rank())
test_sampler = DistributedSampler(test, hvd.size(), hvd.rank(), shuffle=False)
train_loader = DataLoader(train, args.batch_size, sampler=train_sampler)
test_loader = DataLoader(test, args.batch_size, sampler=test_sampler)

model = nn.Sequential(
    nn.Conv2d(1, 16, 3),
    nn.ReLU(),
    nn.MaxPool2d(2),
    nn.Conv2d(16, 32, 3),
    nn.ReLU(),
    nn.MaxPool2d(2),
    nn.Flatten(),
    nn.Linear(32 * 5 * 5, 64),
    nn.ReLU(),
    nn.Dropout(0.25),
    nn.Linear(64, 10),
)
for layer in model:
    if isinstance(layer, nn.Conv2d | nn.Linear):  # Keras's initializers.
        nn.init.xavier_uniform_(layer.weight)
        nn.init.zeros_(layer.bias)

# With Keras's rho and epsilon.
optimizer = torch.optim.Adadelta(model.parameters(), args.lr * hvd.size(), rho=0.95, eps=1e-7)
hvd.broadcast_parameters(model.state_dict(), root_rank=0)
hvd.broadcast_optimizer_state(optimizer, root_rank=0)
optimizer = hvd.DistributedOptimizer(optimizer, named_parameters=model.named_parameters())
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)

for epoch in range(args.epochs):
    train_sampler.set_epoch(epoch)
    model.train()
    for images, labels in train_loader:
        optimizer.zero_grad()
        F.cross_entropy(model(images), labels).backward()
        optimizer.step()
    scheduler.step()

    model.eval()
    loss = right = 0
    with torch.no_grad():
        for images, labels in test_loader:
            logits = model(images)
            loss += F.cross_entropy(logits, labels).item() * len(labels)
            right += (logits.argmax(1) == labels).sum().item()
    loss = average(loss / len(test_sampler), "val_loss")
    accuracy = average(right / len(test_sampler), "val_accuracy")
    if hvd.rank() == 0:
        print(f"epoch {epoch + 1}: val_loss {loss:.4f}, val_accuracy {accuracy:.4f}")
        torch.save(model.state_dict(), "mnist.pt")
