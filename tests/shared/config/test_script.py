import pytest
from hypothesis import given
from hypothesis import strategies as st

from twinrun.shared.config.loading import load, to_yaml
from twinrun.shared.config.script import Script
from twinrun.shared.errors import InputError

WORDS = st.text(st.characters(codec="utf-8", exclude_categories=["Cc"]), max_size=12)


@given(st.lists(WORDS, max_size=4))
def test_arguments_reach_the_script_as_typed(arguments):
    script = Script("/my runs/train.py", arguments)
    assert Script.of(load([f"script.torch={script}"]), "torch") == script


def test_a_saved_config_names_the_same_script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = load(["script.torch=-u train.py --name '${a} b' -m 2"])
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "config.yaml").write_text(to_yaml(config))
    script = Script.of(load(["experiment=out/config.yaml"]), "torch")
    assert script == Script(str(tmp_path / "train.py"), ["--name", "${a} b", "-m", "2"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "latin-1"])
def test_a_neighbour_that_asks_for_keras_2_gets_it(tmp_path, encoding):
    (tmp_path / "my train.py").write_text("import compat  # Zoë\n", encoding, newline="\r\n")
    (tmp_path / "compat.py").write_text("import tf_keras\n", encoding)
    assert load([f"script.tf={tmp_path}/my train.py"]).model.keras == "2"


@pytest.mark.parametrize("text", ["'train.py", "--epochs 3", "python3 train.py", "-m"])
def test_what_is_no_command_line_is_refused(text):
    with pytest.raises(InputError, match=r"script\.tf"):
        load([f"script.tf={text}"])
