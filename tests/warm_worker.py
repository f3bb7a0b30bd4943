"""Keeps a framework imported between jobs, since that takes longer than most tests' work.

It reads a job's scratch folder and ranks from each line. With `--fork`, each rank is a process of
its own, forked from this one; without, this process is the one worker of job after job.
"""

import json
import os
import sys
from contextlib import suppress
from pathlib import Path

from runners import worker
from twinrun.shared.distributed.job import Job
from twinrun.shared.distributed.rank import RankInfo


def fork(job, ranks):
    worker.load_strategy(job, 0)
    running = {}
    for rank in ranks:
        if not (pid := os.fork()):
            worker.main(job.scratch, RankInfo(rank, len(job.places), "twinrun"))
        running[pid] = rank
    print("started", flush=True)
    while running:
        pid, status = os.wait()
        marker = job.marker("status", running.pop(pid))
        with suppress(FileNotFoundError):  # The job has been swept away.
            marker.write_text(str(os.waitstatus_to_exitcode(status)))


for scratch, ranks in map(json.loads, sys.stdin):
    if "--fork" in sys.argv:
        fork(Job.open(Path(scratch)), ranks)
    else:
        path = list(sys.path)
        worker.work(Path(scratch), RankInfo())
        if sys.modules.pop("keras_compat", None):  # Each written port has its own.
            sys.path[:] = path
        print("done", flush=True)
