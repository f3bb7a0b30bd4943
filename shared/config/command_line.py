"""A command's arguments, parsed once and handed on."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from twinrun.shared.errors import InputError


@dataclass(frozen=True)
class CommandLine:
    """The `key=value` settings and the run folders that a command was given."""

    settings: dict[str, str]
    """Keys and values as typed. Where a key is repeated, the last value counts."""
    folders: list[Path]

    @classmethod
    def parse(cls, arguments: Iterable[str], *, takes_folders: bool = False) -> "CommandLine":
        settings = {}
        folders = []
        for argument in arguments:
            key, equals, value = argument.partition("=")
            # Path.is_dir raises for a key=value that is longer than a file's name may be.
            if takes_folders and (not equals or os.path.isdir(argument)):  # noqa: PTH112
                folders.append(Path(argument).absolute())
            elif equals and key and not key.startswith("-"):
                settings[key] = value
            else:
                raise InputError(f"Expected key=value, not {argument!r}. `--help` has examples.")
        return cls(settings, folders)
