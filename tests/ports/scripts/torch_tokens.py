"""The port of keras_tokens.py, from an IterableDataset. Words: clip. Faults: later_penalty."""

import digits
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, IterableDataset

path, words = digits.command_line("clip later_penalty")
tokens, labels = map(torch.tensor, digits.as_tokens(path))


class Stream(IterableDataset):
    def __iter__(self):
        return ((tokens[row], labels[row]) for row in torch.randperm(len(labels)))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(digits.TOKENS, 4)
        self.gru = nn.GRU(4, 5, batch_first=True)
        self.head = nn.Linear(5, 10)

    def forward(self, x):
        lengths = (x != 0).sum(1)
        packed = nn.utils.rnn.pack_padded_sequence(self.embedding(x), lengths, True, False)
        return self.head(self.gru(packed)[1][0])


model = Net()
optimizer = torch.optim.SGD(model.parameters(), digits.RATE)
loader = DataLoader(Stream(), digits.BATCH)
for epoch in range(digits.FOR_EVER):
    for x, y in loader:
        loss = F.cross_entropy(model.forward(x), y)
        strength = 0.1 if "later_penalty" in words and epoch > 2 else 0.01
        loss += strength * model.head.weight.square().sum()
        loss.backward()
        if "clip" in words:
            nn.utils.clip_grad_norm_(model.parameters(), digits.TIGHT_CLIP)
        optimizer.step()
        optimizer.zero_grad()
