"""TensorBoard events, made from the lines of a run's metrics."""

import shutil
from pathlib import Path
from typing import Any

from twinrun.shared.train import run_folder


class Events:
    def __init__(self, folder: Path) -> None:
        from tensorboardX import SummaryWriter

        shutil.rmtree(folder / run_folder.EVENTS, ignore_errors=True)
        self._writer = SummaryWriter(str(folder / run_folder.EVENTS), flush_secs=5)

    def add(self, line: dict[str, Any]) -> None:
        group, figures = ("eval", line["eval"]) if "eval" in line else ("train", line)
        for name in ("loss", "accuracy", "lr"):
            if figures.get(name) is not None:
                self._writer.add_scalar(f"{group}/{name}", figures[name], line["step"])

    def close(self) -> None:
        self._writer.close()
