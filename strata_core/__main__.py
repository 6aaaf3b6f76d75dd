"""The `strata` command, which is also `python -m strata_core`."""

import sys


def main() -> int:
    try:
        from strata_core.cli.main import main as run  # Ctrl-C may come while it is imported
    except KeyboardInterrupt:
        return 130
    return run()


if __name__ == "__main__":
    sys.exit(main())
