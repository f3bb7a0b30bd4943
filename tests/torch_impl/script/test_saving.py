"""What a PyTorch script saves reads back, and the user's files stay as they were."""

# ruff: noqa: PTH208

import json
import os
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from tests.shared.script.test_overlay import protected
from torch_impl.script.saving import redirect

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def _project(tmp_path):
    (tmp_path / "project/checkpoints").mkdir(parents=True)
    for name in ("best.pt", "checkpoints/last.ckpt"):
        (tmp_path / "project" / name).write_text("last week's")
    with protected(tmp_path, redirect):
        yield


@pytest.mark.parametrize("path", ["best.pt", Path("checkpoints/new.pt"), "modèle.pt"])
def test_tensors(path):
    torch.save(torch.ones(2), f=path)
    assert torch.load(path).sum() == torch.load(path, mmap=True).sum() == 2
    torch.from_file(str(path), shared=True, size=2).fill_(3)
    assert torch.from_file(str(path), size=2).sum() == 6


def test_torchscript():
    model, x = nn.Linear(2, 2), torch.ones(2)
    torch.jit.save(torch.jit.script(model), "best.pt")
    torch.jit.trace(model, x).save("traced.pt")
    torch.jit.trace(lambda x: x + 1, x).save("function.pt")
    for path, expected in (("best.pt", model(x)), ("traced.pt", model(x)), ("function.pt", x + 1)):
        assert torch.equal(torch.jit.load(path)(x), expected)


def test_safetensors_images_and_profiles():
    from safetensors.torch import load_model, save_model
    from torchvision.io import decode_image, write_png

    saved, loaded = nn.Linear(2, 2), nn.Linear(2, 2)
    save_model(saved, "best.pt")
    load_model(loaded, "best.pt")
    assert torch.equal(saved.weight, loaded.weight)
    write_png(torch.ones(1, 2, 2, dtype=torch.uint8), "sample.png")
    assert decode_image("sample.png").sum() == 4
    with torch.profiler.profile() as profile:
        saved(torch.ones(2))
    profile.export_chrome_trace("trace.json")
    assert json.loads(Path("trace.json").read_text())["traceEvents"]


def test_lightning_checkpoints_and_loggers():
    import lightning
    from lightning.fabric.plugins.environments import LightningEnvironment
    from lightning.pytorch import callbacks, loggers

    class Lit(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(2, 1)

        def training_step(self, batch):
            self.log("loss", loss := self.layer(batch).square().mean())
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    saver = callbacks.ModelCheckpoint("checkpoints", save_last=True, enable_version_counter=False)
    trainer = lightning.Trainer(
        accelerator="cpu",
        plugins=LightningEnvironment(),  # Or Lightning starts MPI to look for a cluster.
        max_epochs=2,
        log_every_n_steps=1,
        logger=[loggers.CSVLogger("csv"), loggers.TensorBoardLogger("board")],
        callbacks=saver,
    )
    trainer.fit(model := Lit(), DataLoader(torch.ones(2, 2), num_workers=1, timeout=30))
    assert sorted(os.listdir("checkpoints")) == ["epoch=1-step=4.ckpt", "last.ckpt"]
    loaded = Lit.load_from_checkpoint("checkpoints/last.ckpt")
    assert torch.equal(loaded.layer.weight, model.layer.weight)
    assert "loss" in Path("csv/lightning_logs/version_0/metrics.csv").read_text()
    assert list(Path("board").rglob("events.*"))
