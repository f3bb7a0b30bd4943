"""Scripts that cannot be judged, or not to their end. One of WORDS says why."""

import math
import subprocess
import sys
import time

import digits
import torch
import torch_net
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

WORDS = "raises exits never_trains hangs two_models never_steps launches uploads"


def train_gan(loader):
    pixels = math.prod(digits.SHAPE)
    generator = nn.Sequential(nn.Linear(8, pixels), nn.Sigmoid())
    critic = nn.Sequential(nn.Linear(pixels, 8), nn.ReLU(), nn.Linear(8, 1))
    generator_optimizer = torch.optim.SGD(generator.parameters(), digits.RATE)
    critic_optimizer = torch.optim.SGD(critic.parameters(), digits.RATE)
    for _ in range(digits.EPOCHS):
        for images, _ in loader:
            real, fake = images.flatten(1), generator(torch.randn(len(images), 8))
            critic_optimizer.zero_grad()
            (F.softplus(-critic(real)) + F.softplus(critic(fake.detach()))).mean().backward()
            critic_optimizer.step()
            generator_optimizer.zero_grad()
            F.softplus(-critic(fake)).mean().backward()
            generator_optimizer.step()


def train_classifier(loader, words):
    model = torch_net.Net()
    optimizer = torch.optim.SGD(model.parameters(), digits.RATE)
    if "raises" in words:
        raise ValueError("the settings name no such dataset")
    if "exits" in words:
        sys.exit(3)
    if "launches" in words:
        subprocess.run([sys.executable, sys.argv[0], sys.argv[1]], check=True)
    if "never_trains" in words:
        print(*torch_net.evaluate(model.eval(), loader))
        return
    for _ in range(digits.EPOCHS):
        for images, labels in loader:
            while "hangs" in words:
                time.sleep(1)
            optimizer.zero_grad()
            F.cross_entropy(model(images), labels).backward()
            if "never_steps" not in words:
                optimizer.step()
    if "uploads" in words:
        subprocess.run(["false"], check=True)


if __name__ == "__main__":
    path, words = digits.command_line(WORDS)
    torch.manual_seed(0)
    train, _ = torch_net.load(path)
    loader = DataLoader(train, digits.BATCH, shuffle=True, num_workers=2 if "hangs" in words else 0)
    if "two_models" in words:
        train_gan(loader)
    else:
        train_classifier(loader, words)
