"""Rounds and formats numbers of bytes."""

MIB, GIB = 1 << 20, 1 << 30


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def format_size(nbytes: float) -> str:
    for unit, size in (("GiB", GIB), ("MiB", MIB), ("KiB", 1 << 10)):
        if nbytes >= size:
            return f"{nbytes / size:,.2f} {unit}"
    return f"{nbytes:.0f} B"
