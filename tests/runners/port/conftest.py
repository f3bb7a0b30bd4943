import itertools
from pathlib import Path

import pytest

from runners.verdicts import STATUS
from tests.support import result_in

WRITTEN = Path(__file__).parents[2] / "ports" / "written"


@pytest.fixture
def port(warm, tmp_path):
    """Runs `port` on warm workers, for `module:factory` in ports/written. Gives its result."""
    numbers = itertools.count()

    def run(factory, *arguments):
        out = tmp_path / f"port-{next(numbers)}"
        module, _, name = factory.partition(":")
        model = factory if "=" in factory else f"model.tf={WRITTEN / module}.py:{name}"
        sizes = "train.batch_size=8", "train.max_steps=2"
        status = warm.command("port", model, *sizes, *arguments, f"out={out}")
        result = result_in(out)
        assert status == STATUS.get(result["verdict"], 2)
        return result | {"folder": out, "source": (out / "model.py").read_text()}

    return run
