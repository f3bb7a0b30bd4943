import shutil

import pytest

from tests.fixtures.ffcb931.cases import RECORDED_IN
from tests.release.recorded import FIXTURES


@pytest.fixture
def released(tmp_path, monkeypatch):
    """A copy of the release's folders, as the working directory, with their paths pointed at it."""
    copy = shutil.copytree(FIXTURES, tmp_path / "released")
    for file in (*copy.rglob("config.yaml"), *copy.rglob("result.json")):
        file.write_text(file.read_text().replace(RECORDED_IN, str(copy)))
    monkeypatch.chdir(copy)
    return copy
