"""The subprocess that calls a `data.load` function, and stores its samples in the cache."""

import os
import signal
import sys
from pathlib import Path

from twinrun.shared.config.schema import DataConfig
from twinrun.shared.data import cache
from twinrun.shared.data.loaded.fit_arguments import as_dataset
from twinrun.shared.data.loaded.running import REPLY, REQUEST, SEED, Reply, folder_prefix
from twinrun.shared.data.loaded.seeding import seed_everything
from twinrun.shared.errors import InputError
from twinrun.shared.model.factories import Factories, users_traceback
from twinrun.shared.records import load_record, save_record


def _load(config: DataConfig) -> Path:
    assert config.load is not None
    seed_everything(SEED)
    try:
        dataset = as_dataset(Factories().call("data.load", config.load), config)
    except InputError:
        raise
    except (Exception, SystemExit) as error:  # A data set runs the user's code as it is read.
        raise InputError(
            f"Reading the data of data.load={config.load} raised:\n{users_traceback(error)}"
        ) from error
    name = folder_prefix(config, dataset.sha256) + cache.key_for(dataset.notes)
    try:
        return cache.stored(name, lambda: dataset)
    except OSError as error:
        raise InputError(
            f"The data could not be stored: {error}. "
            "Check that the cache (TWINRUN_CACHE) is writable and has room."
        ) from error


def main(folder: Path) -> None:
    config = load_record(DataConfig, folder / REQUEST)
    (folder / REQUEST).unlink()
    signal.signal(signal.SIGALRM, signal.SIG_DFL)  # `streams` counts on it to end the process.
    try:
        reply = Reply(_load(config))
    except InputError as error:
        # Without a cause, it may be the module that `data.load` names.
        lacks_module = isinstance(error.__cause__ or error.__context__, ImportError)
        reply = Reply(error=str(error), lacks_module=lacks_module)
    save_record(folder / REPLY, reply)
    os._exit(0)  # A thread that the function left running would block an ordinary exit.


if __name__ == "__main__":
    main(Path(sys.argv[1]))
