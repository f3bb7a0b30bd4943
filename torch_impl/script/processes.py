"""Puts a script that uses `torch.distributed` on twinrun's workers, as `torchrun` would."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import torch
from torch import distributed

from torch_impl.strategies import process
from twinrun.shared.config.script import Script
from twinrun.shared.distributed.job import Job
from twinrun.shared.errors import InputError


def install(stack: ExitStack, job: Job, rank: int) -> None:
    size = len(job.places)
    begin = distributed.init_process_group

    def require_size(asked: int) -> None:
        if asked not in (size, -1):
            raise InputError(
                f"script.torch asks for {asked} workers, and layout.workers is {size}. "
                "Make them the same."
            )

    def init_process_group(backend: Any = None, *args: Any, **kwargs: Any) -> None:
        require_size(kwargs.get("world_size", -1))
        store = process.store(job, rank)
        begin(backend, store=store, rank=rank, world_size=size, timeout=process.NEVER)

    def spawn(fn: Callable[..., Any], args: Any = (), nprocs: int = 1, *_: Any, **__: Any) -> None:
        require_size(nprocs)
        fn(rank, *args)

    stack.enter_context(patch.object(distributed, "init_process_group", init_process_group))
    stack.enter_context(patch.multiple(torch.multiprocessing, spawn=spawn, start_processes=spawn))
    if size > 1:
        os.environ.update(_torchrun_variables(job, rank))


def _torchrun_variables(job: Job, rank: int) -> dict[str, str]:
    hosts = [place.host for place in job.places]
    local = [each for each, host in enumerate(hosts) if host == hosts[rank]]
    variables = {
        "RANK": rank,
        "WORLD_SIZE": len(hosts),
        "LOCAL_RANK": local.index(rank),
        "LOCAL_WORLD_SIZE": len(local),
        "GROUP_RANK": list(dict.fromkeys(hosts)).index(hosts[rank]),
        "MASTER_ADDR": job.places[0].address,
        "MASTER_PORT": job.places[0].port,
        "TORCHELASTIC_RUN_ID": "twinrun",
    }
    # A script picks its GPU by its local rank, which under twinrun's Horovod is always 0.
    if job.on_gpu and "horovod" not in Script.of(job.config, "torch").source():
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(job.places[each].gpus[0] for each in local)
    return {name: str(value) for name, value in variables.items()}
