"""What an interpreter has installed, found without importing any of it.

This file also runs by itself in the other interpreter, so it uses the standard library alone.
"""

import json
import platform
import subprocess
import sys
from collections.abc import Sequence
from ctypes.util import find_library
from dataclasses import asdict, dataclass
from functools import cache
from importlib import metadata
from pathlib import Path

_FRAMEWORKS = ("tensorflow", "tensorflow-cpu", "keras", "torch", "torchvision", "lightning")


@dataclass(frozen=True)
class Installed:
    """The packages in one interpreter that twinrun depends on."""

    versions: dict[str, str]
    horovod_built_for: dict[str, str]
    """The version of `tensorflow` and of `torch` that Horovod was compiled against."""
    with_cuda: Sequence[str] = ()
    """Which of `tensorflow` and `torch` can use a GPU."""

    def horovod_has(self, transport: str) -> bool:
        return transport in self.versions.get("horovod", "")  # See `wheel.Target.label`.

    def horovod_problem(self, library: str) -> str | None:
        """Why Horovod cannot serve `library` (`tensorflow` or `torch`), or None if it can."""
        if "horovod" not in self.versions:
            return "Horovod is not installed"
        built = self.horovod_built_for.get(library)
        present = self.versions.get(library, "")
        if built is None:
            return f"Horovod was built without {library}"
        if built.partition("+")[0] != present.partition("+")[0]:
            return f"Horovod was built for {library} {built}, but {present} is installed"
        return None


@cache
def installed_in(python: str) -> Installed:
    if python == sys.executable:
        return installed_here()
    process = subprocess.run([python, "-P", __file__], capture_output=True, check=True, text=True)
    return Installed(**json.loads(process.stdout))


def installed_here() -> Installed:
    versions = {"python": platform.python_version()}
    for name in ("twinrun", *_FRAMEWORKS, "tf_keras", "horovod", "numpy"):
        for distribution in metadata.distributions(name=name):
            versions.setdefault(name.removesuffix("-cpu"), distribution.version)
    record = _file_of("horovod", "horovod/metadata.json")
    built = json.loads(record.read_text()) if record else {}
    keys = {"tensorflow": "tensorflow", "torch": "pytorch"}
    built_for = {library: built[key] for library, key in keys.items() if key in built}
    with_cuda = ["torch"] if _file_of("torch", "torch/lib/libtorch_cuda.so") else []
    # TensorFlow's wheel has the code, and takes the libraries from pip or from the system.
    if "tensorflow" in versions and not any(metadata.distributions(name="tensorflow-cpu")):
        from_pip = any(metadata.distributions(name="nvidia-cudnn-cu12"))
        if from_pip or find_library("cudnn"):
            with_cuda.append("tensorflow")
    return Installed(versions, built_for, with_cuda)


def _file_of(package: str, name: str) -> Path | None:
    """A package's file, or None if either is missing."""
    distribution = next(iter(metadata.distributions(name=package)), None)
    path = Path(str(distribution.locate_file(name))) if distribution else None
    return path if path and path.exists() else None


if __name__ == "__main__":
    print(json.dumps(asdict(installed_here())))
