"""Launchers for tests that are not about launching: their workers have the framework imported."""

import dataclasses
import importlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from runners.launch.agent import Agent
from runners.launch.launcher import JobResult, Launcher
from twinrun.shared.config.command_line import CommandLine
from twinrun.shared.config.keys import as_flat
from twinrun.shared.config.loading import load
from twinrun.shared.config.schema import side_of
from twinrun.shared.data.prepare import prepare
from twinrun.shared.distributed.job import Job, Outcome, Place
from twinrun.shared.distributed.rank import RankInfo
from twinrun.shared.model.info import ModelInfo
from twinrun.shared.records import from_json


class WarmWorkers:
    """One `warm_worker.py` for each side and Keras version, started when it is first needed."""

    def __init__(self, *options):
        self._command = [sys.executable, "-P", Path(__file__).with_name("warm_worker.py"), *options]
        self._processes = {}

    def give(self, job, ranks):
        side = side_of(job.config.framework)
        if side == "tf" and job.config.model.keras == "2":
            side = "tf_keras"
        if side not in self._processes:
            self._processes[side] = subprocess.Popen(
                self._command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
            )
        process = self._processes[side]
        print(json.dumps([str(job.scratch), ranks]), file=process.stdin, flush=True)
        assert process.stdout.readline()

    def close(self):
        for process in self._processes.values():
            process.kill()
            process.communicate()


class _ForkingAgent(Agent):
    """Forks its workers from a process that has imported the framework."""

    def __init__(self, workers):
        super().__init__()
        self._workers = workers

    def start(self, job, ranks, shares_files):
        self._workers.give(self._prepare(job, ranks, shares_files), ranks)


class ForkingLauncher(Launcher):
    """Starts each rank by a fork. The ranks rendezvous as they do across hosts."""

    def __init__(self, forking):
        super().__init__(RankInfo())
        self._agents[0].local_agent = _ForkingAgent(forking)

    def can_run_together(self, config):
        return False

    def command(self, name, *arguments):
        module = importlib.import_module(f"runners.{name}")
        if hasattr(module, "__path__"):
            module = importlib.import_module(f"runners.{name}.__main__")
        takes_folders = name in ("compare", "export")
        command_line = CommandLine.parse(map(str, arguments), takes_folders=takes_folders)
        return module.command(command_line, self)


def recording_key(config):
    """The config, less the keys that cannot change what the reference records."""
    other = "torch" if side_of(config.framework) == "tf" else "tf"
    ignored = {"out", "overwrite", "frameworks", "parity.accept"}
    sections = "model", "optimizer", "loss", "python", "script"
    ignored |= {f"{section}.{other}" for section in sections}
    if other == "tf":
        ignored.add("model.keras")
    if config.model.init == "keras":  # Then a PyTorch reference starts from that model's weights.
        ignored -= {"model.tf", "model.keras"}
    return repr([item for item in as_flat(config).items() if item[0] not in ignored])


class WarmLauncher(ForkingLauncher):
    """Gives one-worker jobs to workers that stay alive, and records each reference only once."""

    def __init__(self, forking, lasting, folder):
        super().__init__(forking)
        self._lasting = lasting
        self._folder = folder
        self._recorded = {}

    def describe(self, framework, folder, *arguments):
        config = load([f"framework={framework}", *arguments])
        job = Job(task="describe", config=config, folder=folder, data=prepare(config.data))
        return self.run(job, ModelInfo).reply.description

    def run(self, job, reply_type, *, only_job=False):
        if job.task != "record":
            return self._run(job, reply_type)
        key = recording_key(job.config), repr(job.keras_recipe)
        if key not in self._recorded:
            kept = Path(tempfile.mkdtemp(dir=self._folder))
            self._recorded[key] = (
                kept,
                self._run(dataclasses.replace(job, reference=kept), reply_type),
            )
        kept, value = self._recorded[key]
        shutil.copytree(kept, job.reference, copy_function=os.link)
        return value

    def _run(self, job, reply_type):
        if job.config.layout.workers > 1 or job.config.framework.endswith(("_ps", "mirrored")):
            return super().run(job, reply_type)
        with tempfile.TemporaryDirectory() as scratch:
            job = dataclasses.replace(job, places=[Place(threads=2)], scratch=Path(scratch))
            dataclasses.replace(job, launched_at=time.time()).save()
            self._lasting.give(job, [0])
            (outcome,) = Outcome.all_in(Path(scratch))
        if outcome.failure:
            raise outcome.failure.error()
        return JobResult(from_json(reply_type, outcome.reply), self._layout(job, []), [])


class ScriptLauncher(ForkingLauncher):
    """Forks each script's workers, and observes each Keras script only once."""

    def __init__(self, forking, folder):
        super().__init__(forking)
        self._folder = folder
        self._observed = {}

    def run(self, job, reply_type, *, only_job=False):
        if job.config.framework != "tf" or len(job.config.script.sides) == 1:
            return super().run(job, reply_type)
        key = recording_key(job.config)
        if key not in self._observed:
            kept = Path(tempfile.mkdtemp(dir=self._folder))
            observed = dataclasses.replace(job, folder=kept / "tf", reference=kept / "reference")
            self._observed[key] = observed.reference, super().run(observed, reply_type)
        kept, value = self._observed[key]
        shutil.copytree(kept, job.reference, copy_function=os.link)
        return value
