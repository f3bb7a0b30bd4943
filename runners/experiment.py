"""What the commands share: preparing an experiment, making its jobs, and training it once."""

import os
import platform
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import psutil

from runners import console, output, resume, timelines
from runners.launch import requirements
from runners.launch.launcher import Launcher
from twinrun.shared.config.command_line import CommandLine
from twinrun.shared.config.loading import load_settings, title
from twinrun.shared.config.schema import Config, Framework, Side, is_built_in, side_of
from twinrun.shared.data.dataset import Dataset
from twinrun.shared.data.made_up import Signature, prepare_made_up
from twinrun.shared.data.prepare import prepare
from twinrun.shared.distributed.job import Job, Task
from twinrun.shared.errors import InputError, WorkerLostError
from twinrun.shared.model.info import ModelInfo
from twinrun.shared.model.pairing import require_paired
from twinrun.shared.processes import scratch_folder
from twinrun.shared.train import run_folder
from twinrun.shared.train.plan import Plan
from twinrun.shared.train.results import Hardware, Provenance, RunResult, TrainReply


def config_from(command_line: CommandLine, launcher: Launcher, *, one_run: bool = False) -> Config:
    refuse_misplaced_keys(command_line, one_run=one_run)
    config = load_settings(command_line.settings, launcher.external_size)
    if not one_run and (config.resume or config.job_name):
        raise InputError(f"{'resume' if config.resume else 'job_name'} is a key of `twinrun run`.")
    return replace(config, timeline=True) if timelines.asked_by_horovodrun() else config


def refuse_misplaced_keys(command_line: CommandLine, *, one_run: bool = False) -> None:
    """Raises for another command's keys, so that no framework or seed is silently left out."""
    keys = {key.strip().lower() for key in command_line.settings}
    if one_run and keys & {"seeds", "frameworks"}:
        raise InputError("run takes one framework= and one seed=. For several, use compare.")
    if not one_run and "framework" in keys:
        raise InputError("framework is a key of `twinrun run`. Give frameworks=[a,b], with an s.")


def hardware() -> Hardware:
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return Hardware(
        cpu=name[1] if name else platform.machine(),
        cores=os.cpu_count(),
        memory_gib=round(psutil.virtual_memory().total / 2**30, 1),
        system=platform.platform(),
    )


def cpu_has_bfloat16() -> bool:
    return "bf16" in Path("/proc/cpuinfo").read_text()


def device_for(
    config: Config, frameworks: Sequence[Framework], launcher: Launcher
) -> tuple[str, list[str]]:
    """One device for all the frameworks, and why GPUs are left unused if they are."""
    if config.layout.device != "auto":
        return config.layout.device, []
    if not launcher.has_gpus():
        return "cpu", []
    if lacking := requirements.without_cuda(config, frameworks):
        return "cpu", [f"This runs on the CPU, since {' and '.join(lacking)} came without CUDA."]
    return "gpu", []


def read_signature(config: Config, launcher: Launcher, task: Task) -> Signature:
    with scratch_folder() as scratch, console.status.status("Reading the Keras model's inputs"):
        job = Job(task=task, config=config.on("tf", workers=1, device="cpu"), folder=scratch)
        return launcher.run(job, Signature).reply


@dataclass(frozen=True)
class Experiment:
    """A config with its data prepared and its hosts connected, ready to run jobs."""

    config: Config
    frameworks: Sequence[Framework]
    launcher: Launcher
    data_folder: Path
    data: Dataset
    device: str
    warnings: list[str]
    infos: dict[Side, ModelInfo] = field(default_factory=dict)
    """The models that have been described so far."""
    default_data: bool = False
    """A job raises `UnfitDataError` if the data does not fit the Keras model."""

    @classmethod
    def ready(
        cls,
        config: Config,
        frameworks: Sequence[Framework],
        launcher: Launcher,
        *,
        make_up: Literal["inputs", "signature"] | Signature | None = None,
    ) -> "Experiment":
        """Prepares the experiment. Raises for every problem that shows without a framework.

        `make_up` takes made-up data for the config's: inputs alone, or the Keras model's whole
        signature, which has targets too. It may be one that has been read already.
        """
        if config.script.sides:
            raise InputError(
                "script.tf and script.torch are keys of `twinrun check`. This command takes "
                "model.tf and model.torch."
            )
        requirements.fingerprint(config, frameworks)
        launcher.connect(config)
        device, warnings = device_for(config, frameworks, launcher)
        mixed = "bfloat16" in (config.precision, *(config.bench.precisions or ()))
        if mixed and device == "cpu" and not cpu_has_bfloat16():
            warnings.append("This CPU has no bfloat16 instructions, so float32 is faster.")
        for framework in frameworks:
            warnings += launcher.validate_layout(config.on(framework, device=device))
        signature = (
            read_signature(config, launcher, make_up) if isinstance(make_up, str) else make_up
        )
        with console.status.status("Preparing the data, and downloading it if need be"):
            python = requirements.interpreter(config, "torch")
            made_up = prepare_made_up(signature) if signature else None
            folder = made_up or prepare(
                config.data, torch_python=python, tf_python=config.python.tf
            )
            data = Dataset.open(folder)
            launcher.verify_hosts(config, frameworks, data.sha256, signature)
        for framework in frameworks:  # Raises if the layout leaves no step.
            assert Plan(config.on(framework), len(data.train)).steps
        if (batch := Plan(config.on(frameworks[0]), 0).global_batch) > len(data.train):
            effect = "repeats some" if config.train.steps_per_epoch else "is all"
            warnings.append(
                f"The global batch of {batch:,} is larger than the data, so each step {effect} of "
                f"the {len(data.train):,} training samples."
            )
        return cls(config, frameworks, launcher, folder, data, device, [*dict.fromkeys(warnings)])

    def announce(self, what: str) -> None:
        workers = self.config.layout.workers
        console.out.print(
            f"{what} {title(self.config)} on {', '.join(self.frameworks)}: {workers} "
            f"{self.device.upper()} worker{'s' * (workers > 1)}, "
            f"batch {self.config.train.batch_size} each."
        )
        console.print_notes("note", self.data.notes)
        console.print_notes("warning", self.warnings)

    def provenance(self, framework: Framework) -> Provenance:
        return Provenance(
            versions=requirements.installed_for(self.config, framework).versions,
            hardware=hardware(),
            launcher=self.launcher.rank_info.launcher or "twinrun",
            data_sha256=self.data.sha256,
        )

    def job(self, task: Task, config: Config, folder: Path, **files: Any) -> Job:
        config = config.on(config.framework, device=self.device)
        keras = self.infos.get("tf") if side_of(config.framework) == "torch" else None
        files.setdefault("guide", keras.description if keras else None)
        return Job(
            task=task,
            config=config,
            folder=folder,
            data=self.data_folder,
            default_data=self.default_data,
            keras_recipe=keras.recipe if keras else None,
            **files,
        )

    def verify_pairing(self, folder: Path) -> None:
        """Raises if the PyTorch model is to start from Keras's weights and does not pair."""
        if self.config.model.init == "keras" and "torch" in self.sides:
            require_paired({s: self.info(s, folder).description for s in ("tf", "torch")})

    @property
    def sides(self) -> list[Side]:
        """Which of Keras (`tf`) and PyTorch (`torch`) take part, the reference first."""
        return list(dict.fromkeys(map(side_of, self.frameworks)))

    def info(self, side: Side, folder: Path, weights_to: Path | None = None) -> ModelInfo:
        """Describes one side's model in a worker, which saves its weights to `weights_to`."""
        if weights_to or side not in self.infos:
            if side == "torch":
                self.read_keras_recipe(folder)
            frameworks = (each for each in self.frameworks if side_of(each) == side)
            framework: Framework = "lightning" if set(frameworks) == {"lightning"} else side
            config = self.config.on(framework, workers=1, device="cpu")
            requirements.require(config, side)
            job = replace(self, device="cpu").job("describe", config, folder, start_from=weights_to)
            with console.status.status(f"Reading the {side} model"):
                self.infos[side] = self.launcher.run(job, ModelInfo).reply
        return self.infos[side]

    def read_keras_recipe(self, folder: Path) -> None:
        """Reads the Keras model, whose layers, optimizer and loss a PyTorch model may go by."""
        model = self.config.model
        involved = "tf" in self.sides or (len(self.frameworks) == 1 and model.recipe == "own")
        if involved and model.tf and not is_built_in(model.tf):
            self.info("tf", folder)

    def start_from(self, config: Config, folder: Path) -> Path | None:
        """Writes the Keras model's initial weights, if the PyTorch side is to start from them."""
        if config.model.init != "keras" or side_of(config.framework) == "tf":
            return None
        replace(self, config=config).info("tf", folder, weights_to=folder / output.START)
        return folder / output.START

    def train(
        self, config: Config, folder: Path, checkpoint: Path | None, *, only_job: bool = False
    ) -> RunResult:
        """Trains `config`'s framework and seed, with restarts, into the claimed `folder`."""
        start = None if checkpoint else self.start_from(config, folder)
        if side_of(config.framework) == "torch":
            self.read_keras_recipe(folder)
        plan = Plan(config, len(self.data.train))
        restarts: list[str] = []
        label = config.framework + (f", seed {config.seed}" if self.config.seeds > 1 else "")
        while True:
            job = self.job("train", config, folder, start_from=start, checkpoint=checkpoint)
            if checkpoint:
                job = replace(job, guide=run_folder.read_description(folder))
            try:
                with console.following_run(label, folder, plan):
                    done = self.launcher.run(job, TrainReply, only_job=only_job)
                break
            except WorkerLostError as error:
                if len(restarts) == config.restarts:
                    raise
                restarts.append(str(error))
                console.print_notes(f"restart {len(restarts)} of {config.restarts}", [str(error)])
                checkpoint = resume.newest_checkpoint(folder, set_damaged_aside=True)
        timelines.finish(folder)
        console.print_notes("went on without a worker", done.lost)
        result = RunResult(
            command="run",
            experiment=config.name,
            framework=config.framework,
            seed=config.seed,
            precision=config.precision,
            **vars(replace(done.reply, notes=self.data.notes + done.reply.notes)),
            **vars(done.layout),
            **vars(self.provenance(config.framework)),
            restarts=len(restarts),
            warnings=self.warnings + restarts + done.lost,
        )
        run_folder.write_result(folder, result)
        return result
