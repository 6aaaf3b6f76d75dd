"""The fields that choose how tokens are sampled and when an answer stops, which every API takes."""

from dataclasses import replace
from typing import Annotated

from pydantic import Field

from strata_core.engine.sampler import ALL_TOKENS, Sampling
from strata_core.protocols.request import Request, invalid

# A limit beyond the room that is left means all of that room, as does llama.cpp's -1.
TokenLimit = Annotated[int, Field(ge=-1, lt=1 << 63)]
Penalty = Annotated[float, Field(ge=0.001, le=1000)]
Share = Annotated[float, Field(ge=0, le=1)]


class SampledRequest(Request):
    temperature: Annotated[float, Field(ge=0, le=1000)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None  # vLLM's -1 keeps all, as 0 does
    top_p: Share | None = None
    min_p: Share | None = None
    repeat_penalty: Penalty | None = None
    repetition_penalty: Penalty | None = None  # as in Transformers, it covers the whole context
    repeat_last_n: Annotated[int, Field(ge=-1)] | None = None
    presence_penalty: Annotated[float, Field(ge=-2, le=2)] | None = None
    frequency_penalty: Annotated[float, Field(ge=-2, le=2)] | None = None
    seed: Annotated[int, Field(ge=-(1 << 63), lt=1 << 64)] | None = None

    def sampling(self, default: Sampling) -> Sampling:
        given = self.model_dump(include=SampledRequest.model_fields.keys() - {"stream"}, exclude_none=True)
        if penalty := given.pop("repetition_penalty", None):
            if given.setdefault("repeat_penalty", penalty) != penalty:
                raise invalid("repetition_penalty", "and repeat_penalty differ: give only one")
            given.setdefault("repeat_last_n", ALL_TOKENS)
        if self.top_k is not None:
            given["top_k"] = max(self.top_k, 0)
        if self.seed is not None:
            given["seed"] = self.seed % (1 << 64)
        return replace(default, **given)
