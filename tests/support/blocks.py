"""Blocks that ggml's quantiser made from one [8, 512] matrix: see tests/data/make_ggml_blocks.py."""

import base64
import json
from functools import cache
from pathlib import Path

import numpy as np

ROWS, COLUMNS = 8, 512


@cache
def _entries():
    return json.loads((Path(__file__).parents[1] / "data" / "ggml_blocks.json").read_text())


def stored(name, dtype=np.uint8):
    return np.frombuffer(base64.b64decode(_entries()[name]), dtype).copy()


def ggml_blocks(type_name):
    """Returns uint8 [8, row_bytes] of a quantised type."""
    return stored(type_name).reshape(ROWS, -1)


def source_weights():
    """float32 [8, 512]: what was quantised."""
    return stored("source", np.float32).reshape(ROWS, COLUMNS)
