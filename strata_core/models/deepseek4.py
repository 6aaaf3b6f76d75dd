"""DeepSeek-V4: four mixed streams, compressed attention, first layers that route by token id, and an MTP head."""

from strata_core import nn, ops
from strata_core.models.base import Model
from strata_core.nn import Step, Tensor, Weights
from strata_core.nn.step import TableLookup
from strata_core.util.errors import file_error
from strata_core.weights.experts import clamp_limit


class DeepSeek4Layer:
    """A decoder layer whose residual is several streams, [tokens, streams * hidden]."""

    def __init__(self, weights: Weights, attention: nn.CompressedAttention) -> None:
        file, hidden = weights.file, weights.hidden
        self.attention_hc = nn.MixedStreams(weights, "hc_attn", weights.vector("attn_norm.weight", hidden))
        self.attention = attention
        self.ffn_hc = nn.MixedStreams(weights, "hc_ffn", weights.vector("ffn_norm.weight", hidden))
        is_hashed = weights.layer < file.integer("{arch}.hash_layer_count", minimum=0)
        self.router = nn.HashRouter(weights) if is_hashed else nn.SqrtSoftplusRouter(weights)
        if "exp_probs_b_vl.bias" in weights:  # it routes only the tokens of images
            weights.stored("exp_probs_b_vl.bias")
        key = "swiglu_clamp_shexp" if f"{file.architecture}.swiglu_clamp_shexp" in file.metadata else "swiglu_clamp_exp"
        width = file.integer("{arch}.expert_shared_count") * weights.file_experts.width
        shared = nn.SharedExpert(weights, width, gated=False, limit=clamp_limit(file, key, weights.layer))
        self.moe = nn.MoE(weights, self.router, shared)

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        h, mixing = self.attention_hc.read(x)
        x = self.attention_hc.write(x, self.attention(h, step), mixing)
        h, mixing = self.ffn_hc.read(x)
        return self.ffn_hc.write(x, self.moe(h, step), mixing)

    def store_kv(self, x: Tensor, step: Step) -> None:
        self.attention.store(self.attention_hc.read(x)[0], step)


def _mtp_head(model: Weights, rope: nn.RoPE) -> nn.MultiStreamMtp:
    weights = model.block(model.layers)
    layer = DeepSeek4Layer(weights, nn.CompressedAttention(weights, rope, ratio=0))
    norm = weights.vector("nextn.shared_head_norm.weight", weights.hidden)
    owner = weights if "output_hc_fn.weight" in weights else model  # a head from another file brings its own last read
    return nn.MultiStreamMtp(weights, layer, nn.MixedStreams(owner, "output_hc", norm, writes=False))


class DeepSeek4(Model):
    layers: list[DeepSeek4Layer]
    mtp: nn.MultiStreamMtp | None

    def __init__(self, weights: Weights, with_mtp: bool = False) -> None:
        file = weights.file
        ratios = file.integers("{arch}.attention.compress_ratios") or []
        if len(ratios) < weights.layers:
            raise file_error(file.path, f"has {len(ratios)} attention.compress_ratios for {weights.layers} layers")
        # The rotated part must fit the indexer's heads too. YaRN is only for the layers that compress, and has no gain.
        plain = nn.RoPE(file, ops.INDEXER_HEAD_SIZE, is_scaled=False)
        stretched = nn.RoPE(file, ops.INDEXER_HEAD_SIZE, base=file.number("{arch}.attention.compress_rope_freq_base"))
        stretched.magnitude = 1.0

        self.embedding = nn.Embedding(weights)
        self.layers = [
            DeepSeek4Layer(block, nn.CompressedAttention(block, stretched if ratio else plain, ratio))
            for block, ratio in zip(weights.blocks(), ratios, strict=False)
        ]
        norm = weights.vector("output_norm.weight", weights.hidden)
        self.output_hc = nn.MixedStreams(weights, "output_hc", norm, writes=False)
        self.head = nn.output_head(weights)
        self.mtp = _mtp_head(weights, plain) if with_mtp else None

    @property
    def lookups(self) -> list[TableLookup]:
        routers = (layer.router for layer in self.layers)
        return [self.embedding.lookup, *(router.lookup for router in routers if isinstance(router, nn.HashRouter))]

    def __call__(self, step: Step) -> Tensor:
        embedded = self.embedding(step)
        x = nn.expand_streams(embedded, ops.MIXED_STREAMS)
        for layer in self.layers:
            x = layer(x, step)
        hidden, _ = self.output_hc.read(x)
        if self.mtp:
            self.mtp.follow(embedded, x, step)
        return hidden
