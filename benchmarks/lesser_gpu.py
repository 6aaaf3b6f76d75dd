"""Run the `strata` command on a Hopper GPU that lacks something, as other cards do."""

import argparse
import runpy
import sys
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

from strata_core.cli.main import main as strata
from strata_core.runtime.memory import Memory
from strata_core.runtime.registry import open_backend
from strata_core.util.sizes import GIB

OLDER_CARD = Path(__file__).parents[1] / "tests" / "support" / "older_card.py"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--card", choices=["sm_75", "sm_86", "sm_89"], help="use its code, table and shared memory")
    parser.add_argument("--free", type=float, metavar="GIB", help="leave only this much VRAM free")
    parser.add_argument("--refuse-mapping", action="store_true", help="the driver registers no read-only mapping")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="such as: bench MODEL")
    arguments = parser.parse_args()
    with ExitStack() as stack:
        if arguments.card:
            runpy.run_path(str(OLDER_CARD))["show_as"](arguments.card)
        if arguments.free:
            memory = stack.enter_context(open_backend("cuda")).memory
            memory.allocate(memory.free_bytes() - int(arguments.free * GIB), "ballast")
        if arguments.refuse_mapping:
            stack.enter_context(mock.patch.object(Memory, "_register", return_value=0))
        return strata(arguments.command)


if __name__ == "__main__":
    sys.exit(main())
