"""The `twinrun` command."""

import difflib
import runpy
import sys
from importlib import metadata

from twinrun.shared.errors import ExitStatus

COMMANDS = {
    "run": "train on one framework",
    "compare": "train on several in one layout, and set accuracy and speed side by side",
    "check": "compare training step by step; locate and explain a difference",
    "bench": "measure throughput and scaling",
    "port": "write a Keras model as PyTorch code, and prove that it trains alike",
    "convert": "write a Keras model's weights for your PyTorch module, and prove its predictions",
    "export": "save a trained run for plain Keras and PyTorch",
    "doctor": "what works in this environment, and the fix for what does not",
    "install_horovod": "build Horovod against the installed frameworks",
}
USAGE = "\n".join(
    [
        "usage: twinrun COMMAND [key=value ...]\n",
        *(f"  {name:<16} {summary}" for name, summary in COMMANDS.items()),
        "\nExample: twinrun compare layout.workers=2. Each command has its own --help.",
    ]
)


def main() -> int:
    name = sys.argv.pop(1) if sys.argv[1:] else "--help"
    if name in ("-h", "--help", "help"):
        print(USAGE)
        return ExitStatus.OK
    if name == "--version":
        print(f"twinrun {metadata.version('twinrun')}")
        return ExitStatus.OK
    if name not in COMMANDS:
        near = difflib.get_close_matches(name, COMMANDS, n=1)
        hint = f"Did you mean {near[0]}?" if near else f"The commands are {', '.join(COMMANDS)}."
        print(f"error: Unknown command {name}. {hint}", file=sys.stderr)
        return ExitStatus.BAD_INPUT
    # As `python -m runners.NAME` does. The module exits with the command's status.
    runpy.run_module(f"runners.{name}", run_name="__main__", alter_sys=True)
    return ExitStatus.OK


if __name__ == "__main__":
    sys.exit(main())
