"""The two sides of a check run at once. These start the real command, unlike the warm tests."""

import threading
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from tests.support import SAMPLE, factory, result_in, twinrun
from twinrun.shared.config.loading import load
from twinrun.shared.distributed.job import Job
from twinrun.shared.parity.tracing import stream


def keys(reference, candidate, out):
    models = (
        factory("model.tf", "watched", reference),
        factory("model.torch", "faithful", candidate),
    )
    return *models, SAMPLE, "train.batch_size=8", f"out={out}"


def workers_in(folder):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if "runners.worker" in (words := process.cmdline()):
                found += [process] * (str(folder) in (Path(words[-1]) / "job.json").read_text())
    return found


def test_the_candidate_steps_before_the_reference_ends_and_the_line_says_so(tmp_path):
    arguments = keys("waits_for_the_candidate", "tiny", tmp_path / "out")
    said = twinrun("check", *arguments, env={"TTY_COMPATIBLE": "1", "TERM": "xterm"})
    assert result_in(tmp_path / "out")["verdict"] == "pass"
    assert "tf: importing" in said.stderr
    assert "tf: step 1 of 5, update; torch: waiting" in said.stderr


def test_a_pair_is_refused_without_waiting_for_the_reference(tmp_path):
    said = twinrun("check", *keys("never_ends", "Net", tmp_path / "out"), status=2)
    assert "no partner" in said.stderr
    assert not workers_in(tmp_path)


def test_the_references_error_ends_the_waiting_candidate(tmp_path):
    said = twinrun("check", *keys("raises", "tiny", tmp_path / "out"), status=3)
    assert "tf, rank 0" in said.stderr and "ZeroDivisionError" in said.stderr
    assert not workers_in(tmp_path)


@pytest.fixture
def following(tmp_path):
    """A candidate's stream, beside a reference that ends after a moment. Gives its scratch too."""
    running = tmp_path / "running"
    running.mkdir()
    paths = {
        "folder": tmp_path,
        "reference": tmp_path,
        "scratch": tmp_path,
        "reference_scratch": running,
    }
    ending = threading.Timer(0.5, running.rmdir)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stream.Watchdog, "allow_set_up", lambda _: None)  # It would end pytest.
        patch.setattr(stream.Watchdog, "rest", lambda _: ending.start())
        yield stream.TraceStream(Job(task="replay", config=load([]), **paths), 0), running


def test_a_file_that_never_comes_is_an_error_once_the_reference_has_ended(following):
    reader, running = following
    with pytest.raises(FileNotFoundError):
        reader.start()
    assert not running.exists()


@pytest.mark.parametrize(
    ("weights", "memory_share", "waits"),
    [(10**6, 0.01, False), (10**8, 0.01, True), (1, 0.9, True)],
)
def test_a_large_model_waits_for_the_reference_to_end(
    following, monkeypatch, tmp_path, weights, memory_share, waits
):
    reader, running = following
    saved = SimpleNamespace(
        info=SimpleNamespace(description=SimpleNamespace(weight_count=weights)),
        peak_memory_bytes=memory_share * stream.available_bytes(),
        step=None,
        probes=None,
    )
    monkeypatch.setattr(stream, "load_record", lambda *_: saved)
    for name in ("start", "step-1"):
        (tmp_path / f"{name}-rank-0.json").touch()
    reader.start()
    reader.step(1)
    assert running.exists() != waits
