"""A host's GPUs, as `nvidia-smi` reports them."""

import csv
import os
import shutil
import subprocess
from dataclasses import dataclass

_FIELDS = "index,uuid,name,memory.used,utilization.gpu"


@dataclass(frozen=True)
class Gpu:
    """A GPU and its load at one moment. `utilization` is in percent."""

    uuid: str
    name: str
    used_mb: float
    utilization: float


def visible() -> list[Gpu]:
    """The GPUs that `CUDA_VISIBLE_DEVICES` allows, in its order. Slurm sets that variable too."""
    wanted = os.environ.get("CUDA_VISIBLE_DEVICES")
    if wanted in ("", "-1") or not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", f"--query-gpu={_FIELDS}", "--format=csv,noheader,nounits"]
    listing = subprocess.run(query, capture_output=True, text=True)
    rows = [] if listing.returncode else listing.stdout.strip().splitlines()
    by_index = {
        index: Gpu(uuid=uuid, name=name, used_mb=_number(used), utilization=_number(utilization))
        for index, uuid, name, used, utilization in csv.reader(rows, skipinitialspace=True)
    }
    if wanted is None:
        return list(by_index.values())
    chosen = []
    for entry in map(str.strip, wanted.split(",")):
        by_uuid = (gpu for gpu in by_index.values() if entry and gpu.uuid.startswith(entry))
        gpu = by_index.get(entry) or next(by_uuid, None)
        if entry.startswith("MIG-"):
            gpu = Gpu(uuid=entry, name="MIG instance", used_mb=0, utilization=0)
        if gpu is None:  # CUDA too stops at the first unknown entry.
            break
        chosen.append(gpu)
    return chosen


def _number(text: str) -> float:
    return float(text) if text.replace(".", "").isdigit() else 0.0  # Such as `[N/A]`.
