"""The value of `script.tf` or `script.torch`: what is typed after `python`."""

import os
import re
import shlex
from dataclasses import dataclass
from pathlib import Path

from twinrun.shared.config.schema import Config, ModelConfig, Side
from twinrun.shared.errors import InputError

AS_FACTORY = ":__main__"
"""As the end of `model.tf`, it stands for the model that a script calls `fit` on."""
_IMPORT = re.compile(r"(?m)^\s*(?:from|import)\s+([\w.]+)")


@dataclass(frozen=True)
class Script:
    """A file, or a module as after `python -m`, and its arguments."""

    target: str
    arguments: list[str]
    is_module: bool = False

    @classmethod
    def parse(cls, key: str, text: str, folder: Path = Path()) -> "Script":
        """A file's path is taken as relative to `folder`."""
        try:
            # Path.is_file raises for a text that is longer than a file's name may be.
            words = [text] if os.path.isfile(folder / text) else shlex.split(text)  # noqa: PTH113
        except ValueError as error:
            raise InputError(f"Cannot read {key}={text}: {error}. Quote as in a shell.") from None
        words = words[1:] if words[:1] == ["-u"] else words
        if words[:1] == ["-m"] and words[1:]:
            return cls(words[1], words[2:], is_module=True)
        if not words or words[0].startswith("-") or re.fullmatch(r"python[\d.]*", words[0]):
            raise InputError(
                f"{key}={text} names no script. Give what you type after python, such as "
                f'{key}="train.py --epochs 5".'
            )
        return cls(os.path.normpath(folder / os.path.expanduser(words[0])), words[1:])  # noqa: PTH111

    @classmethod
    def of(cls, config: Config, side: Side) -> "Script":
        return cls.parse(f"script.{side}", config.script.on(side) or "")

    @classmethod
    def of_factory(cls, model: ModelConfig) -> "Script":
        """The script that `model.tf=FILE.py:__main__` names, with `model.args.argv`."""
        target = str(model.tf).removesuffix(AS_FACTORY)
        arguments = [str(each) for each in model.args.get("argv", ())]
        return cls(target, arguments, is_module=not target.endswith(".py"))

    def __str__(self) -> str:
        return shlex.join([*["-m"] * self.is_module, self.target, *self.arguments])

    @property
    def name(self) -> str:
        return self.target if self.is_module else Path(self.target).name

    @property
    def folder(self) -> Path:
        """What Python puts first on its import path."""
        return Path.cwd() if self.is_module else Path(self.target).resolve().parent

    def source(self) -> str:
        """Its code, with that of the neighbours that it imports."""
        waiting = self._files_of(self.target) if self.is_module else [Path(self.target)]
        texts: dict[Path, str] = {}
        while waiting:
            if (file := waiting.pop()) not in texts and file.is_file():
                texts[file] = file.read_text("utf-8-sig", errors="replace")
                waiting += [
                    f for name in _IMPORT.findall(texts[file]) for f in self._files_of(name)
                ]
        return "\n".join(texts.values())

    def _files_of(self, module: str) -> list[Path]:
        path = self.folder.joinpath(*module.split("."))
        return [Path(f"{path}.py"), path / "__init__.py", path / "__main__.py"]
