"""Writes the i-quants' codebooks, as the `gguf` package has them, into a C++ header."""

import numpy as np


def header() -> str:
    """The text of `codebooks.h`. An entry is 4 or 8 signed bytes, held as one integer."""
    from gguf import quants

    lines = ["// Generated from the gguf package.", "#pragma once", "#include <cstdint>", "namespace strata {"]
    for name in ("IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"):
        kind = getattr(quants, name)
        kind.init_grid()
        entries, width = kind.grid_shape
        words = kind.grid.astype(np.int8).reshape(entries, width).view(f"<u{width}").ravel()
        lines.append(f"STRATA_TABLE uint{8 * width}_t kCodebook{name}[{entries}] = {{{','.join(map(hex, words))}}};")
    for name in ("IQ4_NL", "MXFP4"):
        low, high = np.array(getattr(quants, name).kvalues, np.int8).view("<u8")
        lines.append(f"constexpr uint64_t kLevels{name}Low = {low:#x}, kLevels{name}High = {high:#x};")
    return "\n".join([*lines, "}", ""])
