"""The build itself is tested by all that uses its result. These are the ways it can go wrong."""

import dataclasses

import pytest

from runners.horovod_build import wheel
from runners.horovod_build.edits import Edit
from twinrun.shared.errors import InputError

TARGET = wheel.Target({"tensorflow": "2.21.0", "torch": "2.14.1"}, None)


def test_an_archive_with_another_hash_is_not_unpacked(tmp_path):
    (archive := tmp_path / "horovod-0.28.1.tar.gz").write_bytes(b"something else")
    with pytest.raises(InputError, match="SHA-256"):
        wheel.unpack(archive)


def test_an_edit_that_finds_nothing_is_an_error(tmp_path):
    (tmp_path / "file").write_text("other text")
    with pytest.raises(InputError, match="lacks the text"):
        Edit("file", "old", "new").apply(tmp_path)


def test_the_cache_key_holds_all_that_a_build_depends_on():
    others = [{"libraries": TARGET.libraries | {"torch": "2.14.2"}}, {"mpi": "g++ -lmpi"}]
    labels = {TARGET.label, *(dataclasses.replace(TARGET, **other).label for other in others)}
    assert len(labels) == 3


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        ("a.cc:1:10: fatal error: Python.h: No such file or directory", "python3-dev"),
        ("c++: fatal error: Killed signal terminated program cc1plus", "MAKEFLAGS=-j1"),
        ("[ 5%] Building\na.cc:3: error: the first\nb.cc:4: error: the second", "the first"),
        ("c++ -std=c++20 -c a.cc\na.cc:3: error: undeclared", "undeclared"),
        ("c++: error: unrecognized command-line option '-std=c++20'", "lacks C++20"),
        ("  CMake Error at a.cmake:2 (message):\n    Could NOT find NCCL\n", "NOT find NCCL"),
    ],
)
def test_a_failed_build_names_its_cause(log, cause):
    assert cause in wheel.failure_cause(log)


def test_the_cuda_toolkit_is_where_nvcc_has_its_headers(tmp_path, monkeypatch):
    for name in ("script/bin/nvcc", "toolkit/bin/nvcc", "toolkit/include/cuda_runtime.h"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch(0o755)
    monkeypatch.delenv("HOROVOD_CUDA_HOME", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path / "script" / "bin"))
    monkeypatch.setattr(wheel, "_USUAL_CUDA_HOME", tmp_path / "toolkit")
    assert wheel.cuda_home() == tmp_path / "toolkit"
    monkeypatch.setenv("HOROVOD_CUDA_HOME", str(tmp_path / "script"))
    with pytest.raises(InputError, match="nvcc and headers"):
        wheel.cuda_home()


def test_a_failed_fetch_names_the_cause_and_the_log(monkeypatch):
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", "")
    with pytest.raises(
        InputError, match=r"(?s)Fetching the source failed: pip could not.*build\.log"
    ):
        wheel.install(TARGET, lambda stage, percent: None)


def test_a_missing_compiler_is_named(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(InputError, match="needs `no-such-compiler`"):
        wheel.install(TARGET, lambda stage, percent: None)
