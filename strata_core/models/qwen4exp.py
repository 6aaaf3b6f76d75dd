"""Qwen3.8-Flash-Next: Qwen3.5's block with hyper-connections, sparse attention, an n-gram table and an MTP head."""

from strata_core import nn
from strata_core.models.base import Layer, Model
from strata_core.nn import Step, Tensor, Weights
from strata_core.nn.step import TableLookup


class Qwen4ExpLayer:
    """A decoder layer whose residual is several streams, [tokens, streams, hidden]."""

    def __init__(self, weights: Weights, attention: Layer) -> None:
        self.attention_hc = nn.HyperConnection.load(weights, "hc_attn")
        self.attention = attention
        self.ffn_hc = nn.HyperConnection.load(weights, "hc_ffn")
        self.moe = nn.MoE(weights, shared=nn.SharedExpert(weights))

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        h, injection = self.attention_hc.read(x)
        x = self.attention_hc.write(x, self.attention(h, step), injection)
        h, injection = self.ffn_hc.read(x)
        return self.ffn_hc.write(x, self.moe(h, step), injection)

    def store_kv(self, x: Tensor, step: Step) -> None:
        self.attention(self.attention_hc.read(x)[0], step)


def _mtp_head(weights: Weights, attention: Layer) -> nn.MultiStreamMtp:
    layer = Qwen4ExpLayer(weights, attention)
    return nn.MultiStreamMtp(weights, layer, nn.HyperConnection.load(weights, "nextn.hc_head", injects=False))


class Qwen4Exp(Model):
    mtp: nn.MultiStreamMtp | None

    def __init__(self, weights: Weights, with_mtp: bool = False) -> None:
        file, config, recurrent = weights.file, nn.AttentionConfig.read(weights), nn.recurrent_layers(weights)
        rope = nn.RoPE(file, config.head_size)
        sparse = nn.IndexerConfig(file, rope)

        def attention(block: Weights) -> Layer:
            if block.layer in recurrent:
                return nn.DeltaNet(block, sigmoid_gate=True)  # a file does not say; the released model does so
            return nn.Attention(block, config, rope, qk_norm=True, gated=True, indexer=nn.Indexer(block, sparse))

        self.streams = file.integer("{arch}.hyper_connection.count")
        self.embedding = nn.Embedding(weights)
        self.ngrams = nn.NgramEmbedding(weights) if file.integers("{arch}.ple.layers") else None
        self.layers = [Qwen4ExpLayer(block, attention(block)) for block in weights.blocks()]
        self.output_hc = nn.HyperConnection.load(weights, "output_hc", injects=False)
        self.head = nn.output_head(weights)
        following = weights.block(weights.layers)
        self.mtp = _mtp_head(following, attention(following)) if with_mtp else None

    @property
    def lookups(self) -> list[TableLookup]:
        return [self.embedding.lookup, *([self.ngrams.lookup] if self.ngrams else [])]

    def __call__(self, step: Step) -> Tensor:
        embedded = self.embedding(step)
        x = nn.expand_streams(embedded, self.streams)
        for number, layer in enumerate(self.layers):
            if self.ngrams and number == self.ngrams.layer:
                x = self.ngrams(x, step)
            x = layer(x, step)
        hidden, _ = self.output_hc.read(x)
        if self.mtp:
            self.mtp.follow(embedded, x, step)
        return hidden
