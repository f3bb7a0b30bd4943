"""Telling the settings on a command line from the folders."""

from twinrun.shared.config.command_line import CommandLine

LONG = "n" * 300


def test_a_long_value_is_no_folder():
    parsed = CommandLine.parse([f"model.args.text={LONG}"], takes_folders=True)
    assert parsed == CommandLine({"model.args.text": LONG}, [])


def test_a_folder_named_like_a_setting_is_one_only_where_folders_are_taken(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "seed=1").mkdir()
    assert CommandLine.parse(["seed=1"]) == CommandLine({"seed": "1"}, [])
    assert CommandLine.parse(["seed=1"], takes_folders=True) == CommandLine({}, [folder])
