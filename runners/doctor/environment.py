"""The versions, devices and transports that the doctor reports."""

import csv
import shutil
import subprocess
from typing import get_args

from runners.doctor.result import Card, Machine
from runners.experiment import hardware
from runners.launch import requirements
from runners.launch.host_info import visible_gpus
from twinrun.shared.config.schema import Config, Side
from twinrun.shared.files import cache_folder

_CARD_FIELDS = "uuid,driver_version,compute_cap,memory.total"
_LIST_CUDA_PACKAGES = """
from importlib import metadata
for each in metadata.distributions():
    if (each.metadata["Name"] or "").lower().startswith("nvidia"):
        print(each.metadata["Name"], each.version)
"""


def facts(config: Config) -> dict[str, str]:
    """The rows of the table with which the command starts."""
    host = hardware()
    found: dict[str, str] = {}
    for side in get_args(Side):
        for name, version in requirements.installed_for(config, side).versions.items():
            found[name if found.get(name, version) == version else f"{name} ({side})"] = version
    horovod = found.setdefault("horovod", "not installed")
    transports = ["gloo", *(name for name in ("openmpi", "mpich", "nccl") if name in horovod)]
    return found | {
        "cpu": f"{host.cpu}, {host.cores} cores, {host.memory_gib} GiB",
        "gpu": ", ".join(gpu.name for gpu in visible_gpus()) or "none found",
        "Horovod's transports": ", ".join(transports) if horovod[0].isdigit() else "none",
        "mpirun": shutil.which("mpirun") or "not found (optional)",
        "cache": str(cache_folder()),
    }


def machine(config: Config) -> Machine:
    """This host, as the doctor's file describes it."""
    rows, problem = _ask_nvidia_smi()
    details = {uuid: (capability, memory) for uuid, _, capability, memory in rows}
    return Machine(
        versions={side: _versions(config, side) for side in get_args(Side)},
        hardware=hardware(),
        driver=rows[0][1] if rows else None,
        driver_problem=problem,
        gpus=[Card(gpu.name, *details.get(gpu.uuid, (None, None))) for gpu in visible_gpus()],
    )


def _versions(config: Config, side: Side) -> dict[str, str]:
    """Those of a side's interpreter, with the CUDA libraries that pip installed there."""
    command = [requirements.interpreter(config, side), "-P", "-c", _LIST_CUDA_PACKAGES]
    words = subprocess.check_output(command, text=True).split()
    cuda = dict(sorted(zip(words[::2], words[1::2], strict=True)))
    return requirements.installed_for(config, side).versions | cuda


def _ask_nvidia_smi() -> tuple[list[list[str]], str | None]:
    """Each GPU's `_CARD_FIELDS`, or why there are none."""
    if not shutil.which("nvidia-smi"):
        return [], "nvidia-smi is not on the PATH."
    query = ["nvidia-smi", f"--query-gpu={_CARD_FIELDS}", "--format=csv,noheader"]
    ended = subprocess.run(query, capture_output=True, text=True)
    if ended.returncode:
        return [], f"nvidia-smi failed: {(ended.stdout + ended.stderr).strip()}"
    return list(csv.reader(ended.stdout.strip().splitlines(), skipinitialspace=True)), None
