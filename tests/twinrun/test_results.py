"""The result classes of the Python API."""

import pytest

import twinrun


@pytest.mark.parametrize("verdict", ["inconclusive", None])
def test_only_a_pass_passes(tmp_path, verdict):
    result = twinrun.CompareResult(tmp_path, {"verdict": verdict, "summary": "No verdict."})
    assert not result
    with pytest.raises(twinrun.ParityError):
        twinrun.assert_parity(result)
