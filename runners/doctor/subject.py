"""What each of the doctor's tests is given, and what it returns."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

from runners.doctor.result import Figures
from runners.launch.launcher import Launcher
from twinrun.shared.config.schema import Config
from twinrun.shared.files import cache_folder


@dataclass(frozen=True)
class Subject:
    """One framework in one layout, whose device is `cpu` or `gpu`."""

    config: Config
    launcher: Launcher
    folder: Path
    """For the test's jobs. The logs in it are kept if the test fails."""


@dataclass(frozen=True, kw_only=True)
class Measurement:
    """What a test found. One that ended in an error has no figures."""

    passed: bool
    summary: str
    figures: Figures | None


def new_log_folder(name: str) -> Path:
    return Path(tempfile.mkdtemp(prefix=f"{name}-", dir=cache_folder("doctor")))
