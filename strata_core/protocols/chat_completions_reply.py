"""A reply of OpenAI's Chat Completions API, as one object or as chunks."""

from collections import Counter
from collections.abc import Iterator
from uuid import uuid4

from strata_core.engine.query import Delta
from strata_core.engine.sampler import TokenScore
from strata_core.protocols.choices import ChoicesReply, ChoicesRequest, joined_lists, token_name
from strata_core.protocols.request import Served
from strata_core.text.conversation import Json, Text, ToolCall


class ChatReply(ChoicesReply):
    def __init__(self, request: ChoicesRequest, served: Served) -> None:
        super().__init__(request, served, "chatcmpl", "chat.completion.chunk" if request.stream else "chat.completion")
        self._tokenizer, self._choices, self._calls = served.tokenizer, request.n, Counter[int]()

    def start(self) -> Iterator[Json]:
        for index in range(self._choices):
            yield self._chunk(index, {"delta": {"role": "assistant", "content": ""}, "logprobs": None})

    def _piece(self, delta: Delta) -> Json:
        message: Json = {}
        for part in delta.parts:
            if isinstance(part, ToolCall):
                call = {"index": self._calls[delta.index], "id": f"call_{uuid4().hex[:24]}", "type": "function"}
                function = {"name": part.name, "arguments": part.arguments}
                message.setdefault("tool_calls", []).append(call | {"function": function})
                self._calls[delta.index] += 1
            else:
                key = "content" if isinstance(part, Text) else "reasoning_content"
                message[key] = message.get(key, "") + part.text
        return {
            "delta": message,
            "logprobs": {"content": list(map(self._score, delta.scores))} if delta.scores else None,
        }

    def _score(self, score: TokenScore) -> Json:
        def entry(token: int, logprob: float | None) -> Json:
            data = self._tokenizer.token_bytes(token)
            return {"token": token_name(data), "logprob": logprob, "bytes": list(data)}

        return entry(score.token, score.logprob) | {"top_logprobs": [entry(*each) for each in score.top]}

    def _joined(self, pieces: list[Json]) -> Json:
        deltas = [piece["delta"] for piece in pieces]
        message: Json = {"role": "assistant", "content": "".join(delta.get("content", "") for delta in deltas)}
        if reasoning := "".join(delta.get("reasoning_content", "") for delta in deltas):
            message["reasoning_content"] = reasoning
        if calls := [call for delta in deltas for call in delta.get("tool_calls", ())]:
            message["tool_calls"] = [{key: call[key] for key in ("id", "type", "function")} for call in calls]
            message["content"] = message["content"] or None
        return {"message": message, "logprobs": joined_lists([piece["logprobs"] for piece in pieces])}
