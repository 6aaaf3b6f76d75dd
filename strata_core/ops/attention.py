"""Attention, and the choice of what it sees."""

from strata_core.ops.common import Activations, Bytes, Counters, Floats, Halves, Ints, Operation, record

MAX_HEAD_SIZE = 256
TILE_HEAD_SIZES = (64, 128, 256)
ATTENTION_SPLITS = 64  # most parts that one token's context is cut into


@record
class KvTensor:
    """Keys or values, [kv_heads, capacity, head_size]."""

    elements: Bytes  # float16, or int8 if there are scales
    scales: Halves = 0  # one for each ACTIVATION_BLOCK of elements, which must divide the head


@record
class KvCache:
    """One layer's attention memory."""

    keys: KvTensor
    values: KvTensor
    kv_heads: int
    head_size: int  # a multiple of 8, up to MAX_HEAD_SIZE
    capacity: int


@record
class Rope(Operation):
    """Adds any biases, normalises (if there are gains) and rotates each query and key. Keys and values are stored."""

    qkv: Floats  # [tokens, heads + 2 * kv_heads, head_size]
    kv: KvCache
    position: Ints  # [1]: that of the first token. The operation just before must not write it.
    cos_sin: Floats  # [capacity, n, 2]: cosine and sine, where n = (head_size - unrotated) / 2
    query_norm: Floats  # [head_size], or null
    key_norm: Floats
    epsilon: float
    interleaved: bool  # turn elements (2i, 2i + 1) rather than (i, i + n)
    tokens: int
    heads: int
    unrotated: int = 0  # elements at the end of a head that do not turn
    biases: Floats = 0  # [heads + 2 * kv_heads, head_size], or null


@record
class Selection:
    """A token with more than `most` whole groups of positions up to its own sees only some, and the unfinished one."""

    groups: Ints = 0  # [tokens of one call, most + 1], ascending; null means that every position is seen
    group_size: int = 1
    most: int = 0
    masks: Counters = 0  # [tokens of one call, capacity / 32 rounded up], or null: a bit for each position that is seen


@record
class DecodeAttention(Operation):
    """Causal attention, with softmax(scale * q·k), of rows [first_token, first_token + tokens)."""

    qkv: Floats  # as Rope leaves it
    kv: KvCache
    position: Ints  # [1]: that of row 0. The operation just before must not write it, or any earlier position.
    scratch: Floats  # [tokens, heads, ATTENTION_SPLITS, head_size + 4]
    out: Activations  # of width heads * head_size
    scale: float
    first_token: int
    tokens: int
    heads: int
    window: int = 0  # if not 0, a token sees only this many positions, with its own
    selection: Selection = Selection()
    sinks: Floats = 0  # [heads], or null: one more score, whose value is zero
    gates: Floats = 0  # [rows, heads, head_size], or null: the output is multiplied by their sigmoids


@record
class FlashAttention(Operation):
    """DecodeAttention for many tokens, with one of TILE_HEAD_SIZES. It rounds queries to float16, and selects by masks."""

    attend: DecodeAttention


@record
class Index:
    """One layer's memory for choosing what its attention sees."""

    keys: Halves  # [capacity, size]
    pooled: Floats  # [capacity / group_size, size]: each whole group's mean key, normalised and turned
    size: int  # a multiple of 8, up to MAX_HEAD_SIZE
    heads: int  # of queries
    group_size: int
    capacity: int


@record
class IndexTokens(Operation):
    """Normalises and turns each query in place, stores each key, and pools each group that a token completes."""

    projected: Floats  # [tokens, heads + 1, size]: the queries, then the key
    index: Index
    position: Ints  # [1]
    cos_sin: Floats  # as in Rope; a group turns by its first position
    rotated: int  # elements at the start of a head, of which i turns with i + rotated / 2
    query_norm: Floats  # [size]
    key_norm: Floats
    epsilon: float
    tokens: int


@record
class ScoreGroups(Operation):
    """For each token that must select, and each whole group up to it: the sum over heads of max(0, query · pooled)."""

    projected: Floats  # as IndexTokens leaves it
    index: Index
    position: Ints  # [1]: that of row 0
    scores: Floats  # [tokens, capacity / group_size]
    selection: Selection
    first_token: int
    tokens: int


@record
class SelectGroups(Operation):
    """Fills the selection with the groups of the highest scores, and the earlier on a tie."""

    scored: ScoreGroups
