"""What a user may ask of the memory plan."""

import re
from collections.abc import Hashable
from dataclasses import dataclass
from numbers import Integral

from strata_core.experts.budget import Budget, parse_budget
from strata_core.util.errors import InputError, quoted, spelt

MIN_CHUNK = 8  # a decode step's inputs then fit too
KV_TYPES = ("f16", "int8")
_PREFILL = re.compile(r"(auto)|(auto:)?(\d{1,9})", re.ASCII)


@dataclass(frozen=True)
class Request:
    expert_cache: Budget
    host_cache: Budget
    ssd_streaming: bool | None  # None leaves it to the size of the RAM
    chunk: int  # most tokens of a prefill at a time; 0 leaves it to the tables
    chunk_may_yield: bool  # whether it may shrink to leave more for an automatic cache
    kv: str = KV_TYPES[0]  # the type of the KV cache
    parallel: int = 0  # the sequences that decode together; 0 leaves it to the plan
    conversation_bytes: int | None = None  # for the pages of idle sequences; None leaves it to the size of the RAM


def parse_request(
    expert_cache: str | int = "auto",
    prefill: str | int = "auto",
    ssd_streaming: bool | None = None,
    host_cache: str | int = "auto",
    kv: str = KV_TYPES[0],
) -> Request:
    match = _PREFILL.fullmatch(spelt(prefill).lower()) if isinstance(prefill, str | Integral) else None
    if not match or int(match[3] or MIN_CHUNK) < MIN_CHUNK:
        raise InputError(f"prefill must be auto, N or auto:N, for {MIN_CHUNK} tokens or more, not {quoted(prefill)}")
    if not isinstance(ssd_streaming, Hashable) or ssd_streaming not in (None, True, False):
        raise InputError(f"ssd_streaming must be True, False or None, not {quoted(ssd_streaming)}")
    if not isinstance(kv, str) or kv not in KV_TYPES:
        raise InputError(f"kv must be {' or '.join(KV_TYPES)}, not {quoted(kv)}")
    host = parse_budget(host_cache, "host cache")
    if host.unit != "auto":
        if ssd_streaming is not None and not ssd_streaming:
            raise InputError("a host cache is part of SSD streaming, which was turned off")
        ssd_streaming = True
    return Request(parse_budget(expert_cache), host, ssd_streaming, int(match[3] or 0), bool(match[1] or match[2]), kv)
