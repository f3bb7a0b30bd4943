"""What every command shares: help, errors, exit statuses, and external launchers."""

import errno
import json
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runners.launch import rendezvous, rpc
from runners.launch.launcher import Launcher
from twinrun.shared.config.command_line import CommandLine
from twinrun.shared.distributed.rank import RankInfo
from twinrun.shared.errors import ExitStatus, TwinrunError
from twinrun.shared.files import NAME_BYTES, expanded
from twinrun.shared.records import from_json, to_json
from twinrun.shared.train import run_folder

Command = Callable[[CommandLine, Launcher], ExitStatus]
_ANSWER_FILE = "TWINRUN_ANSWER"
"""Set by the Python API, which needs the result on every rank of a launcher."""

KEYS_HELP = """
Common keys (docs/configuration.md has them all):
  experiment=NAME|FILE.yaml    quickstart (default), mnist_cnn, fashion_cnn, alexnet, alexnet_small,
                               linear_fit
  layout.workers=N             layout.hosts=a:2,b:2   layout.device=auto|cpu|gpu   layout.threads=N
  train.batch_size=N           train.epochs=N   train.max_steps=N   eval.max_samples=N
  optimizer.name=NAME          optimizer.lr=RATE   optimizer.scale_with_workers=true|false
  model.tf=FILE.py:FUNCTION    likewise model.torch, optimizer.tf|torch, loss.tf|torch
  data.path=FILE|FOLDER        precision=float32|float64|bfloat16   seed=N
  out=FOLDER                   overwrite=true

Exit status: 0 done or passed, 1 parity failed, 2 bad input or set-up, 3 a run failed,
4 inconclusive.
"""


@dataclass(frozen=True)
class Answer:
    """How a command ended. Rank 0 sends it to the other ranks, and each to the Python API."""

    status: ExitStatus
    error: str | None = None
    folder: Path | None = None
    result: dict[str, Any] | None = None
    """The folder's `result.json`, unparsed."""


def execute(
    command: Command, usage: str, arguments: list[str] | None = None, *, takes_folders: bool = False
) -> int:
    """Runs `command` on rank 0, and an agent on any other rank. Returns the exit status."""
    arguments = sys.argv[1:] if arguments is None else arguments
    if {"-h", "--help"} & set(arguments):
        print(usage.strip())
        return ExitStatus.OK
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    answer_file = os.environ.pop(_ANSWER_FILE, None)
    launcher = None
    try:
        if (rank_info := RankInfo.from_environment()).rank:
            answer = from_json(Answer, rpc.serve(rendezvous.connect_to_rank_zero(rank_info)))
        else:
            launcher = Launcher(rank_info)
            command_line = CommandLine.parse(arguments, takes_folders=takes_folders)
            status = command(command_line, launcher)
            answer = _with_result(status, command_line.settings) if answer_file else Answer(status)
    except rpc.ChannelError as error:
        answer = _report(f"Rank 0 {error}, so rank {rank_info.rank} ends too.")
    except TwinrunError as error:
        answer = _report(str(error), error.status)
    except KeyboardInterrupt:
        answer = _report("Stopped by a signal.")
    except OSError as error:
        if error.errno == errno.ENAMETOOLONG:
            answer = _report(_too_long(str(error.filename), arguments), ExitStatus.BAD_INPUT)
        else:
            answer = _report(str(error))
    except Exception as error:  # Python's own status for this, 1, would read as "parity failed".
        sys.excepthook(type(error), error, error.__traceback__)
        answer = _report(f"This is a bug in twinrun: {error!r}")
    if answer_file:
        Path(answer_file).write_text(json.dumps(to_json(answer)))
    if launcher:
        sys.stdout.flush()
        launcher.shutdown(answer)
    if answer.error is None:
        rendezvous.finalize_mpi()
    return int(answer.status)


def _with_result(status: ExitStatus, settings: dict[str, str]) -> Answer:
    with suppress(KeyError, TwinrunError):
        folder = expanded(settings["out" if "out" in settings else "resume"]).absolute()
        return Answer(status, folder=folder, result=run_folder.read_result(folder, dict))
    return Answer(status)


def _too_long(path: str, arguments: list[str]) -> str:
    longest = max(Path(path).parts, key=len)
    given = next((each for each in arguments if longest in each), path)
    shown = given if len(given) < 100 else f"{given[:60]}...{given[-30:]}"
    return f"{shown} is too long: each name in a path may have {NAME_BYTES} bytes. Shorten it."


def _report(message: str, status: ExitStatus = ExitStatus.RUN_FAILED) -> Answer:
    print(f"error: {message}", file=sys.stderr, flush=True)
    return Answer(status, message)
