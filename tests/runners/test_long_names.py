"""Names that no file or folder can have."""

import signal

import pytest

from runners.__main__ import main
from tests.support import ROOT
from twinrun.shared.errors import ExitStatus

# Other tests import the modules that `main` runs as scripts.
pytestmark = pytest.mark.filterwarnings("ignore:.* found in sys.modules:RuntimeWarning")

LONG = "n" * 300
RUN = ROOT / "tests" / "fixtures" / "format-1" / "run"


@pytest.fixture
def refusal(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)  # It would outlast the test.

    def refusal(name, *arguments):
        monkeypatch.setattr("sys.argv", ["twinrun", name, *arguments])
        with pytest.raises(SystemExit) as ended:
            main()
        assert ended.value.code == ExitStatus.BAD_INPUT
        return capsys.readouterr().err

    return refusal


@pytest.mark.parametrize(
    "line",
    [
        *(f"{command} name=@" for command in ("run", "compare", "check", "bench")),
        *(f"{command} out=@" for command in ("run", "compare", "check", "bench")),
        *(f"run {key}=@" for key in ("data.path", "experiment", "layout", "resume")),
        *("check model.torch=@.py:build", "check model.tf=@.keras", "check loss.tf=@/a.py:build"),
        *("compare parity.baseline=@", "compare RUN @", "export @", "export RUN out=@"),
    ],
)
def test_a_long_name_is_bad_input_and_leaves_nothing(refusal, tmp_path, line):
    said = refusal(*(word.replace("@", LONG).replace("RUN", str(RUN)) for word in line.split()))
    assert "too long" in said
    assert len(said.splitlines()) == 1
    assert not list(tmp_path.iterdir())


def test_a_file_called_runs_is_bad_input(refusal, tmp_path):
    (tmp_path / "runs").touch()
    assert "Choose another out" in refusal("run")
