"""Memory that checks every access, and the instructions that make them."""

import re
from bisect import bisect_right, insort

import numpy as np

from .wave import TYPES, WORD, signed


class MemoryFault(Exception):
    pass


class AddressSpace:
    """Arrays of bytes at addresses. An access must lie wholly within one, and a store within one that is writable."""

    def __init__(self, name):
        self._name, self._starts, self._arrays = name, [], {}

    def map(self, address, array):
        insort(self._starts, address)
        self._arrays[address] = array

    def unmap(self, address):
        del self._arrays[address]
        self._starts.remove(address)

    def find(self, address, nbytes):
        """The bytes themselves, or None if they are not all in one array."""
        if index := bisect_right(self._starts, address):
            start = self._starts[index - 1]
            if address + nbytes <= start + len(self._arrays[start]):
                return self._arrays[start][address - start :][:nbytes]
        return None

    def span(self, address, nbytes, writing=False):
        found = self.find(address, nbytes)
        if found is None or (writing and not found.flags.writeable):
            action = "store" if writing else "load"
            raise MemoryFault(f"a {action} of {nbytes} bytes at {address:#x} is out of bounds in {self._name}")
        return found

    def gather(self, addresses, nbytes):
        """Returns the bytes as [len(addresses), nbytes]."""
        low = int(addresses.min())
        if (whole := self.find(low, int(addresses.max()) - low + nbytes)) is not None:
            return whole[(addresses - low)[:, None] + np.arange(nbytes)]
        return np.array([self.span(address, nbytes) for address in addresses.tolist()])

    def scatter(self, addresses, rows):
        for address, row in zip(addresses.tolist(), rows, strict=True):
            self.span(address, len(row), writing=True)[:] = row


SCRATCH_STRIDE = 1 << 33  # between the private memories of lanes, so that no offset reaches a neighbour's

_ATOMICS = {"add": np.add, "sub": np.subtract, "min": np.minimum, "max": np.maximum}
_ATOMICS |= {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}


def _addresses(wave, space, address, base, offset):
    """The address space, and an address in it for each active lane."""
    if space == "flat" or (space == "global" and base.file == "off"):  # a flat address into LDS or scratch faults
        return wave.memory, wave.vector(address, TYPES["i64"])[wave.active] + offset
    lanes = np.full(32, offset) + (0 if address.file == "off" else wave.vector(address))
    if space == "global":
        return wave.memory, lanes[wave.active] + wave.scalar(base, 8)
    if space == "ds":
        return wave.local, lanes[wave.active] & WORD
    lanes = lanes + (0 if base.file == "off" else wave.scalar(base)) & WORD
    return wave.scratch, (lanes + np.arange(32) * SCRATCH_STRIDE)[wave.active]


def _load(wave, memory, addresses, register, kind, nbytes, half):
    rows = memory.gather(addresses, nbytes)
    words = rows.view(f"{'i' if kind == 'i' else 'u'}{min(nbytes, 4)}").astype(np.uint32)
    if half:  # the other half of the register is kept
        shift = 16 if half.endswith("hi_") else 0
        words = (words & 0xFFFF) << shift | wave.v[register, wave.active, None] & (0xFFFF0000 >> shift)
    wave.v[register : register + words.shape[1], wave.active] = words.T


def _store(wave, memory, addresses, register, kind, nbytes, half):
    words = np.ascontiguousarray(wave.v[register : register + (nbytes + 3) // 4, wave.active].T)
    memory.scatter(addresses, words.view(np.uint8)[:, 2 if half else 0 :][:, :nbytes])


def _transfer(instruction, space, direction, pair, half, kind, bits):
    operands, modifiers, nbytes = instruction.operands, instruction.modifiers, int(bits) // 8
    instruction.allow(*(("offset0", "offset1") if pair else ("offset",)))
    address, data = (operands[1], operands[:1]) if direction == "load" else (operands[0], operands[1:])
    registers, offsets = [data[0].value], [modifiers.get("offset", 0)]
    if pair:
        registers.append(data[0].value + nbytes // 4 if direction == "load" else data[1].value)
        offsets = [modifiers.get(f"offset{i}", 0) * nbytes * (64 if "stride64" in pair else 1) for i in range(2)]
    move = _load if direction == "load" else _store

    def run(wave):
        if wave.active.any():
            places = [_addresses(wave, space, address, operands[-1], offset) for offset in offsets]
            for place, register in zip(places, registers, strict=True):
                move(wave, *place, register, kind, nbytes, half)

    return run


def _local_atomic(instruction, combine, returns, dtype):
    instruction.allow("offset")
    address, data = instruction.operands[-2:]

    def run(wave):
        memory, addresses = _addresses(wave, "ds", address, None, instruction.modifiers.get("offset", 0))
        before, values = np.zeros(32, dtype), wave.vector(data, dtype)
        for lane, at in zip(np.flatnonzero(wave.active), addresses.tolist(), strict=True):
            cell = memory.span(at, dtype.itemsize, writing=True).view(dtype)
            before[lane], cell[0] = cell[0], combine(cell[0], values[lane])
        if returns:
            wave.set_vector(instruction.operands[0], before)

    return run


def _backward_permute(instruction):
    instruction.allow("offset")
    (target, address, data), offset = instruction.operands, instruction.modifiers.get("offset", 0)

    def run(wave):
        offered = np.where(wave.active, wave.vector(data), 0)
        wave.set_vector(target, offered[(wave.vector(address) + offset) // 4 % 32])

    return run


def _scalar_load(instruction):
    instruction.allow("offset")
    (target, base, offset), immediate = instruction.operands, instruction.modifiers.get("offset", 0)

    def run(wave):
        address = wave.scalar(base, 8) + (wave.scalar(offset) if offset.file == "s" else signed(offset.value))
        wave.set_scalar(target, int.from_bytes(wave.memory.span(address + immediate & ~3, 4 * target.words), "little"))

    return run


def translate(instruction):
    opcode = re.sub(r"(_[iu]\d+)_(d16(_hi)?)$|(_b\d+)_(d16_hi)$", r"_\2\5\1\4", instruction.opcode)  # as global's
    transfer = r"(global|flat|ds|scratch)_(load|store)_(2addr_(?:stride64_)?)?(d16_(?:hi_)?)?([biu])(\d+)"
    if match := re.fullmatch(transfer, opcode):
        return _transfer(instruction, *match.groups())
    if match := re.fullmatch(rf"ds_({'|'.join(_ATOMICS)})(_rtn)?_([biu](?:32|64))", opcode):
        return _local_atomic(instruction, _ATOMICS[match[1]], match[2], TYPES[match[3]])
    if opcode == "ds_bpermute_b32":
        return _backward_permute(instruction)
    if re.fullmatch(r"s_load_b\d+", opcode):
        return _scalar_load(instruction)
    raise NotImplementedError(instruction.opcode)
