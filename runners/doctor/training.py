"""The tests that train the quickstart experiment: its losses, and its speed."""

from dataclasses import replace

from runners.doctor.result import LossFigures, SpeedFigures
from runners.doctor.subject import Measurement, Subject
from runners.experiment import Experiment
from twinrun.shared.config.loading import load
from twinrun.shared.train import run_folder
from twinrun.shared.train.results import Performance, StepRow, TrainReply

_EXACT = "precision=float64", "train.max_steps=5", "train.batch_size=16", "eval.max_samples=64"
_TOLERANCE = 1e-9


def against_the_cpu(subject: Subject) -> Measurement:
    """Takes the same float64 steps on the subject's device and on the CPU, in one layout."""
    experiment = _quickstart(subject, *_EXACT)
    losses, _ = _train(experiment, subject, "device")
    expected, _ = _train(replace(experiment, device="cpu"), subject, "cpu")
    return _compared(losses, expected, "the CPU's")


def captured(subject: Subject) -> Measurement:
    """Takes the same float64 steps with and without `capture`, and says how the former ran."""
    keys = *_EXACT, "train.max_steps=12"
    losses, reply = _train(_quickstart(subject, *keys, "capture=true"), subject, "captured")
    if note := reply.execution_note:
        # On a GPU, only DDP keeps this experiment from being captured.
        is_due = reply.peak_device_bytes is not None and not reply.transport.startswith("ddp")
        summary = note if is_due else f"not tested. {note}"
        return Measurement(passed=not is_due, summary=summary, figures=None)
    expected, plain = _train(_quickstart(subject, *keys), subject, "plain")
    found = _compared(losses, expected, f"{plain.execution} ones")
    return replace(found, summary=f"{reply.execution}: {found.summary}")


def benchmark(subject: Subject) -> Measurement:
    """Times float32 steps once, as `bench` does. Any speed passes."""
    experiment = _quickstart(subject)
    job = experiment.job("time", experiment.config, subject.folder)
    done = subject.launcher.run(job, Performance)
    speed = f"{done.reply.samples_per_second:,.0f} samples/s"
    return Measurement(
        passed=True,
        summary=f"{speed} on {done.reply.workers} {done.layout.device.upper()} worker(s)",
        figures=SpeedFigures(
            performance=replace(done.reply, code_sha256={}),  # Its keys are the user's paths.
            layout=done.layout,
            warnings=experiment.warnings,
        ),
    )


def _quickstart(subject: Subject, *keys: str) -> Experiment:
    """The experiment whose data ships with twinrun, in the subject's layout and interpreters."""
    given = subject.config
    config = replace(
        load(["experiment=quickstart", *keys]),
        framework=given.framework,
        layout=replace(given.layout, compression="none"),
        python=given.python,
        bench=given.bench,
    )
    return Experiment.ready(config, [config.framework], subject.launcher)


def _train(experiment: Experiment, subject: Subject, name: str) -> tuple[list[float], TrainReply]:
    folder = subject.folder / name
    folder.mkdir()
    done = subject.launcher.run(experiment.job("train", experiment.config, folder), TrainReply)
    rows = run_folder.read_rows(folder / run_folder.METRICS)
    return [row.loss for row in rows if isinstance(row, StepRow)], done.reply


def _compared(losses: list[float], expected: list[float], whose: str) -> Measurement:
    pairs = zip(losses, expected, strict=True)
    difference = max(abs(loss - reference) / reference for loss, reference in pairs)
    passed = difference <= _TOLERANCE
    summary = f"float64 losses over {len(losses)} steps differ from {whose} by {difference:.1e}"
    return Measurement(
        passed=passed,
        summary=summary if passed else f"{summary}, where {_TOLERANCE:.0e} is allowed",
        figures=LossFigures(
            losses=losses,
            expected_losses=expected,
            relative_difference=difference,
            tolerance=_TOLERANCE,
        ),
    )
