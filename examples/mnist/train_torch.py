"""The PyTorch port of train_keras.py."""

import argparse
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

SAMPLE = Path(__file__).resolve().parents[2] / "shared/data/sample/mnist_sample.npz"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", default=SAMPLE)
parser.add_argument("--epochs", type=int, default=5)
parser.add_argument("--batch-size", type=int, default=64)
parser.add_argument("--lr", type=float, default=0.1)
args = parser.parse_args()


def load(part):
    with np.load(args.data) as data:
        images, labels = torch.tensor(data[f"x_{part}"]), torch.tensor(data[f"y_{part}"])
    return TensorDataset(images.unsqueeze(1).float() / 255, labels.long())


torch.manual_seed(42)
train_loader = DataLoader(load("train"), args.batch_size, shuffle=True)
test_loader = DataLoader(load("test"), args.batch_size)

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
optimizer = torch.optim.SGD(model.parameters(), args.lr)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)

for epoch in range(args.epochs):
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
    count = len(test_loader.dataset)
    print(f"epoch {epoch + 1}: val_loss {loss / count:.4f}, val_accuracy {right / count:.4f}")
    torch.save(model.state_dict(), "mnist.pt")
