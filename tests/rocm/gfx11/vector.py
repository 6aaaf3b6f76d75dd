"""The vector unit: where each kind of instruction takes its operands from, and where its results go."""

import re

import numpy as np

from .arithmetic import fma, look_up, relation
from .syntax import EXEC, NULL, VCC, scalar_register
from .wave import LANES, TYPES, WORD, lanes_of, mask_of

_DPP = ("quad_perm", "row_xmask", "row_mask", "bank_mask", "bound_ctrl")


def _dpp_sources(modifiers):
    """The lane from which each lane takes its first operand, or None if that is its own."""
    if "row_mask" not in modifiers:
        return None
    if (modifiers["row_mask"], modifiers["bank_mask"], modifiers.get("bound_ctrl")) != (15, 15, 1):
        raise NotImplementedError(f"DPP with {modifiers}")
    if "quad_perm" in modifiers:
        return LANES // 4 * 4 + np.array(modifiers["quad_perm"])[LANES % 4]
    return LANES ^ modifiers["row_xmask"]


def _reader(operands, types, modifiers):
    partners = _dpp_sources(modifiers)

    def read(wave):
        values = [wave.vector(operand, dtype) for operand, dtype in zip(operands, types, strict=True)]
        if partners is not None:  # an inactive lane gives zero
            values[0] = np.where(wave.active, values[0], 0)[partners]
        return values

    return read


def lanewise(name, operands, modifiers):
    """Gives a function of a wave that returns the value for operands[0]."""
    target, *sources = operands
    if name.startswith("fmac_"):
        sources.append(target)
    if name.startswith(("mad_u64", "mad_i64")) and sources.pop(0) != scalar_register(NULL):
        raise NotImplementedError(f"the carry of v_{name}")
    function, result, types = look_up(name, len(sources))
    read = _reader(sources, types, modifiers)
    return lambda wave: function(*read(wave)).astype(result)


def _select(operands, modifiers):
    read, mask = _reader(operands[1:3], [TYPES["u32"]] * 2, modifiers), (*operands, scalar_register(VCC))[3]
    return lambda wave: np.where(lanes_of(wave.scalar(mask)), *reversed(read(wave)))


def _with_carry(name, operands, modifiers):
    read = _reader(operands[2:4], [TYPES["u32"]] * 2, modifiers)

    def compute(wave):
        a, b = (value.astype(np.int64) for value in read(wave))
        carry = lanes_of(wave.scalar(operands[4])) if "_ci_" in name else 0
        exact = a + b + carry if name.startswith("add") else (b - a if "rev" in name else a - b) - carry
        wave.set_scalar(operands[1], mask_of(exact != exact & WORD) & wave.s[EXEC])
        return exact.astype(np.uint32)

    return compute


def _dot4(operands, modifiers):
    """neg_lo says which of the two operands are signed."""
    types = [np.int8 if is_signed else np.uint8 for is_signed in modifiers.get("neg_lo", [0, 0])]

    def compute(wave):
        a, b = (wave.vector(operands[1 + i]).view(types[i]).astype(np.int32) for i in range(2))
        return (a * b).reshape(32, 4).sum(axis=1, dtype=np.int32) + wave.vector(operands[3], TYPES["i32"])

    return compute


def _mixed_fma(name, operands, modifiers):
    """op_sel_hi says which operands are float16, and op_sel which half of the register holds them."""
    is_half, is_high = (modifiers.get(key, [0, 0, 0]) for key in ("op_sel_hi", "op_sel"))

    def read(wave, i):
        operand = operands[1 + i]
        if not (is_half[i] and is_high[i]):
            return wave.vector(operand, TYPES["f16" if is_half[i] else "f32"]).astype(np.float32)
        return wave.vector(operand).view(np.float16)[1::2].astype(np.float32)  # its sign is the register's too

    def compute(wave):
        result = fma(*(read(wave, i) for i in range(3)))
        if name == "fma_mixhi_f16":
            return wave.vector(operands[0]) & 0xFFFF | result.astype("f2").view("u2").astype(np.uint32) << 16
        return result.astype(TYPES[name[-3:]])

    return compute


def _division_scale(operands):
    def compute(wave):
        wave.set_scalar(operands[1], 0)
        return wave.vector(operands[2]).copy()

    return compute


def _computation(instruction):
    name, operands, modifiers = instruction.opcode.removeprefix("v_"), instruction.operands, instruction.modifiers
    if name == "dot4_i32_iu8":
        instruction.allow("neg_lo")
        return _dot4(operands, modifiers)
    if name.startswith("fma_mix"):
        instruction.allow("op_sel", "op_sel_hi")
        return _mixed_fma(name, operands, modifiers)
    instruction.allow(*_DPP)
    if name == "cndmask_b32":
        return _select(operands, modifiers)
    if name == "div_scale_f32":
        return _division_scale(operands)
    if re.fullmatch(r"(add|sub|subrev)_co(_ci)?_u32", name):
        return _with_carry(name, operands, modifiers)
    return lanewise(name, operands, modifiers)


def _comparison(instruction):
    instruction.allow(*_DPP)
    _, kind, name, suffix = instruction.opcode.split("_")
    target, holds = scalar_register(EXEC) if kind == "cmpx" else instruction.operands[0], relation(name)
    types = TYPES[suffix], TYPES["u32" if name == "class" else suffix]
    read = _reader(instruction.operands[-2:], types, instruction.modifiers)
    return lambda wave: wave.set_scalar(target, mask_of(holds(*read(wave))) & wave.s[EXEC])


def _single_lane(instruction):
    """These reach their lane whether or not it is active."""
    instruction.allow()
    target, source, *chosen = instruction.operands

    def run(wave):
        lane = wave.scalar(chosen[0]) % 32 if chosen else wave.active.argmax()
        if target.file == "v":
            wave.v[target.value, lane] = wave.scalar(source)
        else:
            wave.set_scalar(target, int(wave.vector(source)[lane]))

    return run


def _wmma(instruction):
    """Lane n holds line n % 16 of each factor. Sum i of lane n is at row 2i + n / 16 and column n % 16."""
    target, *factors, addend = instruction.operands
    element = instruction.opcode.rpartition("_")[2]
    if element == "iu8":
        instruction.allow("neg_lo")
        types = [np.int8 if is_signed else np.uint8 for is_signed in instruction.modifiers.get("neg_lo", [0, 0])]
    else:
        instruction.allow()
        types = [{"bf16": np.uint16, "f16": np.float16}[element]] * 2
    sum_type = np.int32 if element == "iu8" else np.float32

    def lines(wave, operand, kind):
        words = np.ascontiguousarray(wave.v[operand.value :][: 4 * np.dtype(kind).itemsize].T)
        if not (wave.active.all() and np.array_equal(words[:16], words[16:])):
            raise ValueError("WMMA needs a whole wave, with the same factors in both its halves")
        values = words[:16].view(kind)
        return ((values.astype(np.uint32) << 16).view(np.float32) if element == "bf16" else values).astype(np.float64)

    def run(wave):
        left, right = (lines(wave, factor, kind) for factor, kind in zip(factors, types, strict=False))
        earlier = wave.v[addend.value :][:8] if addend.file == "v" else wave.vector(addend)
        sums = np.einsum("rd,cd->rc", left, right).reshape(8, 32) + earlier.view(sum_type)
        wave.v[target.value :][:8] = sums.astype(sum_type).view(np.uint32)

    return run


def translate(*instructions):
    """One instruction, or the two of a dual issue, which both read before either writes."""
    first = instructions[0]
    if first.opcode.startswith("v_cmp"):
        return _comparison(first)
    if first.opcode.startswith("v_wmma"):
        return _wmma(first)
    if first.opcode in ("v_readfirstlane_b32", "v_readlane_b32", "v_writelane_b32"):
        return _single_lane(first)
    computations = [(instruction.operands[0], _computation(instruction)) for instruction in instructions]

    def run(wave):
        for target, values in [(target, compute(wave)) for target, compute in computations]:
            wave.set_vector(target, values)

    return run
