"""An answer in the form of OpenAI's Responses API: a list of output items, streamed as numbered events."""

import itertools
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from strata_core.engine.query import Delta
from strata_core.protocols.request import Reply, Served
from strata_core.protocols.responses_tools import Offered, custom_input
from strata_core.protocols.typed_blocks import new_id, packed
from strata_core.text.conversation import Json, Reasoning, Text, ToolCall


@dataclass(frozen=True)
class _Form:
    """The names that one kind of text has in its item and its events."""

    part_type: str
    text_event: str
    part_event: str = "content_part"
    place: str = "content"  # the item's list of parts
    part_extras: Json = field(default_factory=dict)
    event_extras: Json = field(default_factory=dict)

    def part(self, text: str) -> Json:
        return {"type": self.part_type, "text": text, **self.part_extras}


_ANSWER = _Form("output_text", "output_text", part_extras={"annotations": []}, event_extras={"logprobs": []})
_REASONING = _Form("reasoning_text", "reasoning_text")
# A client that asks for a summary shows nothing else, so it gets the whole reasoning under that name.
_SUMMARY = _Form("summary_text", "reasoning_summary_text", "reasoning_summary_part", "summary")


@dataclass
class _OpenItem:
    form: _Form
    item: Json
    pieces: list[str] = field(default_factory=list)


class ResponsesReply(Reply):
    def __init__(
        self, served: Served, echoed: Json, tools: Mapping[str, Offered], wants_summary: bool, packs_reasoning: bool
    ) -> None:
        self._usage, self._tools, self._packs_reasoning = served.usage, tools, packs_reasoning
        self._reasoning_form = _SUMMARY if wants_summary else _REASONING
        self._head = {"id": new_id("resp"), "object": "response", "created_at": int(time.time())}
        self._head |= {"model": served.model_name, "store": False, **echoed}
        self._state: Json = {"status": "in_progress", "error": None, "incomplete_details": None, "usage": None}
        self._output: list[Json] = []  # the items that are done, so its length is the open item's index
        self._open: _OpenItem | None = None
        self._is_cut_short = False
        self._sequence_numbers = itertools.count()

    def start(self) -> Iterator[Json]:
        yield self._event("created", response=self.whole())
        yield self._event("in_progress", response=self.whole())

    def push(self, delta: Delta) -> Iterator[Json]:
        if not self._usage.generated:  # Codex gives up on a long prefill without events, and a comment is not one.
            yield self._event("in_progress", response=self.whole())
        for part in delta.parts:
            if isinstance(part, ToolCall):
                yield from self._call(part)
            elif part.text:
                yield from self._write(part)
        if delta.finish:
            self._is_cut_short = delta.finish.reason == "length"

    def end(self) -> Iterator[Json]:
        status = "incomplete" if self._is_cut_short else "completed"
        yield from self._close(status)
        self._state |= {"status": status, "usage": self._counts()}
        if self._is_cut_short:
            self._state["incomplete_details"] = {"reason": "max_output_tokens"}
        else:
            self._state["completed_at"] = int(time.time())
        yield self._event(status, response=self.whole())

    def whole(self) -> Json:
        return {**self._head, **self._state, "output": list(self._output)}

    def failure(self, body: Json) -> Json:
        error = body["error"]
        code = error["code"] if error["code"] == "context_length_exceeded" else "server_error"
        self._state |= {"status": "failed", "error": {"code": code, "message": error["message"]}}
        return self._event("failed", response=self.whole())

    def _write(self, part: Text | Reasoning) -> Iterator[Json]:
        form = _ANSWER if isinstance(part, Text) else self._reasoning_form
        if self._open is None or self._open.form is not form:
            yield from self._close()
            item: Json = {"id": new_id("rs"), "type": "reasoning", "summary": []}
            if isinstance(part, Text):
                item = {"id": new_id("msg"), "type": "message", "role": "assistant"}
            self._open = _OpenItem(form, item)
            yield self._added({**item, form.place: []})
            yield self._part_event(self._open, f"{form.part_event}.added", part=form.part(""))
        self._open.pieces.append(part.text)
        yield self._part_event(self._open, f"{form.text_event}.delta", delta=part.text, **form.event_extras)

    def _close(self, status: str = "completed") -> Iterator[Json]:
        closing, self._open = self._open, None
        if closing is None:
            return
        form, text = closing.form, "".join(closing.pieces)
        yield self._part_event(closing, f"{form.text_event}.done", text=text, **form.event_extras)
        yield self._part_event(closing, f"{form.part_event}.done", part=form.part(text))
        item = {**closing.item, form.place: [form.part(text)]}
        if form is not _ANSWER and self._packs_reasoning:
            item["encrypted_content"] = packed(text)
        yield self._done(item, status)

    def _call(self, call: ToolCall) -> Iterator[Json]:
        yield from self._close()
        tool = self._tools.get(call.name)  # A model may invent a name, and then the client tells it so.
        if tool and tool.is_custom:
            prefix, kind, key, value = "ctc", "custom_tool_call", "input", custom_input(call.arguments)
        else:
            prefix, kind, key, value = "fc", "function_call", "arguments", call.arguments
        item = {"id": new_id(prefix), "type": kind, "call_id": new_id("call"), "name": call.name}
        if tool and tool.namespace:
            item |= {"namespace": tool.namespace, "name": tool.name}
        yield self._added({**item, key: ""})
        yield self._item_event(item, f"{kind}_{key}.delta", delta=value)
        yield self._item_event(item, f"{kind}_{key}.done", name=item["name"], **{key: value})
        yield self._done({**item, key: value})

    def _added(self, item: Json) -> Json:
        return self._event("output_item.added", output_index=len(self._output), item={**item, "status": "in_progress"})

    def _done(self, item: Json, status: str = "completed") -> Json:
        self._output.append({**item, "status": status})
        return self._event("output_item.done", output_index=len(self._output) - 1, item=self._output[-1])

    def _part_event(self, owner: _OpenItem, kind: str, /, **fields: object) -> Json:
        return self._item_event(owner.item, kind, **{f"{owner.form.place}_index": 0}, **fields)

    def _item_event(self, item: Json, kind: str, /, **fields: object) -> Json:
        return self._event(kind, item_id=item["id"], output_index=len(self._output), **fields)

    def _event(self, kind: str, /, **fields: object) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._sequence_numbers), **fields}

    def _counts(self) -> Json:
        usage = self._usage
        return {
            "input_tokens": usage.prompt,
            "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
            "output_tokens": usage.generated,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning},
            "total_tokens": usage.prompt + usage.generated,
        }
