"""Whether the user chose the data, or only inherited the default experiment's."""

from dataclasses import replace

from twinrun.shared.config.command_line import CommandLine
from twinrun.shared.config.loading import built_in, load
from twinrun.shared.config.schema import Config, DataConfig
from twinrun.shared.files import expanded


def names_no_data(config: Config) -> bool:
    return not (config.data.name or config.data.path or config.data.load)


def has_default_data(config: Config, command_line: CommandLine) -> bool:
    """Whether the data is the default experiment's, and the user has not asked for it by name."""
    settings = {key.strip().lower(): value for key, value in command_line.settings.items()}
    if config.data != load([]).data or any(key.partition(".")[0] == "data" for key in settings):
        return False
    experiment = settings.get("experiment", "quickstart")
    if experiment in built_in("experiment"):
        return experiment == "quickstart"
    return str(config.data.name).encode() not in expanded(experiment).read_bytes()


def without_data(config: Config) -> Config:
    return replace(config, data=DataConfig())
