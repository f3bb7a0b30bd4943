import json
import math

import pytest

from tests.support import ROOT
from twinrun.shared.errors import InputError
from twinrun.shared.model.description import Description
from twinrun.shared.model.info import ModelInfo
from twinrun.shared.model.recipe import LossSpec, OptimizerSpec, Recipe, Unexecuted
from twinrun.shared.records import from_json, load_record, save_record, to_json

RELEASED = ROOT / "tests/fixtures/format-1/run/model.json"


def test_a_released_description_loads_with_tuples_for_its_shapes():
    layer = load_record(Description, RELEASED).layers[0]
    stored = json.loads(RELEASED.read_text())["layers"][0]
    assert layer.shapes == {role: tuple(shape) for role, shape in stored["shapes"].items()}
    assert layer.settings == stored["settings"]
    assert layer.input.sources == tuple(stored["input"]["sources"])


def test_a_nested_record_survives_a_file_with_its_infinities(tmp_path):
    options = {"clipnorm": math.inf, "nesterov": True}
    recipe = Recipe(
        sources={"optimizer": "model"},
        unexecuted=[Unexecuted("train_step", "Remove it.", ["loss"])],
        optimizer_spec=OptimizerSpec(name="sgd", options=options, rates=[math.inf], undecayed=[]),
        loss_specs=[LossSpec(name="huber", delta=0.1)],
    )
    info = ModelInfo(description=load_record(Description, RELEASED), recipe=recipe, untrained=[])
    save_record(tmp_path / "info.json", info)
    assert load_record(ModelInfo, tmp_path / "info.json") == info


def test_a_wrong_field_is_named():
    stored = to_json(load_record(Description, RELEASED))
    stored["layers"][0]["shapes"] = 1
    with pytest.raises(InputError, match=r"^model\.json .* layers\.0\.shapes: .*, not int\.$"):
        from_json(Description, stored, "model.json")
