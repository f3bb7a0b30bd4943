"""Resuming a run: which checkpoint to use, and which settings may change."""

import os
import shutil
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from runners import console
from runners.compare.compatibility import changed_files, first_change
from twinrun.shared.config.loading import FACTORIES
from twinrun.shared.config.schema import Config, is_asynchronous, side_of
from twinrun.shared.data.dataset import Dataset
from twinrun.shared.errors import InputError
from twinrun.shared.files import replacing
from twinrun.shared.train import checkpoints, run_folder
from twinrun.shared.train.checkpoints import Checkpoint
from twinrun.shared.train.plan import Plan
from twinrun.shared.train.results import RunResult

_MAY_CHANGE = (
    *("train.max_steps", "train.epochs", "eval.max_samples", "data.path", "data.load"),
    *("compile", "capture"),
    *("layout.workers", "layout.servers", "layout.device", "layout.threads", "layout.share_gpus"),
    *("layout.gpu_memory_mb", "train.batch_size", "train.backward_passes"),
)


def newest_checkpoint(folder: Path, *, set_damaged_aside: bool) -> Path | None:
    """The newest undamaged checkpoint, or None if the run has written none."""
    found = checkpoints.in_folder(folder)
    for index, path in reversed(list(enumerate(found))):
        try:
            Checkpoint.open(path)
        except ValueError as error:
            console.print_notes("warning", [f"{path} is damaged: {error}."])
            continue
        for damaged in found[index + 1 :] if set_damaged_aside else ():
            damaged.rename(damaged.with_suffix(".damaged"))
        return path
    if found:
        raise InputError(f"Every checkpoint in {folder} is damaged. Start the run again.")
    return None


def reusable_checkpoint(folder: Path, data: Dataset) -> Path | None:
    """The newest checkpoint, unless the data or the model's code has changed since."""
    with suppress(InputError):
        if checkpoint := newest_checkpoint(folder, set_damaged_aside=True):
            progress = Checkpoint.open(checkpoint).progress
            if progress.data_sha256 == data.sha256 and not changed_files(progress.code_sha256):
                return checkpoint
    return None


@dataclass(frozen=True)
class PreviousRun:
    """The folder and saved config of the run that `resume=` names."""

    folder: Path
    config: Config

    @classmethod
    def open(cls, folder: Path) -> "PreviousRun":
        finished = (folder / run_folder.RESULT).exists()
        has_inner_runs = any(folder.glob(f"*/{run_folder.CONFIG}"))
        if (finished and run_folder.command_of(folder) != "run") or has_inner_runs:
            raise InputError(f"{folder} is not a single run. Name a run folder inside it.")
        if finished:
            run_folder.read_result(folder, RunResult)  # Raises if it is damaged.
        return cls(folder, run_folder.read_config(folder))

    def continued(self, config: Config) -> Config:
        """`config`, with the global batch and the schedule that the run had."""
        side = side_of(self.config.framework)
        unused = [key for key in FACTORIES if not key.endswith(side)]
        unused += ["model.pairs", "model.keep_order"] if side == "tf" else []
        if change := first_change(self.config, config, [*_MAY_CHANGE, *unused]):
            raise InputError(
                f"{change.key}={change.new} would change the experiment, which has {change.old}. "
                "Leave it out, or start a new run."
            )
        for key, section in (("optimizer", config.optimizer), ("loss", config.loss)):
            if section.on(side) and not section.on(other := side_of(config.framework)):
                raise InputError(
                    f"The run was trained with {key}.{side}, which {config.framework} cannot use. "
                    f"Give its port as {key}.{other}=file.py:function."
                )
        before, now = Plan(self.config, 0), Plan(config, 0)
        train = config.train
        if train.batch_size == self.config.train.batch_size:
            size = before.global_batch // (now.workers * train.backward_passes)
            train = replace(train, batch_size=max(size, 1))
        if now.workers != before.workers:
            train = replace(train, schedule_workers=before.schedule_workers)
        config = replace(config, train=train)
        if (batch := Plan(config, 0).global_batch) != before.global_batch:
            raise InputError(
                f"train.batch_size, train.backward_passes and layout.workers give a global "
                f"batch of {batch}, and the run has {before.global_batch}. "
                "Their product must stay the same."
            )
        return config

    def validate(self, checkpoint: Path, config: Config, data: Dataset) -> list[str]:
        """Raises unless the run can resume from `checkpoint`. Returns warnings."""
        saved = Checkpoint.open(checkpoint)
        plan = Plan(config, len(data.train))
        if saved.progress.data_sha256 != data.sha256:
            raise InputError("The data is not what the run was trained on. Check data.path.")
        if saved.state.step > plan.steps:
            raise InputError(
                f"The run is at step {saved.state.step:,}, beyond the {plan.steps:,} that "
                "train.max_steps and train.epochs allow. Raise them."
            )
        changed = filter(os.path.exists, changed_files(saved.progress.code_sha256))
        warnings = [f"{name} has changed since the checkpoint." for name in changed]
        list(run_folder.read_rows(self.folder / run_folder.METRICS))  # Raises if a line is damaged.
        description = run_folder.read_description(self.folder)
        if side_of(config.framework) == "tf":
            warnings += description.warnings_for_keras
        old, new = self.config.train.batch_size, config.train.batch_size
        if old != new and any(layer.kind == "batch_norm" for layer in description.layers):
            warnings.append(
                f"BatchNorm now normalizes batches of {new}, not {old}, so this is not exactly "
                "the run that it would have been."
            )
        if is_asynchronous(self.config.framework) and self.config.layout.workers > 1:
            warnings.append("The checkpoint is of an asynchronous run, so its step is approximate.")
        return warnings

    def copy_to(self, folder: Path, checkpoint: Path) -> Path:
        """Copies what a run in `folder` needs to resume. Returns the checkpoint's copy."""
        for file in (checkpoint, self.folder / run_folder.METRICS, self.folder / run_folder.MODEL):
            if not file.is_file():
                raise InputError(f"{file} is missing. Put it back.")
            with replacing(folder / file.relative_to(self.folder)) as scratch:
                shutil.copyfile(file, scratch)
        return folder / checkpoint.relative_to(self.folder)
