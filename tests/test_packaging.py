"""twinrun as users install it: what the wheel holds, and which names it leaves to them."""

import shutil
import subprocess
import sys
import textwrap
import zipfile

import pytest

from tests.support import ROOT, SCRIPTS, result_in

PACKAGES = {"twinrun", "runners", "tf_impl", "torch_impl"}
USERS_FILES = {
    "shared/widths.py": "WIDTH = 12",
    "shared/scales.py": "SCALE = 0.5",
    "configs/sizes.py": "CLASSES = 10",
    "configs/shifts.py": "SHIFT = 0.25",
    "runners/__init__.py": "ACTIVATION = 'relu'",
    "old.py": """
        import keras
        from configs.sizes import CLASSES
        from runners import ACTIVATION
        from shared.widths import WIDTH

        class Rescale(keras.layers.Layer):
            def call(self, x):
                from configs.shifts import SHIFT
                from shared.scales import SCALE

                return x * SCALE + SHIFT

        def build():
            dense = keras.layers.Dense(WIDTH, ACTIVATION), keras.layers.Dense(CLASSES, "softmax")
            return keras.Sequential([Rescale(), keras.layers.Flatten(), *dense])
        """,
    "new.py": """
        from torch import nn
        from configs.sizes import CLASSES
        from shared.widths import WIDTH

        class Rescale(nn.Module):
            def forward(self, x):
                from configs.shifts import SHIFT
                from shared.scales import SCALE

                return x * SCALE + SHIFT

        def build():
            dense = nn.Linear(784, WIDTH), nn.ReLU(), nn.Linear(WIDTH, CLASSES)
            return nn.Sequential(Rescale(), nn.Flatten(), *dense)
        """,
}


def run(*command, **options):
    ended = subprocess.run(command, capture_output=True, text=True, **options)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return ended.stdout


def build(hook, source, out):
    """Calls one of the build backend's hooks, as pip and `python -m build` do."""
    script = f"import sys, setuptools.build_meta as backend; backend.{hook}(sys.argv[1])"
    run(sys.executable, "-c", script, out, cwd=source)
    (built,) = out.iterdir()
    return built


def install(wheel, site):
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target", site, wheel)
    return site


def copy_source(folder):
    ignored = shutil.ignore_patterns(".*", "__pycache__", "runs", "build", "*.egg-info")
    return shutil.copytree(ROOT, folder / "source", symlinks=True, ignore=ignored)


def names_in(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return set(archive.namelist())


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    wheel = build("build_wheel", copy_source(folder), folder / "dist")
    shutil.rmtree(folder / "source")
    return wheel


@pytest.fixture(scope="module")
def site(wheel, tmp_path_factory):
    return install(wheel, tmp_path_factory.mktemp("site"))


@pytest.fixture
def work(tmp_path):
    """A user's folder. Its `shared` and `configs` have no `__init__.py`."""
    work = tmp_path / "my port's"
    for name, text in USERS_FILES.items():
        (work / name).parent.mkdir(parents=True, exist_ok=True)
        (work / name).write_text(textwrap.dedent(text))
    return work


def test_the_wheel_has_every_file_and_no_top_level_shared_or_configs(wheel):
    names = {name for name in names_in(wheel) if ".dist-info/" not in name}
    assert {name.partition("/")[0] for name in names} == PACKAGES
    sources = {
        f"twinrun/{file.relative_to(ROOT)}"
        for pattern in ("configs/**/*.yaml", "shared/**/*.py", "shared/data/sample/*")
        for file in ROOT.glob(pattern)
    }
    assert "twinrun/configs/experiment/quickstart.yaml" in sources
    assert sources | {"twinrun/py.typed"} <= names


def test_the_sdist_builds_the_same_wheel(wheel, tmp_path):
    sdist = build("build_sdist", copy_source(tmp_path), tmp_path / "sdist")
    shutil.rmtree(tmp_path / "source")
    shutil.unpack_archive(sdist, tmp_path / "unpacked")
    (source,) = (tmp_path / "unpacked").iterdir()
    assert names_in(build("build_wheel", source, tmp_path / "dist")) == names_in(wheel)


def test_an_editable_install_takes_neither_name(tmp_path):
    source = copy_source(tmp_path)
    site = install(build("build_editable", source, tmp_path / "dist"), tmp_path / "site")
    script = f"""
        import site
        from importlib.util import find_spec

        site.addsitedir({str(site)!r})
        print(find_spec("twinrun").origin, find_spec("shared"), find_spec("configs"))
        """
    found = run(sys.executable, "-I", "-S", "-c", textwrap.dedent(script), cwd=tmp_path)
    assert found.strip() == f"{source / 'twinrun/__init__.py'} None None"


def test_plain_python_imports_a_users_shared_and_configs(site, work):
    (work / "script.py").write_text(
        "import configs.sizes, shared.widths\nprint(configs.sizes.CLASSES, shared.widths.WIDTH)"
    )
    assert run(sys.executable, work / "script.py", env={"PYTHONPATH": site}) == "10 12\n"


@pytest.mark.parametrize("installed", [True, False])
def test_a_traceback_has_the_users_frames_and_none_of_twinruns(site, work, tmp_path, installed):
    (work / "shared/broken.py").write_text("def fail():\n    return 1 / 0")
    (work / "model.py").write_text("from shared.broken import fail\n\ndef build():\n    fail()")
    script = """
        import sys
        from twinrun.shared.errors import InputError
        from twinrun.shared.model import factories

        print(factories.__file__)
        try:
            factories.Factories().call("model.torch", sys.argv[1])
        except InputError as error:
            print(error)
        """
    root = site if installed else ROOT
    command = sys.executable, "-c", textwrap.dedent(script), f"{work}/model.py:build"
    module, *report = run(*command, cwd=tmp_path, env={"PYTHONPATH": root}).splitlines()
    assert module == str(root / "twinrun/shared/model/factories.py")
    frames = [line.split('"')[1] for line in report if line.startswith('  File "')]
    assert frames == [str(work / "model.py"), str(work / "shared/broken.py")]


@pytest.mark.launcher
def test_models_import_a_users_shared_and_configs_even_as_they_run(site, work, tmp_path):
    shutil.copy(site / "twinrun/shared/data/sample/mnist_sample.npz", work / "digits.npz")
    arguments = "model.tf=old.py:build", "model.torch=new.py:build", "data.path=digits.npz"
    variables = {"PYTHONPATH": site, "PATH": SCRIPTS, "TWINRUN_CACHE": tmp_path / "cache"}
    run(site / "bin" / "twinrun", "check", *arguments, cwd=work, env=variables)
    result = result_in(work / "runs" / "quickstart-check-1")
    assert result["verdict"] == "pass"
    hashed = result["reference"]["code_sha256"]
    assert {str(work / "shared/widths.py"), str(work / "runners/__init__.py")} <= hashed.keys()
