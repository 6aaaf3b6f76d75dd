"""Every tunable, declared once. To add one, declare it here and give it a row in arch_defaults/generic.toml."""

import re
from dataclasses import dataclass

from strata_core.util.errors import InputError, quoted, spelt

PREFIX = "STRATA_"
AUTO = "auto"

Value = int | str  # A flag is 0 or 1.


@dataclass(frozen=True)
class Flag:
    def parse(self, text: str) -> Value | None:
        return {"1": 1, "true": 1, "on": 1, "0": 0, "false": 0, "off": 0}.get(text.lower())

    def __str__(self) -> str:
        return "0 or 1"


@dataclass(frozen=True)
class Integer:
    low: int
    high: int

    def parse(self, text: str) -> Value | None:
        if re.fullmatch(r"[+-]?[0-9]{1,18}", text) and self.low <= int(text) <= self.high:
            return int(text)
        return None

    def __str__(self) -> str:
        return f"an integer from {self.low} to {self.high}"


@dataclass(frozen=True)
class Choice:
    options: tuple[Value, ...]

    def parse(self, text: str) -> Value | None:
        return next((option for option in self.options if str(option) == text.lower()), None)

    def __str__(self) -> str:
        return f"{', '.join(map(str, self.options[:-1]))} or {self.options[-1]}"


@dataclass(frozen=True)
class Proportion:
    def parse(self, text: str) -> Value | None:
        if text.lower() == AUTO:
            return AUTO
        return f"{float(text):g}" if re.fullmatch(r"0*(1(\.0*)?|0\.?|\.[0-9]+)", text) else None

    def __str__(self) -> str:
        return f"{AUTO} or a number from 0 to 1"


@dataclass(frozen=True)
class Name:
    """The name of a kernel's implementation. Only the plugin knows which names exist, so it checks them."""

    def parse(self, text: str) -> Value | None:
        if text.lower() == AUTO:
            return AUTO
        return text if re.fullmatch(r"[\w.+-]{1,64}", text, re.ASCII) else None

    def __str__(self) -> str:
        return f"{AUTO} or an implementation's name"


@dataclass(frozen=True)
class Tunable:
    name: str
    accepts: Flag | Integer | Choice | Proportion | Name
    meaning: str

    @property
    def variable(self) -> str:
        return PREFIX + self.name

    def parse(self, given: object) -> Value:
        """Parses a value from TOML, the environment or Python. Each goes through its text, so one rule serves all."""
        value = None if given is None else self.accepts.parse(spelt(given))
        if value is None:
            raise InputError(f"{self.variable} must be {self.accepts}, not {quoted(given)}")
        return value


DECLARED = (
    Tunable(
        "CACHE_POLICY", Choice(("forecast", "lru")), "Evict experts by predicted use, or least recently used first."
    ),
    Tunable(
        "REGISTER_MAPPING",
        Flag(),
        "Let the device read the mapped file; 0 sends misses through the pinned ring buffer.",
    ),
    Tunable("CPU_SHARE", Proportion(), "Fraction of cache misses offloaded to the CPU. Only 0 repeats bit for bit."),
    Tunable("RING_MIB", Integer(1, 4096), "Size of the pinned ring buffer, in MiB."),
    Tunable("RING_THREADS", Integer(1, 64), "Host threads that fill the pinned ring buffer."),
    Tunable("PULL_BLOCKS", Integer(1, 256), "Thread blocks that fetch missed experts over PCIe."),
    Tunable("PROMPT_WAVE", Integer(1, 256), "Most missed experts in one batch of a staged prefill."),
    Tunable(
        "PROMPT_GUESS_MIB",
        Integer(0, 1024),
        "MiB of a layer's likely misses that a staged prefill prefetches before routing.",
    ),
    Tunable("PROMPT_CHUNK", Integer(8, 32768), "Largest prefill chunk that `--prefill auto` chooses, in tokens."),
    Tunable(
        "PREFILL_STREAM_MIN",
        Integer(0, 1 << 30),
        "From this many tokens, a prefill chunk fetches every missing expert without waiting for the router.",
    ),
    Tunable("PREFILL_GROUP_GATHER", Flag(), "Prefill computes many experts in one launch; 0 computes one."),
    Tunable("PREFILL_TIMING", Flag(), "Print each prefill chunk's device time by phase, on stderr."),
    Tunable("IO_THREADS", Integer(1, 256), "Reads that the disk tier has in flight."),
    Tunable("IO_PREFETCH", Flag(), "The disk tier prefetches the experts that the next layer's router predicts."),
    Tunable("DRAFT_CONFIDENCE", Integer(0, 100), "An MTP draft grows while its probability, in %, is at least this."),
    Tunable(
        "REUSE_GENERATED", Flag(), "The server and `chat` reuse the KV of generated tokens, which changes last bits."
    ),
    Tunable("GRAPHS", Flag(), "Replay a step as a recorded graph; 0 launches its kernels one by one."),
    Tunable(
        "OVERLAP_LAUNCHES",
        Flag(),
        "A kernel starts loading weights while the one before it ends. CUDA sm_90 and later.",
    ),
    Tunable(
        "MATRIX_TILES",
        Flag(),
        "Prefill and attention use matrix cores, or a slow emulation. Changes rounding. GPUs only.",
    ),
    Tunable(
        "TILE_TYPE",
        Choice(("bfloat16", "int8", "int8-only")),
        "How matrix cores multiply quantised weights. `int8-only` is for those without bfloat16. Changes rounding.",
    ),
    Tunable("MMVQ_WARP1", Flag(), "One warp for each output row of a GEMV. Changes rounding."),
    Tunable(
        "GR_PATH",
        Choice(("plain", "split", "staged")),
        "Hyper-connections normalise by token, by token and stream, or the latter with double-buffered tiles.",
    ),
    Tunable(
        "GR_DOWN_MAX4", Flag(), "The hyper-connections' down kernel keeps 4 accumulators, not 8, for up to 4 tokens."
    ),
    Tunable("PRODUCT_THREADS", Choice((64, 128, 256)), "Threads in a block of a GEMV."),
    Tunable("PRODUCT_MIN_LANES", Choice((8, 16, 32)), "Fewest lanes that share a row of a GEMV."),
    Tunable(
        "PRODUCT_LANE_LOADS", Integer(1, 64), "A GEMV row gets more lanes while each would make more loads than this."
    ),
    Tunable("PRODUCT_FILL", Integer(0, 1 << 20), "A row gets more lanes while a GEMV has fewer threads than this."),
    Tunable("PRODUCT_LARGE", Integer(0, 1 << 30), "A quantised GEMV of at least this many threads uses blocks of 64."),
    Tunable("TILE_FILL", Integer(0, 1 << 30), "A dense GEMM with fewer outputs than this uses short tiles."),
    Tunable(
        "TILE_SHORT_PAIRS",
        Integer(0, 1 << 18),
        "A grouped GEMM uses short tiles up to this many tokens an expert, on average.",
    ),
    Tunable(
        "THREADS",
        Integer(0, 1024),
        "Threads of the CPU backend; 0 is one for each usable core, or for three quarters of them beside a GPU.",
    ),
    Tunable(
        "SUBGROUP",
        Choice((0, 16, 32, 64)),
        "Warp (sub-group) width; 0 is the device's own. It is the only setting that recompiles the kernels.",
    ),
    Tunable("VRAM_HEADROOM_MIB", Integer(0, 65536), "Device memory that `expert_cache=auto` leaves free, in MiB."),
    Tunable(
        "REFILL_PARTS",
        Flag(),
        "Refill prefill's staging slots straight from the mapped file; 0 goes through the pinned ring buffer.",
    ),
    Tunable("SELF_CHECK", Flag(), "Check a newly built plugin's fast kernels against the reference, once."),
    Tunable("KERNEL_PRODUCT", Name(), "The implementation of the GEMV kernel."),
)
TUNABLES = {tunable.name: tunable for tunable in DECLARED}

# Older tuned files have a key for every kernel. These kernels have only one implementation, so nothing to choose.
_RETIRED_KERNELS = """ACTIVATE ATTEND COLLECT COMBINE CONVOLVE COPY DELEGATE DELIVER DEQUANTISE GATED_DOWN GATED_LOW
    GATED_MEAN GATED_NORM GATED_UP INDEX_TOKENS NORMALISE PAIR_NORMS PULL PULL_THROUGH_RING RECALL RECEIVE RECUR RESOLVE
    ROTATE ROUTE SCORE_GROUPS SELECT_GROUPS SORT TILE_ATTEND TILE_GATED_DOWN TILE_GATED_UP TILE_PRODUCT TILE_RECUR"""
RETIRED = frozenset(f"KERNEL_{name}" for name in _RETIRED_KERNELS.split())  # accepted, and ignored

OTHER_VARIABLES = {
    "STRATA_HOME": "The cache folder. Default: `~/.cache/strata`, or under `XDG_CACHE_HOME` if that is set.",
    "STRATA_BACKEND": "The backend to use where none is named.",
    "STRATA_NVCC": "Path of the CUDA compiler.",
    "STRATA_HIPCC": "Path of the HIP compiler.",
    "STRATA_ICPX": "Path of the SYCL compiler.",
    "STRATA_TUNED": "Path of your tuned file. Default: `~/.config/strata/<arch>.toml`, or under `XDG_CONFIG_HOME`.",
    "STRATA_LOGPOS": "A file to which `strata perplexity` and `logits` append a line for each position scored.",
    "STRATA_EXPERT_HOTLIST": "A file to which the run's routing is written at its end, as a ds4 hotlist.",
    "DS4_EXPERT_HOTLIST": "ds4's name for `STRATA_EXPERT_HOTLIST`.",
    "STRATA_API_KEY": "The key that `strata serve` requires.",
    "STRATA_<TABLE>_DEFAULTS": "0 turns that vendor's or architecture's table off.",
    "STRATA_TEST_*": "Read by the test suite only.",
}
