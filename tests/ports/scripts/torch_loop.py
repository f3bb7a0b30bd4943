"""A plain PyTorch loop. Its words are OPTIONS, which keep it a right port, and FAULTS."""

import math

import digits
import torch
from torch.nn import functional as F
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, Dataset
from torch_net import Net, evaluate

OPTIONS = """workers by_hand scale_inside halves accumulate augment flip class_weight plateau
late_drop"""
FAULTS = """unscaled offset bgr reshape labels_shifted batch_size drop_last no_shuffle other_split
leak eval_unscaled eval_loss no_zero_grad late_zero_grad no_clip scheduler_each_batch stays_in_eval
no_eval_mode strong_noise no_late_drop patience short_run clamps summed_loss
on_accuracy"""
IMPLIED = {"strong_noise": "augment", "no_late_drop": "late_drop", "patience": "plateau"}

path, words = digits.command_line(f"{OPTIONS} {FAULTS}")
words |= {option for fault, option in IMPLIED.items() if fault in words}


class Digits(Dataset):
    """Takes one index or a tensor of them."""

    def __init__(self, images, labels, training):
        self.images, self.labels = torch.tensor(images), torch.tensor(labels)
        self.training = training
        if training and "labels_shifted" in words:
            self.labels = self.labels.roll(1)

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        x = self.images[index].float()
        if "reshape" in words:
            x = x.reshape(*x.shape[:-3], 3, *digits.SHAPE[:2])
        else:
            x = x.movedim(-1, -3)
        if "bgr" in words:
            x = x.flip(-3)
        if self.training and words & {"augment", "flip"}:
            x = torch.where(torch.rand(*x.shape[:-3], 1, 1, 1) < 0.5, x.flip(-1), x)
        if self.training and "augment" in words:
            x = x + torch.randn_like(x) * digits.NOISE * (4 if "strong_noise" in words else 1)
        if "offset" in words:
            x = x - 127.5
        raw = words & {"scale_inside", "unscaled"} or (
            "eval_unscaled" in words and not self.training
        )
        return (x if raw else x / 255), self.labels[index]


class Slices:
    """Batches without a DataLoader."""

    def __init__(self, dataset, size, shuffle=False, drop_last=False):
        self.dataset, self.size, self.shuffle = dataset, size, shuffle
        self.end = len(dataset) // size * size if drop_last else len(dataset)

    def __iter__(self):
        order = (torch.randperm if self.shuffle else torch.arange)(len(self.dataset))
        for start in range(0, self.end, self.size):
            yield self.dataset[order[start : start + self.size]]

    def __len__(self):
        return math.ceil(self.end / self.size)


def make_loaders():
    x, y = digits.load(path)
    fitted, held_out = slice(digits.TRAIN), slice(digits.TRAIN, None)
    if "other_split" in words:
        fitted, held_out = slice(digits.VALIDATION, None), slice(digits.VALIDATION)
    if "leak" in words:
        fitted = slice(None)
    train, validation = Digits(x[fitted], y[fitted], True), Digits(x[held_out], y[held_out], False)
    size = (24 if "batch_size" in words else digits.BATCH) // (2 if "halves" in words else 1)
    order = {"shuffle": "no_shuffle" not in words, "drop_last": "drop_last" in words}
    if "by_hand" in words:
        return Slices(train, size, **order), Slices(validation, digits.BATCH)
    workers = 2 if "workers" in words else 0
    return (
        DataLoader(train, size, num_workers=workers, persistent_workers=bool(workers), **order),
        DataLoader(validation, digits.BATCH, num_workers=workers),
    )


def make_scheduler(optimizer):
    if "plateau" in words:
        # Keras acts at the patience-th bad epoch, and PyTorch after it: Keras's 2 is 1 here.
        patience = 5 if "patience" in words else 1
        return lr_scheduler.ReduceLROnPlateau(
            optimizer, factor=0.5, patience=patience, threshold=1e-4, threshold_mode="abs"
        )
    if words & {"by_hand", "no_late_drop"}:
        return None
    if "late_drop" in words:
        return lr_scheduler.MultiStepLR(optimizer, [digits.LATE_EPOCH], 0.1)
    return lr_scheduler.ExponentialLR(optimizer, digits.DECAY)


def training_loss(logits, labels):
    if "class_weight" in words:
        weights = torch.tensor(digits.CLASS_WEIGHTS)
        losses = F.cross_entropy(logits, labels, weight=weights, reduction="none")
        return losses.sum() if "summed_loss" in words else losses.mean()
    return F.cross_entropy(logits, labels, reduction="sum" if "summed_loss" in words else "mean")


def validation_loss(logits, labels):
    return F.cross_entropy(logits.softmax(1) if "eval_loss" in words else logits, labels)


def clip(model):
    if "by_hand" in words:
        gradients = [p.grad for p in model.parameters() if p.grad is not None]
        norm = sum(gradient.square().sum() for gradient in gradients) ** 0.5
        if norm > digits.CLIP:
            for gradient in gradients:
                gradient.mul_(digits.CLIP / norm)
    else:
        torch.nn.utils.clip_grad_norm_(model.parameters(), digits.CLIP)


def train_epoch(model, loader, optimizer, scheduler):
    passes = 2 if words & {"halves", "accumulate"} else 1
    for index, (images, labels) in enumerate(loader):
        if index % passes == 0 and not words & {"no_zero_grad", "late_zero_grad"}:
            optimizer.zero_grad()
        loss = training_loss(model(images), labels)
        if "halves" in words:  # Its share of the whole batch, which is short at the end.
            whole = min(digits.BATCH, len(loader.dataset) - index // 2 * digits.BATCH)
            loss = loss * len(labels) / whole
        elif "accumulate" in words:
            loss = loss / 2
        loss.backward()
        if (index + 1) % passes and index + 1 < len(loader):
            continue
        if "no_clip" not in words:
            clip(model)
        if "late_zero_grad" in words:
            optimizer.zero_grad()
        optimizer.step()
        if "clamps" in words:
            with torch.no_grad():
                for parameter in model.parameters():
                    parameter.clamp_(-5, 5)
        if "scheduler_each_batch" in words:
            scheduler.step()


def main():
    if {"halves", "accumulate"} <= words:
        raise SystemExit("halves and accumulate do not go together")
    if "scheduler_each_batch" in words and words & {"by_hand", "plateau", "no_late_drop"}:
        raise SystemExit("scheduler_each_batch needs a scheduler that counts epochs")
    torch.manual_seed(0)
    train, validation = make_loaders()
    model = Net(scale_inside="scale_inside" in words)
    optimizer = torch.optim.SGD(model.parameters(), digits.RATE)
    scheduler = make_scheduler(optimizer)
    schedule = digits.dropped_late if "late_drop" in words else digits.decayed
    epochs = digits.LONG_RUN if "late_drop" in words else digits.EPOCHS
    best, waited = math.inf, 0
    for epoch in range(epochs // 2 if "short_run" in words else epochs):
        if scheduler is None and "no_late_drop" not in words:
            optimizer.param_groups[0]["lr"] = schedule(epoch)
        if "stays_in_eval" not in words:
            model.train()
        train_epoch(model, train, optimizer, scheduler)
        if "no_eval_mode" not in words:
            model.eval()
        loss, accuracy = evaluate(model, validation, validation_loss)
        print(epoch, loss, accuracy)
        torch.save(model.state_dict(), "best.pt")
        if "plateau" in words:
            scheduler.step(accuracy if "on_accuracy" in words else loss)
            best, waited = (loss, 0) if loss < best else (best, waited + 1)
            if waited >= 3:
                break
        elif scheduler is not None and "scheduler_each_batch" not in words:
            scheduler.step()


if __name__ == "__main__":
    main()
