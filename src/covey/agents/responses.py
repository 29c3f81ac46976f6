"""Write replies and refusals as OpenAI does: a chat completion, a stream of chunks, or an error."""

import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple
from uuid import uuid4

from pydantic_core import to_json

from covey.agents.protocol import ChatReply, RequestError
from covey.agents.requests import ChatBody

Json = dict[str, Any]


class Response(NamedTuple):
    status: int
    content: bytes
    media_type: bytes = b"application/json"


def error_response(error: RequestError) -> Response:
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    fields = {"message": str(error), "type": kind, "param": error.param, "code": error.code}
    return Response(error.status, to_json({"error": fields}))


def models_response(model: str) -> Response:
    entry = {"id": model, "object": "model", "created": 0, "owned_by": "covey"}
    return Response(200, to_json({"object": "list", "data": [entry]}))


def chat_response(replies: Sequence[ChatReply], body: ChatBody, model: str) -> Response:
    """The response to a request, with a choice for each reply."""
    header = {"id": f"chatcmpl-{uuid4().hex}", "created": int(time.time()), "model": model}
    prompt = {"prompt_token_ids": list(replies[0].prompt_ids)} if body.return_token_ids else {}
    if not body.stream:
        choices = [
            {"index": index, "message": _message(reply), "finish_reason": _finish_reason(reply)}
            | _tokens(reply, body)
            for index, reply in enumerate(replies)
        ]
        whole = {"object": "chat.completion", "choices": choices, "usage": _usage(replies)}
        return Response(200, to_json(header | whole | prompt))
    chunks: list[Json] = [
        {"choices": [{"index": index, "finish_reason": None} | delta]}
        for index, reply in enumerate(replies)
        for delta in _deltas(reply, body)
    ]
    chunks[0] |= prompt
    if body.stream_options.include_usage:
        chunks.append({"choices": [], "usage": _usage(replies)})
    header["object"] = "chat.completion.chunk"
    events = [*(to_json(header | chunk) for chunk in chunks), b"[DONE]"]
    return Response(200, b"".join(b"data: %s\n\n" % each for each in events), b"text/event-stream")


def _message(reply: ChatReply) -> Json:
    message: Json = {"role": "assistant", "content": reply.message["content"]}
    if reasoning := reply.message.get("reasoning_content"):
        # Clients read one or the other: DeepSeek's name, or vLLM's.
        message |= {"reasoning_content": reasoning, "reasoning": reasoning}
    if calls := reply.message.get("tool_calls"):
        message |= {"content": message["content"] or None, "tool_calls": list(map(_call, calls))}
    return message


def _call(call: Json) -> Json:
    arguments = to_json(call["function"]["arguments"]).decode()
    function = {"name": call["function"]["name"], "arguments": arguments}
    return {"id": call["id"], "type": "function", "function": function}


def _deltas(reply: ChatReply, body: ChatBody) -> Iterator[Json]:
    """A finished reply as the pieces of a stream. They are few, since a client parses each."""
    message = _message(reply)
    calls = message.pop("tool_calls", ())
    yield {"delta": {"role": message.pop("role")}}
    yield {"delta": message} | _tokens(reply, body)
    for index, call in enumerate(calls):
        yield {"delta": {"tool_calls": [{"index": index} | call]}}
    yield {"delta": {}, "finish_reason": _finish_reason(reply)}


def _finish_reason(reply: ChatReply) -> str:
    has_called = reply.finish == "stop" and reply.message.get("tool_calls")
    return "tool_calls" if has_called else reply.finish


def _tokens(reply: ChatReply, body: ChatBody) -> Json:
    """A choice's log-probabilities and token ids, as far as the request asks for them."""
    fields: Json = {"logprobs": None}
    if body.logprobs:
        content = [
            {"token": text, "logprob": logprob, "bytes": list(text.encode()), "top_logprobs": []}
            for text, logprob in zip(reply.token_texts, reply.logprobs, strict=True)
        ]
        fields["logprobs"] = {"content": content}
    if body.return_token_ids:
        fields["token_ids"] = list(reply.token_ids)
    return fields


def _usage(replies: Sequence[ChatReply]) -> Json:
    prompt, sampled = len(replies[0].prompt_ids), sum(len(reply.token_ids) for reply in replies)
    return {"prompt_tokens": prompt, "completion_tokens": sampled, "total_tokens": prompt + sampled}
