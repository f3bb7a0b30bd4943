"""Reads this process's rank and world size from a launcher's environment variables."""

import os
from collections.abc import Mapping
from dataclasses import dataclass

from twinrun.shared.errors import InputError

# The rank, the size, and the number of ranks on this host. The order matters: one launcher starts
# another, as mpirun does inside a Slurm job, and the outer one's variables stay set.
_LAUNCHERS = {
    "twinrun": ("TWINRUN_RANK", "TWINRUN_SIZE", "TWINRUN_SIZE"),
    "horovodrun": ("HOROVOD_RANK", "HOROVOD_SIZE", "HOROVOD_LOCAL_SIZE"),
    "torchrun": ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
    "openmpi": ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    "mpich": ("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"),
    "srun": ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE"),
}
# Under an unknown launcher, each process would silently train alone.
_SIZES = (*(size for _, size, _ in _LAUNCHERS.values()), "MV2_COMM_WORLD_SIZE")


@dataclass(frozen=True)
class RankInfo:
    """This process's rank, the world size, and the launcher that set them, if any."""

    rank: int = 0
    size: int = 1
    launcher: str | None = None
    one_host: bool = True

    @classmethod
    def from_environment(cls, variables: Mapping[str, str] = os.environ) -> "RankInfo":
        for launcher, names in _LAUNCHERS.items():
            if all(name in variables for name in names):
                rank, size, local_size = (variables[name] for name in names)
                if launcher == "srun" and size == "1":  # Such as an interactive shell.
                    break
                return cls(int(rank), int(size), launcher, local_size == size)
        if unknown := [name for name in _SIZES if variables.get(name, "1") != "1"]:
            raise InputError(
                f"{unknown[0]} is set, by no launcher that twinrun knows. Unset it, or use "
                "horovodrun, mpirun, srun or torchrun."
            )
        return cls()
