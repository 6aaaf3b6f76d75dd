"""The residual: what joins each half of a block to the next."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace

from strata_core import ops
from strata_core.nn.step import Batch, Family
from strata_core.nn.weights import DenseWeights
from strata_core.util.errors import file_error

MAX_HIDDEN = 8192  # a norm keeps a token in local memory


class Residual(Family):
    """Joint 2n comes before layer n's mixer, and joint 2n + 1 before its experts. The last comes before the head.

    A block that drafts has three more, and its first takes in no output.
    """

    embedded: int  # [tokens, hidden], for the caller to fill before joint 0
    stream: int  # [tokens, any streams, hidden]

    def __init__(self, weights: DenseWeights, multiple: int) -> None:
        file = weights.file
        self.hidden = hidden = file.integer("{arch}.embedding_length")
        self._epsilon = file.number("{arch}.attention.layer_norm_rms_epsilon")
        if hidden % multiple or hidden > MAX_HIDDEN:
            raise file_error(
                file.path, f"has a width of {hidden}; it must be a multiple of {multiple}, up to {MAX_HIDDEN}"
            )

    @abstractmethod
    def join(self, joint: int, output: ops.WeightedSum, x: ops.Activations, batch: Batch) -> Iterator[ops.Operation]:
        """Takes in the `output` of what came before, and makes `x` for what comes next."""


class PlainResidual(Residual):
    """One stream, to which outputs are added, and which is read through a norm."""

    def __init__(
        self,
        weights: DenseWeights,
        layers: range,
        second_norm: str,
        output_scale: float = 1.0,
        logit_scale: float = 1.0,
    ) -> None:
        super().__init__(weights, multiple=4)
        names = (f"blk.{n}.{norm}.weight" for n in layers for norm in ("attn_norm", second_norm))
        self._gains = [weights.vector(name, self.hidden) for name in names]
        self._gains.append(weights.vector("output_norm.weight", self.hidden, logit_scale))
        self._output_scale = output_scale

    def take_work_space(self, chunk: int) -> None:
        self.embedded = self.stream = self._floats(chunk, self.hidden)

    def join(self, joint: int, output: ops.WeightedSum, x: ops.Activations, batch: Batch) -> Iterator[ops.Operation]:
        terms = replace(output, scale=self._output_scale)
        yield ops.RmsNorm(self.embedded, terms, self._gains[joint].address, self._epsilon, x, batch.tokens)
