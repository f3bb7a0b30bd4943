"""Fetches, edits and compiles Horovod into a cached wheel."""

import hashlib
import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import psutil
from filelock import FileLock

from runners.horovod_build.edits import EDITS, NCCL_EDITS
from runners.horovod_build.installed import installed_here
from twinrun.shared.errors import InputError
from twinrun.shared.files import cache_folder, sha256_of

VERSION = "0.28.1"
SOURCE_SHA256 = "92a43f5a94c43907a56805bad15f19700c62ffc83b7ca483f9e104e229f67ef0"
_BYTES_PER_COMPILER = 2 * 2**30
_USUAL_CUDA_HOME = Path("/usr/local/cuda")

_KNOWN_FAILURES = {
    r"Python\.h: No such file": "Python's headers are missing; install python3-dev",
    r"Killed signal terminated|virtual memory exhausted": (
        "the compiler ran out of memory; try again with MAKEFLAGS=-j1"
    ),
    r"No space left on device": "the disk is full; free some space or set TMPDIR",
    r"No matching distribution|NewConnectionError": (
        "pip could not reach the package; check the network and pip's index settings"
    ),
    r'dialect\s+"CXX20"|error: .*[cC]\+\+20': (
        "the compiler lacks C++20; set CXX to GCC 11 or later"
    ),
}
# CMake gives the place on one line, and what is wrong on the next.
_FIRST_ERROR = r"^ *CMake Error at .*:\n(.+)|^(.*(?:error:|ERROR:|CMake Error).*)"

Progress = Callable[[str, int | None], None]
"""A callback that takes the current stage, and its percentage if known."""


@dataclass(frozen=True)
class Target:
    """All that a build depends on. Its `repr` is part of the wheel's cache key."""

    libraries: dict[str, str]
    mpi: str | None
    """The MPI compiler's command line, which names the MPI library."""
    nccl: str | None = field(default=None, repr=False)
    """For a GPU build: the CUDA compiler's version, and NCCL's folder."""

    @classmethod
    def for_this_interpreter(cls, on_gpu: bool = False) -> "Target":
        versions = installed_here().versions
        libraries = {name: versions[name] for name in versions if name in ("tensorflow", "torch")}
        if not libraries:
            raise InputError("Horovod is built against tensorflow or torch; install one first.")
        nccl = f"{_cuda_release()} {_nccl_folder()}" if on_gpu else None
        return cls(libraries, _mpi_compiler(), nccl)

    @property
    def label(self) -> str:
        """The wheel's local version, which is also its key in the cache."""
        recipe = (self, EDITS, sysconfig.get_config_var("SOABI"), platform.libc_ver())
        transport = "gloo" if not self.mpi else "mpich" if "mpich" in self.mpi else "openmpi"
        cuda = (self.nccl, NCCL_EDITS, os.environ.get("HOROVOD_BUILD_CUDA_CC_LIST"))
        digest = hashlib.sha256(repr((*recipe, *cuda) if self.nccl else recipe).encode())
        return f"{transport}{'.nccl' * bool(self.nccl)}.h{digest.hexdigest()[:12]}"


def install(target: Target, progress: Progress) -> None:
    folder = cache_folder("horovod", target.label)
    log = folder / "build.log"
    with FileLock(folder / "lock"):
        if not any(folder.glob("*.whl")):
            log.write_text("")
            _build(target, folder, log, progress)
        wheel = str(next(folder.glob("*.whl")))
        _pip("Installing", ["install", "--force-reinstall", "--no-deps", wheel], log, progress)


def _build(target: Target, folder: Path, log: Path, progress: Progress) -> None:
    for tool in (os.environ.get("CXX", "c++").split()[0], "make"):
        if not shutil.which(tool):
            raise InputError(f"Building Horovod needs `{tool}`. On Debian: build-essential.")
    # Always a fresh tree: Horovod cannot be configured twice in one.
    with tempfile.TemporaryDirectory(prefix="twinrun-horovod-") as scratch:
        fetch = ["download", "--no-deps", "--no-binary=horovod", "-d", scratch]
        _pip("Fetching the source", [*fetch, f"horovod=={VERSION}"], log, progress)
        source = unpack(Path(scratch, f"horovod-{VERSION}.tar.gz"))
        for edit in (*EDITS, *(NCCL_EDITS if target.nccl else ())):
            edit.apply(source)
        build = ["wheel", "-v", "--no-deps", "--no-build-isolation", "--no-cache-dir"]
        _pip("Compiling", [*build, "-w", scratch, str(source)], log, progress, **_build_env(target))
        built = next(Path(scratch).glob("*.whl"))
        Path(shutil.copy(built, folder / "partial")).rename(folder / built.name)


def unpack(archive: Path) -> Path:
    if (found := sha256_of(archive)) != SOURCE_SHA256:
        raise InputError(
            f"{archive.name} has SHA-256 {found}, not {SOURCE_SHA256}. It was not built. "
            "Check which index pip uses, and clear its cache with `pip cache purge`."
        )
    with tarfile.open(archive) as tar:
        tar.extraction_filter = getattr(tarfile, "data_filter", None)  # Absent before 3.11.4.
        tar.extractall(archive.parent)
    return archive.parent / f"horovod-{VERSION}"


def _build_env(target: Target) -> dict[str, str]:
    wanted = {
        "TENSORFLOW": "tensorflow" in target.libraries,
        "PYTORCH": "torch" in target.libraries,
        "MXNET": False,
        "GLOO": True,
        "MPI": target.mpi is not None,
        "NVTX": False,
    }
    env = {f"HOROVOD_{'WITH' if on else 'WITHOUT'}_{part}": "1" for part, on in wanted.items()}
    env["HOROVOD_LOCAL_VERSION"] = target.label
    # CMake comes from pip, into an environment that may not be activated.
    env["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
    if not re.fullmatch(r"-j\d+", os.environ.get("MAKEFLAGS", "")):
        memory_allows = max(1, psutil.virtual_memory().available // _BYTES_PER_COMPILER)
        env["MAKEFLAGS"] = f"-j{min(len(os.sched_getaffinity(0)), memory_allows)}"
    if target.nccl:
        env |= {"HOROVOD_GPU_OPERATIONS": "NCCL", "HOROVOD_NCCL_LINK": "SHARED"}
        env["HOROVOD_NCCL_HOME"] = str(_nccl_folder())
        env["HOROVOD_CUDA_HOME"] = env["CUDA_HOME"] = str(cuda_home())  # The second is PyTorch's.
    return env


def _mpi_compiler() -> str | None:
    if os.environ.get("HOROVOD_WITHOUT_MPI") == "1" or not shutil.which("mpicxx"):
        return None
    # The wrapper can be installed without MPI's headers.
    trial = ["mpicxx", "-E", "-x", "c++", "-"]
    if subprocess.run(trial, input=b"#include <mpi.h>", capture_output=True).returncode:
        return None
    return subprocess.run(["mpicxx", "-show"], capture_output=True, text=True).stdout.strip()


def cuda_home() -> Path:
    """The CUDA toolkit's folder. CMake's search fails if the nvcc on the PATH is a wrapper."""
    on_path = [Path(nvcc).resolve().parents[1]] if (nvcc := shutil.which("nvcc")) else []
    chosen = os.environ.get("HOROVOD_CUDA_HOME")
    homes = [Path(chosen)] if chosen else [*on_path, _USUAL_CUDA_HOME]
    for home in homes:
        if (home / "bin" / "nvcc").exists() and (home / "include" / "cuda_runtime.h").exists():
            return home
    raise InputError(
        "A GPU build needs the CUDA toolkit's nvcc and headers, which are not in "
        f"{' or '.join(map(str, homes))}. Set HOROVOD_CUDA_HOME to the toolkit's folder."
    )


def _cuda_release() -> str:
    nvcc = cuda_home() / "bin" / "nvcc"
    output = subprocess.run([nvcc, "--version"], capture_output=True, text=True).stdout
    return output.strip().rpartition("\n")[2]


def _nccl_folder() -> Path:
    """The NCCL that came with the framework, so that a process loads only one."""
    if home := os.environ.get("HOROVOD_NCCL_HOME"):
        return Path(home)
    folders = (Path(entry, "nvidia", "nccl") for entry in sys.path)
    if not (found := next((f for f in folders if (f / "include" / "nccl.h").exists()), None)):
        raise InputError(
            "A GPU build needs NCCL. Install torch or tensorflow[and-cuda] here, or set "
            "HOROVOD_NCCL_HOME."
        )
    return found


def _pip(stage: str, arguments: list[str], log: Path, progress: Progress, **env: str) -> None:
    progress(stage, None)
    with (
        log.open("a", buffering=1) as record,
        subprocess.Popen(
            [sys.executable, "-m", "pip", *arguments],
            env=os.environ | env,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        ) as pip,
    ):
        for line in pip.stdout or ():
            record.write(line)
            if percent := re.match(r"\s*\[\s*(\d+)%\]", line):
                progress(stage, int(percent[1]))
    if pip.returncode:
        raise InputError(f"{stage} failed: {failure_cause(log.read_text())}.\nThe log is {log}")


def failure_cause(log: str) -> str:
    for pattern, cause in _KNOWN_FAILURES.items():
        if re.search(pattern, log):
            return cause
    first_error = re.search(_FIRST_ERROR, log, re.MULTILINE)
    return (first_error[1] or first_error[2]).strip() if first_error else "no error was printed"
