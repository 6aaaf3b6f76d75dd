"""The layers that models are made of. A layer names its weights when it is made, and emits operations when called."""

from strata_core.nn.attention import Attention, AttentionConfig, sliding_window
from strata_core.nn.compressed_attention import CompressedAttention
from strata_core.nn.delta_net import DeltaNet, recurrent_layers
from strata_core.nn.depth import DepthAttention, MessageGate
from strata_core.nn.embedding import Embedding
from strata_core.nn.hyper_connections import HyperConnection, expand_streams
from strata_core.nn.indexer import Indexer, IndexerConfig
from strata_core.nn.latent_attention import LatentAttention
from strata_core.nn.linear import CappedHead, Linear, output_head, output_matrix
from strata_core.nn.mixed_streams import MixedStreams
from strata_core.nn.mlp import MLP
from strata_core.nn.moe import MoE, SharedExpert
from strata_core.nn.mtp import MtpInput, MultiStreamMtp
from strata_core.nn.ngrams import NgramEmbedding
from strata_core.nn.norm import RMSNorm, plain_norm, require_width
from strata_core.nn.relative_attention import RelativeAttention
from strata_core.nn.rope import RoPE
from strata_core.nn.router import HashRouter, Router, SigmoidRouter, SqrtSoftplusRouter, UnnormalisedRouter
from strata_core.nn.short_conv import ShortConv
from strata_core.nn.step import Step
from strata_core.nn.weights import Weights
from strata_core.ops.tensor import Tensor

__all__ = [
    "MLP",
    "Attention",
    "AttentionConfig",
    "CappedHead",
    "CompressedAttention",
    "DeltaNet",
    "DepthAttention",
    "Embedding",
    "HashRouter",
    "HyperConnection",
    "Indexer",
    "IndexerConfig",
    "LatentAttention",
    "Linear",
    "MessageGate",
    "MixedStreams",
    "MoE",
    "MtpInput",
    "MultiStreamMtp",
    "NgramEmbedding",
    "RMSNorm",
    "RelativeAttention",
    "RoPE",
    "Router",
    "SharedExpert",
    "ShortConv",
    "SigmoidRouter",
    "SqrtSoftplusRouter",
    "Step",
    "Tensor",
    "UnnormalisedRouter",
    "Weights",
    "expand_streams",
    "output_head",
    "output_matrix",
    "plain_norm",
    "recurrent_layers",
    "require_width",
    "sliding_window",
]
