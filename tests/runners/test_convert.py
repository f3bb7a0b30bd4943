"""`twinrun convert`: the file that it writes, and the ports for which it must write none."""

import subprocess
import sys

import numpy as np
import pytest

from runners.verdicts import STATUS
from tests.support import PORTS, factory, result_in
from twinrun import ConvertResult
from twinrun.shared.errors import InputError

_SAVE = """
import numpy, sys, trained_keras
model = trained_keras.table()
model.save(sys.argv[1] + "/table.keras")
x = numpy.random.default_rng(1).normal(size=(20, 3))
numpy.savez(sys.argv[1] + "/x.npz", x=x)
numpy.save(sys.argv[1] + "/expected.npy", model(x))
"""


def pair(reference, candidate):
    return (
        factory("model.tf", "trained_keras", reference),
        factory("model.torch", "trained_torch", candidate),
    )


@pytest.fixture
def convert(warm, tmp_path):
    def run(*arguments):
        out = tmp_path / "out"
        status = warm.command("convert", *arguments, f"out={out}")
        result = ConvertResult(out, result_in(out))
        assert status == STATUS[result.verdict]
        assert (out / "state_dict.pt").exists() == bool(result)
        return result

    return run


def loaded(result):
    import torch

    return torch.load(result.state_dict, weights_only=True)


def test_a_saved_models_file_predicts_in_plain_pytorch(convert, tmp_path):
    import torch

    from tests.ports.trained_torch import Table

    subprocess.run([sys.executable, "-B", "-c", _SAVE, tmp_path], cwd=PORTS, check=True)
    keys = f"model.tf={tmp_path}/table.keras", f"data.path={tmp_path}/x.npz"
    result = convert(*pair("table", "Table"), *keys)
    result.assert_parity()
    model = Table().eval()
    model.load_state_dict(loaded(result))
    predicted = model(torch.tensor(np.load(tmp_path / "x.npz")["x"], dtype=torch.float32))
    np.testing.assert_allclose(predicted.detach(), np.load(tmp_path / "expected.npy"), atol=1e-5)
    assert result.details["left_as_built"] == ["unused"]
    assert "made up" not in result.summary


def test_what_matters_only_in_training_stops_nothing(convert):
    result = convert(*pair("images", "in_double"))
    assert [each["precision"] for each in result.details["agreements"]] == ["float64", "float32"]
    assert {str(each.dtype) for each in loaded(result).values()} == {"torch.float64", "torch.int64"}
    for said in ("made up", "ends in a softmax", "model = in_double().eval()", "load_state_dict("):
        assert said in result.summary


@pytest.mark.parametrize(
    ("reference", "candidate", "kinds"),
    [
        ("images", "two_faults", {"batchnorm_epsilon", "padding"}),
        ("untrained", "capped", {"activation"}),
        ("images", "in_bfloat16", {"precision"}),
        ("images", "drops_in_evaluation", {"dropout_in_evaluation"}),
        ("table", "table_without_buffers", {"state"}),
        ("table", "Squashed", {"activation"}),
        ("several", "WrongSecondOutput", {"scale"}),
        ("tied", "untied", {"tied_weights"}),
    ],
)
def test_a_wrong_port_gets_its_causes_and_no_file(convert, reference, candidate, kinds):
    result = convert(*pair(reference, candidate))
    assert result.verdict == "fail"
    assert kinds <= {each["kind"] for each in result.details["divergence"]["causes"]}


def test_noise_is_shared_and_float32_alone_is_warned_of(convert):
    result = convert(*pair("noisy_in_float32", "Noisy"))
    result.assert_parity()
    assert [each["precision"] for each in result.details["agreements"]] == ["float32"]
    assert "Only float32 was compared" in result.warnings[0]


def test_saturated_outputs_prove_nothing(convert):
    result = convert(*pair("saturated", "images"))
    assert (result.verdict, result.state_dict) == ("inconclusive", None)
    assert (result.folder / "state_dict.unproven.pt").exists()


def test_a_file_is_never_overwritten_unasked_nor_lost_to_bad_input(convert, tmp_path):
    file = tmp_path / "out" / "state_dict.pt"
    file.parent.mkdir()
    file.write_text("mine")
    with pytest.raises(InputError, match="twinrun did not write it"):
        convert(*pair("tied", "tied"), "overwrite=true")
    file.unlink()
    assert convert(*pair("tied", "tied"))
    before = file.read_bytes()
    with pytest.raises(InputError, match="overwrite=true"):
        convert(*pair("tied", "tied"))
    with pytest.raises(InputError, match="no partner"):
        convert(*pair("table", "Table"), "model.torch=torch.nn:Identity", "overwrite=true")
    assert file.read_bytes() == before
    assert convert(*pair("tied", "untied"), "overwrite=true").verdict == "fail"
