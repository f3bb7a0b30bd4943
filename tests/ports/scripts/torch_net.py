"""The PyTorch model, which takes values of 0 to 1 unless it is told to divide them itself."""

import digits
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset


class Net(nn.Module):
    def __init__(self, scale_inside=False):
        super().__init__()
        self.scale_inside = scale_inside
        self.conv = nn.Conv2d(3, 4, 3)
        self.dropout = nn.Dropout(digits.DROPOUT)
        self.head = nn.Linear(4 * 11 * 9, 10)
        for layer in (self.conv, self.head):
            nn.init.xavier_uniform_(layer.weight)
            nn.init.zeros_(layer.bias)

    def forward(self, x):
        if self.scale_inside:
            x = x / 255
        x = F.max_pool2d(F.relu(self.conv(x)), 2)
        return self.head(self.dropout(x.flatten(1)))


def load(path):
    return [
        TensorDataset(torch.tensor(x).permute(0, 3, 1, 2).float() / 255, torch.tensor(y))
        for x, y in digits.split(path)
    ]


@torch.no_grad()
def evaluate(model, batches, loss=F.cross_entropy):
    """The mean loss and accuracy, in whichever mode the model is in."""
    total = right = count = 0
    for images, labels in batches:
        logits = model(images)
        total += loss(logits, labels).item() * len(labels)
        right += (logits.argmax(1) == labels).sum().item()
        count += len(labels)
    return total / count, right / count
