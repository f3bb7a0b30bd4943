"""Under the overlay a script sees what it would see without it, and the user's files stay."""

# Each way to reach a file is tested.
# ruff: noqa: PTH101, PTH102, PTH103, PTH105, PTH106, PTH107, PTH110, PTH113, PTH115, PTH119
# ruff: noqa: PTH123, PTH207, PTH208, PTH211

import bz2
import functools
import glob
import io
import multiprocessing
import os
import random
import shutil
import sqlite3
import sys
import tarfile
import tempfile
from contextlib import chdir, closing, contextmanager
from pathlib import Path

import numpy as np
import pytest

from twinrun.shared.script.overlay import libraries
from twinrun.shared.script.overlay.redirection import Overlay


def snapshot(folder, *, times=False):
    """Everything under `folder`, but for the run's own folder."""
    found = {}
    for root, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if name != "out"]
        for path in (Path(root, name) for name in folders + files):
            if path.is_symlink():
                content = os.readlink(path), path.is_file() and path.read_bytes(), path.is_dir()
            else:
                content = path.is_file() and (path.read_bytes(), path.stat().st_mode)
            found[str(path.relative_to(folder))] = content, times and path.lstat().st_mtime_ns
    return found


@functools.cache
def temp_folder():
    """Lasting and with a short path, since a `DataLoader`'s workers keep their sockets there."""
    return tempfile.TemporaryDirectory()


@contextmanager
def protected(root, *redirects):
    """Works in `root/project` under an overlay, then asserts that all of `root` is as it was."""
    out = root / "project/out"
    out.mkdir(parents=True, exist_ok=True)
    before = snapshot(root, times=True)
    with chdir(root / "project"), pytest.MonkeyPatch.context() as patch:
        patch.setattr(tempfile, "tempdir", temp_folder().name)
        overlay = Overlay(out / "shadow", [out, Path(temp_folder().name)])
        with overlay.active():
            for redirect in redirects:
                redirect(overlay)
            yield overlay
    assert snapshot(root, times=True) == before


def populate(root):
    for name in ("project/a", "project/b/a", "project/b/b/c", "elsewhere/a", "elsewhere/b/a"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name)
    (root / "project/data").symlink_to("../elsewhere")
    (root / "project/c").symlink_to("b/a")
    return root


@pytest.fixture
def root(tmp_path):
    return populate(tmp_path)


def write(path, mode, text):
    with open(path, mode) as file:
        file.write(text)


OPERATIONS = {
    "write": lambda path, other: write(path, "w", other),
    "append": lambda path, other: write(path, "a", other),
    "update": lambda path, other: write(path, "r+", "!"),
    "create": lambda path, other: write(path, "x", other),
    "read": lambda path, other: Path(path).read_text(),
    "list": lambda path, other: sorted(os.listdir(path)),
    "glob": lambda path, other: sorted(glob.glob(f"{path}/*")),
    "mkdir": lambda path, other: os.mkdir(path),
    "makedirs": lambda path, other: os.makedirs(path, exist_ok=True),
    "remove": lambda path, other: os.remove(path),
    "rmdir": lambda path, other: os.rmdir(path),
    "rmtree": lambda path, other: shutil.rmtree(path),
    "truncate": lambda path, other: os.truncate(path, 2),
    "chmod": lambda path, other: os.path.isfile(path) and os.chmod(path, 0o600),
    "replace": lambda path, other: os.replace(path, other),
    "copy": lambda path, other: shutil.copy2(path, other),
    "link": lambda path, other: os.link(path, other),
    "symlink": lambda path, other: os.symlink(os.path.basename(other), path),
}


def play(seed):
    draw = random.Random(seed)
    folders = ["", "", "", "b/", "b/", "d/", "b/b/", "data/", "../elsewhere/", "data/b/"]
    log = []
    for _ in range(60):
        name = draw.choice(list(OPERATIONS))
        paths = [draw.choice(folders) + draw.choice("abcd") for _ in range(2)]
        try:
            log.append((name, paths, OPERATIONS[name](*paths)))
        except OSError:
            log.append((name, paths, "fails"))
    return log, snapshot("..")


@pytest.mark.parametrize("seed", range(20))
def test_random_operations_end_as_on_a_real_copy(tmp_path, seed):
    with chdir(populate(tmp_path / "real") / "project"):
        expected_log, expected_tree = play(seed)
    with protected(populate(tmp_path / "user")):
        log, tree = play(seed)
    assert log == expected_log
    assert tree == expected_tree


def test_the_shadow_appears_with_the_first_write_and_mirrors_the_paths(root):
    shadow = root / "project/out/shadow"
    with protected(root):
        os.makedirs("b/b", exist_ok=True)
        Path("out/log").write_text(Path("a").read_text())
        write(os.devnull, "w", "nothing")
        assert not shadow.exists()
        with open("c", "w") as file:
            assert file.name == "c"
        Path("data/a").write_text("new")
        assert sorted(os.listdir()) == ["a", "b", "c", "data", "out"]
    assert (root / "project/out/log").read_text() == "project/a"
    assert (shadow / "b/a").read_text() == ""
    assert Path(f"{shadow}/_outside_{root}/elsewhere/a").read_text() == "new"


def test_a_link_from_a_passed_folder_lets_no_write_through(root):
    with protected(root):
        os.symlink(root / "project/a", "out/soft")
        os.link("b/a", "out/hard")
        for link, name in (("out/soft", "a"), ("out/hard", "b/a")):
            Path(link).write_text("new")
            assert Path(name).read_text() == "new"


def test_a_project_inside_a_passed_folder_is_still_shadowed(root):
    with chdir(root / "project"), Overlay(root / "new/shadow", [root]).active():
        Path("a").write_text("new")
    assert (root / "project/a").read_text() == "project/a"


def test_a_passed_folder_can_be_made_with_its_parents(root):
    cache = root / "home/cache/torch"
    with chdir(root / "project"), Overlay(root / "out/shadow", [root / "out", cache]).active():
        cache.mkdir(parents=True)
    assert cache.is_dir()


def test_removing_the_folder_around_the_run_keeps_the_run(root):
    out = root / "project/b/out"
    out.mkdir()
    (out / "log").write_text("kept")
    with chdir(root / "project"), Overlay(out / "shadow", [out]).active():
        shutil.rmtree("b")
        os.mkdir("b")
        assert os.listdir("b") == []
        assert (out / "log").read_text() == "kept"


def test_a_script_can_work_in_a_folder_that_it_made(root):
    with protected(root):
        os.makedirs("runs/1")
        os.chdir("runs/1")
        assert Path.cwd() == root / "project/runs/1"
        shutil.copytree("../../b", "copy", symlinks=True)
        shutil.move("../../a", "copy/moved")
        assert sorted(path.name for path in Path().rglob("*")) == ["a", "b", "c", "copy", "moved"]
        assert Path("../../data/a").read_text() == "elsewhere/a"


def test_libraries_that_took_open_early_or_write_from_c(root):
    import h5py
    from safetensors import numpy as safetensors

    with closing(sqlite3.connect(root / "project/runs.db")) as database:
        database.executescript("create table runs (n); insert into runs values (1);")
    with h5py.File(root / "project/old.h5", "w") as file:
        file["old"] = 1
    with protected(root, libraries.redirect):
        for name, uri in (("runs.db", False), ("file:runs.db?mode=rw", True)):
            with closing(sqlite3.connect(name, uri=uri)) as database:
                database.executescript("insert into runs values (2);")
        with closing(sqlite3.connect("file:runs.db?mode=ro", uri=True)) as database:
            assert database.execute("select sum(n) from runs").fetchone() == (5,)
        with h5py.File("old.h5", "a") as file:
            file["new"] = 2
        with h5py.File("old.h5") as file:
            assert set(file) == {"old", "new"}
        safetensors.save_file({"x": np.ones(2)}, "a")
        assert safetensors.load_file("a")["x"].sum() == 2
        np.savetxt("a", [1, 2])
        assert np.loadtxt("a").sum() == 3
        np.save("x.npy", np.ones(2))
        np.load("x.npy", mmap_mode="r+")[0] = 5
        assert np.load("x.npy").sum() == 6
        with tarfile.open("b.tar", "w") as archive, bz2.open("a.bz2", "w"):
            archive.add("b")
        shutil.unpack_archive("b.tar", "unpacked")
        assert snapshot("unpacked/b") == snapshot("b")
        with tempfile.NamedTemporaryFile(dir=".") as file, tempfile.TemporaryDirectory(dir="."):
            assert os.path.exists(file.name)
        assert not glob.glob("tmp*")


def test_what_escapes_the_patches_is_refused(root):
    early_open, early_remove, early_rename = open, os.remove, os.rename
    folder = os.open(root / "project", os.O_RDONLY)
    escapes = [
        lambda: io.FileIO("a", "w"),
        lambda: early_open("data/a", "a"),
        lambda: early_remove("a"),
        lambda: early_rename("a", "out/a"),
        lambda: os.unlink("a", dir_fd=folder),
        lambda: os.open("a", os.O_WRONLY, dir_fd=folder),
        lambda: os.chmod(folder, 0o700),
    ]
    with protected(root):
        for escape in escapes:
            with pytest.raises(PermissionError, match="twinrun keeps a script from changing"):
                escape()
        late_open = open
    os.close(folder)
    assert open is early_open
    late_open(root / "project/a", "w").close()
    assert (root / "project/a").read_text() == ""


def test_a_forked_worker_writes_to_the_same_shadow(root):
    with protected(root):
        worker = multiprocessing.get_context("fork").Process(target=write, args=("a", "a", "!"))
        worker.start()
        worker.join()
        assert Path("a").read_text() == "project/a!"


def test_a_module_is_redirected_when_the_script_imports_it(root, monkeypatch):
    (root / "project/native.py").write_text("def save(data, path): return path")
    monkeypatch.syspath_prepend(root / "project")
    with protected(root) as overlay:
        overlay.on_import("native", lambda it: overlay.redirect(it, "save", path=overlay.writing))
        import native

        assert native.save(1, "a") == native.save(1, path="a") == f"{root}/project/out/shadow/a"
        assert native.save(1, "s3://bucket/a") == "s3://bucket/a"
    assert sys.modules.pop("native").save(1, "a") == "a"
