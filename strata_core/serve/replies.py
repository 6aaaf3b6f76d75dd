"""A job's answer in OpenAI's forms: one object, or a stream of chunks."""

import json
import time
from collections.abc import AsyncIterator
from uuid import uuid4

from strata_core.serve.errors import ApiError
from strata_core.serve.generation import Generation
from strata_core.serve.worker import Job

Json = dict[str, object]


class Reply:
    def __init__(self, job: Job, generation: Generation, model_name: str) -> None:
        self._job, self._generation, self._is_chat = job, generation, job.query.is_chat
        chat_kind = "chat.completion.chunk" if job.query.is_streamed else "chat.completion"
        self._head: Json = {
            "id": f"{'chatcmpl' if self._is_chat else 'cmpl'}-{uuid4().hex}",
            "object": chat_kind if self._is_chat else "text_completion",
            "created": int(time.time()),
            "model": model_name,
        }

    async def whole(self) -> Json:
        text = "".join([piece async for piece in self._job.pieces()])
        content: Json = {"message": {"role": "assistant", "content": text}} if self._is_chat else {"text": text}
        return self._choice(content, self._generation.finish_reason) | {"usage": self._usage()}

    async def events(self) -> AsyncIterator[bytes]:
        """Yields server-sent events. The status is already sent, so an error is the last event, in place of [DONE]."""
        try:
            async for chunk in self._chunks():
                yield _event(json.dumps(chunk))
        except ApiError as error:
            yield _event(json.dumps(error.body))
        else:
            yield _event("[DONE]")

    async def _chunks(self) -> AsyncIterator[Json]:
        no_usage: Json = {"usage": None} if self._job.query.streams_usage else {}
        if self._is_chat:
            yield self._choice({"delta": {"role": "assistant", "content": ""}}) | no_usage
        async for piece in self._job.pieces():
            yield self._choice({"delta": {"content": piece}} if self._is_chat else {"text": piece}) | no_usage
        yield self._choice({"delta": {}} if self._is_chat else {"text": ""}, self._generation.finish_reason) | no_usage
        if self._job.query.streams_usage:
            yield self._head | {"choices": [], "usage": self._usage()}

    def _choice(self, content: Json, finish_reason: str | None = None) -> Json:
        return self._head | {"choices": [{"index": 0, **content, "logprobs": None, "finish_reason": finish_reason}]}

    def _usage(self) -> Json:
        usage = self._generation.usage
        return {
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.generated,
            "total_tokens": usage.prompt + usage.generated,
            "prompt_tokens_details": {"cached_tokens": usage.cached},
        }


def _event(data: str) -> bytes:
    return f"data: {data}\n\n".encode()
