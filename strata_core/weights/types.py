"""The formats in which GGUF stores weights. A row is a whole number of blocks."""

from dataclasses import dataclass
from enum import Enum

from strata_core.util.errors import InputError, quoted


@dataclass(frozen=True, eq=False)
class QuantType:
    """A GGUF weight type and the size of its blocks. Each has one instance, so types compare by identity."""

    name: str
    id: int  # the number that stands for it in a file
    block_weights: int
    block_bytes: int

    @property
    def is_float(self) -> bool:
        return self.name in ("F32", "F16", "BF16")

    def row_bytes(self, columns: int) -> int:
        if columns % self.block_weights:
            raise InputError(
                f"a row of {columns} weights is no multiple of {self.name}'s block of {self.block_weights}"
            )
        return columns // self.block_weights * self.block_bytes


# The types that the kernels decode.
TYPES: dict[str, QuantType] = {
    type.name: type
    for type in (
        QuantType("F32", 0, 1, 4),
        QuantType("F16", 1, 1, 2),
        QuantType("BF16", 30, 1, 2),
        QuantType("Q4_0", 2, 32, 18),
        QuantType("Q4_1", 3, 32, 20),
        QuantType("Q5_0", 6, 32, 22),
        QuantType("Q5_1", 7, 32, 24),
        QuantType("Q8_0", 8, 32, 34),
        QuantType("Q2_K", 10, 256, 84),
        QuantType("Q3_K", 11, 256, 110),
        QuantType("Q4_K", 12, 256, 144),
        QuantType("Q5_K", 13, 256, 176),
        QuantType("Q6_K", 14, 256, 210),
        QuantType("IQ1_S", 19, 256, 50),
        QuantType("IQ1_M", 29, 256, 56),
        QuantType("IQ2_XXS", 16, 256, 66),
        QuantType("IQ2_XS", 17, 256, 74),
        QuantType("IQ2_S", 22, 256, 82),
        QuantType("IQ3_XXS", 18, 256, 98),
        QuantType("IQ3_S", 21, 256, 110),
        QuantType("IQ4_NL", 20, 32, 18),
        QuantType("IQ4_XS", 23, 256, 136),
        QuantType("MXFP4", 39, 32, 17),
        QuantType("NVFP4", 40, 64, 36),
        QuantType("TQ1_0", 34, 256, 54),
        QuantType("TQ2_0", 35, 256, 66),
        QuantType("Q2_0", 42, 64, 18),
    )
}

# This adds the types that no kernel decodes, so that an error can name them and their tensors can be measured.
KNOWN_BY_ID: dict[int, QuantType] = {
    type.id: type
    for type in (
        *TYPES.values(),
        QuantType("Q8_K", 15, 256, 292),
        QuantType("I8", 24, 1, 1),
        QuantType("I16", 25, 1, 2),
        QuantType("I32", 26, 1, 4),
        QuantType("I64", 27, 1, 8),
        QuantType("F64", 28, 1, 8),
        QuantType("Q1_0", 41, 128, 18),
    )
}


def quant_type(name: str | Enum | QuantType) -> QuantType:
    """Looks a type up by its name, in either case, or by its member of `gguf.GGMLQuantizationType`."""
    key = name.name if isinstance(name, Enum | QuantType) else name
    if not isinstance(key, str) or key.upper() not in TYPES:
        raise InputError(f"the quant type {quoted(key)} is not supported; choose from {', '.join(TYPES)}")
    return TYPES[key.upper()]
