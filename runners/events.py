"""TensorBoard events, made from the lines of a run's metrics."""

import shutil
from pathlib import Path

from twinrun.shared.train import run_folder
from twinrun.shared.train.results import EvalRow, StepRow


class Events:
    """Writes metrics as TensorBoard scalars, in place of those of an earlier attempt."""

    def __init__(self, folder: Path) -> None:
        from tensorboardX import SummaryWriter  # Slow to import.

        shutil.rmtree(folder / run_folder.EVENTS, ignore_errors=True)
        self._writer = SummaryWriter(str(folder / run_folder.EVENTS), flush_secs=5)

    def add(self, row: StepRow | EvalRow) -> None:
        group, scores = ("eval", row.eval) if isinstance(row, EvalRow) else ("train", row)
        for name in ("loss", "accuracy", "lr"):
            if (value := getattr(scores, name, None)) is not None:
                self._writer.add_scalar(f"{group}/{name}", value, row.step)

    def close(self) -> None:
        self._writer.close()
