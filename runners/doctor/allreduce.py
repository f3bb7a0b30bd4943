"""The test in which real workers add their ranks by allreduce."""

from dataclasses import replace

from runners.doctor.result import AllreduceFigures
from runners.doctor.subject import Measurement, Subject
from runners.launch import requirements
from runners.launch.host_info import visible_gpus
from twinrun.shared.distributed.job import Job
from twinrun.shared.train.results import AllreduceReply


def add_ranks(subject: Subject) -> Measurement:
    """Runs on the subject's workers, or on two if it has one."""
    workers = max(subject.config.layout.workers, 2)
    config = subject.config.on(subject.config.framework, workers=workers)
    requirements.require(config, config.framework)
    subject.launcher.validate_layout(config)
    job = Job(task="allreduce", config=config, folder=subject.folder)
    done = subject.launcher.run(job, AllreduceReply)
    figures = AllreduceFigures(
        workers=workers,
        device=done.layout.device,
        transport=done.reply.transport,
        sum=done.reply.sum,
    )
    terms = range(1, workers + 1)
    passed = figures.sum == sum(terms)
    addition = f"{' + '.join(map(str, terms))} = {figures.sum:g}"
    summary = f"{addition} over {workers} ranks, on {figures.transport}"
    wrong = f"the workers' sum was {figures.sum}"
    return Measurement(passed=passed, summary=summary if passed else wrong, figures=figures)


def over_nccl(subject: Subject) -> Measurement:
    """Adds the ranks over NCCL. Where that cannot be, says what was tested in its place."""
    config = subject.config
    layout = config.layout
    if layout.workers == 1 and len(visible_gpus()) < 2 and not layout.share_gpus:
        subject = replace(subject, config=config.on(config.framework, device="cpu"))
    found = add_ranks(subject)
    assert isinstance(found.figures, AllreduceFigures)
    if found.figures.used_nccl:
        return found
    where = "on the CPU" if found.figures.device == "cpu" else "sharing a GPU"
    return replace(found, summary=f"{found.summary}, {where}; NCCL did not run")
