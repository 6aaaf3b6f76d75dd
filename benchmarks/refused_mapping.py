"""Run the `strata` command as on a driver that refuses to register a read-only mapping.

usage: python benchmarks/refused_mapping.py bench MODEL ...
"""

import sys
from unittest import mock

from strata_core.cli.main import main
from strata_core.runtime.memory import Memory

if __name__ == "__main__":
    with mock.patch.object(Memory, "_register", return_value=0):
        sys.exit(main())
