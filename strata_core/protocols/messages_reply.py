"""An answer in the form of Anthropic's Messages API: a list of content blocks, streamed one after another."""

import json
from collections.abc import Iterator

from strata_core.engine.query import Delta, Finish
from strata_core.protocols.request import Reply, Served
from strata_core.protocols.typed_blocks import new_id, packed
from strata_core.text.conversation import Json, Reasoning, Text, ToolCall


class MessagesReply(Reply):
    def __init__(self, served: Served, max_tokens: int, omits_thinking: bool) -> None:
        self._served, self._max_tokens, self._omits_thinking = served, max_tokens, omits_thinking
        self._id = new_id("msg")
        self._blocks: list[Json] = []  # those that are complete, so its length is the open block's index
        self._open: type[Text | Reasoning] | None = None
        self._pieces: list[str] = []  # of the open block
        self._stop: Json = {"stop_reason": None, "stop_sequence": None}

    def start(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self.whole()}

    def push(self, delta: Delta) -> Iterator[Json]:
        for part in delta.parts:
            if isinstance(part, ToolCall):
                yield from self._tool_use(part)
            elif part.text:
                yield from self._write(part)
        if delta.finish:
            self._stop = {"stop_reason": self._stop_reason(delta.finish), "stop_sequence": delta.finish.stop}

    def end(self) -> Iterator[Json]:
        yield from self._close()
        yield {"type": "message_delta", "delta": self._stop, "usage": self._usage()}
        yield {"type": "message_stop"}

    def whole(self) -> Json:
        head = {"id": self._id, "type": "message", "role": "assistant", "model": self._served.model_name}
        return {**head, "content": list(self._blocks), **self._stop, "usage": self._usage()}

    def _write(self, part: Text | Reasoning) -> Iterator[Json]:
        if self._open is not type(part):
            yield from self._close()
            self._open = type(part)
            empty = {"type": "text", "text": ""} if isinstance(part, Text) else _thinking("", "")
            yield self._event("start", content_block=empty)
        self._pieces.append(part.text)
        if isinstance(part, Text):
            yield self._event("delta", delta={"type": "text_delta", "text": part.text})
        elif not self._omits_thinking:
            yield self._event("delta", delta={"type": "thinking_delta", "thinking": part.text})

    def _close(self) -> Iterator[Json]:
        kind, text = self._open, "".join(self._pieces)
        self._open, self._pieces = None, []
        if kind is Text:
            yield self._completed({"type": "text", "text": text})
        elif kind is Reasoning:
            # Clients drop a block that has no signature. Omitted thinking travels in it, to come back in the next turn.
            shown, signature = ("", packed(text)) if self._omits_thinking else (text, packed(""))
            yield self._event("delta", delta={"type": "signature_delta", "signature": signature})
            yield self._completed(_thinking(shown, signature))

    def _tool_use(self, call: ToolCall) -> Iterator[Json]:
        yield from self._close()
        block = {"type": "tool_use", "id": new_id("toolu"), "name": call.name, "input": {}}
        yield self._event("start", content_block=block)
        yield self._event("delta", delta={"type": "input_json_delta", "partial_json": call.arguments})
        yield self._completed({**block, "input": json.loads(call.arguments)})

    def _completed(self, block: Json) -> Json:
        event = self._event("stop")
        self._blocks.append(block)
        return event

    def _event(self, stage: str, **fields: Json) -> Json:
        return {"type": f"content_block_{stage}", "index": len(self._blocks), **fields}

    def _stop_reason(self, finish: Finish) -> str:
        if finish.reason == "length":
            return "max_tokens" if self._served.usage.generated >= self._max_tokens else "model_context_window_exceeded"
        if finish.reason == "tool_calls":
            return "tool_use"
        return "end_turn" if finish.stop is None else "stop_sequence"

    def _usage(self) -> Json:
        usage = self._served.usage
        return {
            "input_tokens": usage.prompt - usage.cached,  # Anthropic's three counts of input add up to the prompt.
            "cache_read_input_tokens": usage.cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.generated,
            "output_tokens_details": {"thinking_tokens": usage.reasoning},
        }


def _thinking(text: str, signature: str) -> Json:
    return {"type": "thinking", "thinking": text, "signature": signature}
