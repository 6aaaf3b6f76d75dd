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
    """Which names exist is known only to the plugin, which checks them."""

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
        """Values from TOML, the environment and Python all pass through their text, so one rule serves them all."""
        value = None if given is None else self.accepts.parse(spelt(given))
        if value is None:
            raise InputError(f"{self.variable} must be {self.accepts}, not {quoted(given)}")
        return value


DECLARED = (
    Tunable("CACHE_POLICY", Choice(("forecast", "lru")), "Evict by the use that is expected, or by time of last use."),
    Tunable(
        "REGISTER_MAPPING", Flag(), "Let the device read the file mapping; 0 sends misses through the pinned ring."
    ),
    Tunable("CPU_SHARE", Proportion(), "The part of a GPU's misses that the CPU computes. Only 0 repeats bit for bit."),
    Tunable("RING_MIB", Integer(1, 4096), "Size of the pinned ring, in MiB."),
    Tunable("RING_THREADS", Integer(1, 64), "Host threads that fill the pinned ring."),
    Tunable("PULL_BLOCKS", Integer(1, 256), "Blocks that pull misses over the link."),
    Tunable("PROMPT_WAVE", Integer(1, 256), "Most experts in one batch of a staged prompt's misses."),
    Tunable(
        "PROMPT_GUESS_MIB", Integer(0, 1024), "Of a layer's likely misses, what a staged prompt brings before routing."
    ),
    Tunable("PROMPT_CHUNK", Integer(8, 32768), "Most tokens of a prompt that `--prefill auto` reads at a time."),
    Tunable(
        "PREFILL_STREAM_MIN",
        Integer(0, 1 << 30),
        "From this many tokens, a chunk brings every missing expert without waiting for the router.",
    ),
    Tunable("PREFILL_GROUP_GATHER", Flag(), "A prompt computes many experts in a launch; 0 computes one."),
    Tunable("PREFILL_TIMING", Flag(), "Print each prompt chunk's device time by phase, on stderr."),
    Tunable("IO_THREADS", Integer(1, 256), "Reads that the disk tier has in flight."),
    Tunable("IO_PREFETCH", Flag(), "The disk tier reads ahead by the next layer's router."),
    Tunable(
        "DRAFT_CONFIDENCE", Integer(0, 100), "An MTP guess ends before its chance of being right, in %, is below this."
    ),
    Tunable("GRAPHS", Flag(), "Replay a step as a recorded graph; 0 launches its kernels one by one."),
    Tunable(
        "OVERLAP_LAUNCHES",
        Flag(),
        "A kernel starts loading weights while the one before it ends. CUDA sm_90 and later.",
    ),
    Tunable("MATRIX_TILES", Flag(), "Prompts use matrix cores, or a slow stand-in. Changes rounding. GPUs only."),
    Tunable("MMVQ_WARP1", Flag(), "One warp for each output row of a matrix-vector product. Changes rounding."),
    Tunable(
        "GR_PATH",
        Choice(("plain", "split", "staged")),
        "A gated residual normalises by token, by token and stream, or the latter with double-buffered tiles.",
    ),
    Tunable("GR_DOWN_MAX4", Flag(), "A gated residual's down kernel keeps 4 sums, not 8, for up to 4 tokens."),
    Tunable("PRODUCT_THREADS", Choice((64, 128, 256)), "Threads in a block of a matrix-vector product."),
    Tunable("PRODUCT_MIN_LANES", Choice((8, 16, 32)), "Fewest lanes that share a row of a matrix-vector product."),
    Tunable("PRODUCT_LANE_LOADS", Integer(1, 64), "A row gets more lanes while each would load more runs than this."),
    Tunable("PRODUCT_FILL", Integer(0, 1 << 20), "A row gets more lanes while a product has fewer threads than this."),
    Tunable("PRODUCT_LARGE", Integer(0, 1 << 30), "A quantised product of this many threads runs in blocks of 64."),
    Tunable("TILE_FILL", Integer(0, 1 << 30), "A prompt's dense product of fewer outputs than this takes short tiles."),
    Tunable(
        "TILE_SHORT_PAIRS", Integer(0, 1 << 18), "Experts take short tiles up to this many tokens each, on average."
    ),
    Tunable(
        "THREADS",
        Integer(0, 1024),
        "Threads of the CPU backend; 0 is one for each usable core, or for three quarters of them beside a GPU.",
    ),
    Tunable(
        "SUBGROUP",
        Choice((0, 16, 32, 64)),
        "Sub-group width; 0 is the device's own. It picks the build target, so is the one tunable that compiles.",
    ),
    Tunable("VRAM_HEADROOM_MIB", Integer(0, 65536), "Device memory that `expert_cache=auto` leaves free, in MiB."),
    Tunable("REFILL_PARTS", Flag(), "Refill lent slots straight from the mapping; 0 stages them in the pinned ring."),
    Tunable("SELF_CHECK", Flag(), "Check a newly built plugin's fast kernels against the reference, once."),
    Tunable("KERNEL_PRODUCT", Name(), "The implementation of the matrix-vector product."),
)
TUNABLES = {tunable.name: tunable for tunable in DECLARED}

# Release 0.1.0 had a variable for every kernel, and tuned files hold those keys. These had nothing to choose from.
_RETIRED_KERNELS = """ACTIVATE ATTEND COLLECT COMBINE CONVOLVE COPY DELEGATE DELIVER DEQUANTISE GATED_DOWN GATED_LOW
    GATED_MEAN GATED_NORM GATED_UP INDEX_TOKENS NORMALISE PAIR_NORMS PULL PULL_THROUGH_RING RECALL RECEIVE RECUR RESOLVE
    ROTATE ROUTE SCORE_GROUPS SELECT_GROUPS SORT TILE_ATTEND TILE_GATED_DOWN TILE_GATED_UP TILE_PRODUCT TILE_RECUR"""
RETIRED = frozenset(f"KERNEL_{name}" for name in _RETIRED_KERNELS.split())  # accepted, and ignored

OTHER_VARIABLES = {
    "STRATA_HOME": "The cache folder. Default: `$XDG_CACHE_HOME/strata`.",
    "STRATA_BACKEND": "The backend to use where none is named.",
    "STRATA_NVCC": "Path of the CUDA compiler.",
    "STRATA_HIPCC": "Path of the HIP compiler.",
    "STRATA_ICPX": "Path of the SYCL compiler.",
    "STRATA_TUNED": "Path of your tuned file. Default: `$XDG_CONFIG_HOME/strata/<arch>.toml`.",
    "STRATA_LOGPOS": "A file to which `strata perplexity` and `logits` append a line for each position scored.",
    "STRATA_EXPERT_HOTLIST": "A file to which the run's routing is written at its end, as a ds4 hotlist.",
    "DS4_EXPERT_HOTLIST": "ds4's name for the same.",
    "STRATA_API_KEY": "The key that `strata serve` requires.",
    "STRATA_<TABLE>_DEFAULTS": "0 turns that vendor's or architecture's table off.",
    "STRATA_TEST_*": "Read by the test suite only.",
}
