"""A real worker that stays alive between jobs, so that a test need not import a framework anew."""

import sys
from pathlib import Path

from runners.worker import work
from shared.slot import Slot

for line in sys.stdin:
    work(Path(line.strip()), Slot())
    print("done", flush=True)
