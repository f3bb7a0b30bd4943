"""Decides whether a user's model runs under Keras 3 or Keras 2, without importing either."""

import hashlib
import json
import os
import re
import subprocess
import sys
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Literal

from twinrun.shared.config.schema import Config, is_built_in
from twinrun.shared.config.script import AS_FACTORY, Script
from twinrun.shared.files import cache_folder
from twinrun.shared.model.factories import file_of, hash_of, is_saved_model

_IMPORTS_KERAS_2 = re.compile(r"(?m)^(import|from) tf_keras\b|^os\.environ.*TF_USE_LEGACY_KERAS.*1")
_IMPORTS_KERAS = re.compile(r"(?m)^(import|from) keras\b")
_USES_TF_KERAS = re.compile(r"\b(tf|tensorflow)\.keras\b|from tensorflow import .*\bkeras\b")


def choose(config: Config) -> Literal["2", "3"] | None:
    """Keras 3, unless the model asks for Keras 2 or builds only there. None for no user's model."""
    if config.script.tf:
        return "2" if _asks_for_keras_2(Script.of(config, "tf").source()) else "3"
    model = config.model.tf
    if not model or is_built_in(model):
        return None
    if model.endswith(AS_FACTORY):
        return "2" if _asks_for_keras_2(Script.of_factory(config.model).source()) else "3"
    if is_saved_model(model):
        if Path(model).is_dir():
            return "2"
        old = written_by_keras_2(Path(model))
        return "2" if old and not _builds(config, {"model.tf": model}, 3) else "3"
    given = {"model.tf": model, "optimizer.tf": config.optimizer.tf, "loss.tf": config.loss.tf}
    references = {key: reference for key, reference in given.items() if reference}
    source = "\n".join(file.read_text(errors="replace") for file in _files(references))
    uses_tf_keras = _USES_TF_KERAS.search(source)
    if _asks_for_keras_2(source):
        return "2"
    if uses_tf_keras and not _builds(config, references, 3) and _builds(config, references, 2):
        return "2"
    return "3"


def _asks_for_keras_2(source: str) -> bool:
    # The variable changes only what `tf.keras` is, so a plain `import keras` stays Keras 3.
    asked = os.environ.get("TF_USE_LEGACY_KERAS") in ("1", "true", "True")
    return bool(_IMPORTS_KERAS_2.search(source) or (asked and not _IMPORTS_KERAS.search(source)))


def written_by_keras_2(file: Path) -> bool:
    """False too for a file that cannot be read, which the worker reports."""
    version = ""
    with suppress(OSError, KeyError, ValueError, ImportError, zipfile.BadZipFile):
        if zipfile.is_zipfile(file):
            with zipfile.ZipFile(file) as archive:
                version = json.loads(archive.read("metadata.json"))["keras_version"]
        else:
            import h5py  # It comes with Keras, which a PyTorch environment may lack.

            with h5py.File(file) as opened:
                version = opened.attrs["keras_version"]
    return (version.decode() if isinstance(version, bytes) else str(version)).startswith("2.")


def _files(references: dict[str, str]) -> list[Path]:
    return [file for each in references.values() if (file := file_of(each)) and file.is_file()]


def _builds(config: Config, references: dict[str, str], major: int) -> bool:
    """Tries in a process of its own. A success is remembered until the files change."""
    task = json.dumps([references, config.model.args])
    command = [config.python.tf or sys.executable, "-P", "-m", "tf_impl.trial", str(major), task]
    key = json.dumps([command, [hash_of(file) for file in _files(references)]])
    built = cache_folder("keras") / hashlib.sha256(key.encode()).hexdigest()
    if built.exists():
        return True
    environment = os.environ | {"KERAS_BACKEND": "tensorflow", "CUDA_VISIBLE_DEVICES": ""}
    try:
        done = subprocess.run(command, env=environment, capture_output=True, input=b"")
    except OSError:  # The requirements report a bad interpreter.
        return major == 3
    if done.returncode == 0:
        with suppress(OSError):
            built.parent.mkdir(parents=True, exist_ok=True)
            built.touch()
    # A trial that was killed, as for lack of memory, must not move a model to Keras 2.
    return done.returncode == 0 or (done.returncode < 0 and major == 3)
