"""Read the body of an OpenAI chat completion request, and refuse one that cannot be answered."""

from hashlib import sha256
from reprlib import repr as brief
from typing import Annotated, Any, Literal
from weakref import WeakValueDictionary

from pydantic import (
    BaseModel,
    BeforeValidator,
    Field,
    PositiveInt,
    ValidationError,
    ValidationInfo,
    field_validator,
)
from pydantic_core import from_json

from covey.agents.protocol import ChatRequest, RequestError
from covey.data.content import image_part, read_content
from covey.images import Image, as_image
from covey.replies import REASONING_KEYS
from covey.runtime.notices import warn
from covey.types import Message

MAX_MESSAGES = 10_000
MAX_IMAGES = 1024
MAX_TOOLS = 1024
MAX_CHOICES = 16
MAX_STOPS = 16
MAX_STOP_LENGTH = 256

_RUN_DECIDES = "The run's settings decide how replies are sampled."
_UNCONSTRAINED = "Replies are not constrained, so ask for it in the prompt, and check the reply."
_IGNORED: dict[str, tuple[Any, str]] = {
    "temperature": (None, _RUN_DECIDES),
    "top_p": (None, _RUN_DECIDES),
    "top_k": (None, _RUN_DECIDES),
    "min_p": (0, _RUN_DECIDES),
    "seed": (None, _RUN_DECIDES),
    "frequency_penalty": (0, _RUN_DECIDES),
    "presence_penalty": (0, _RUN_DECIDES),
    "repetition_penalty": (1, _RUN_DECIDES),
    "logit_bias": ({}, _RUN_DECIDES),
    "reasoning_effort": (None, _RUN_DECIDES),
    "chat_template_kwargs": ({}, _RUN_DECIDES),
    "top_logprobs": (0, "Only the sampled token's log-probability is returned."),
    "parallel_tool_calls": (True, _UNCONSTRAINED),
    "response_format": ({"type": "text"}, _UNCONSTRAINED),
    "structured_outputs": (None, _UNCONSTRAINED),
}
"""The fields that have no effect: for each, a value that asks for nothing, and the reason."""


_images: WeakValueDictionary[bytes, Image] = WeakValueDictionary()
"""The images in use, by their URL's hash. Each request repeats those of its whole history."""


def _content(content: Any) -> Any:
    """Read a message's content: text, or a list of text and `image_url` parts."""
    if content is None:
        return ""
    if not isinstance(content, str | list):
        raise ValueError(f"it must be text or a list of parts, not {brief(content)}")
    return content if isinstance(content, str) else read_content(list(map(_part, content)), 0)


def _part(part: Any) -> dict[str, Any]:
    if _is_image_part(part):
        return image_part(_image(part.get("image_url")))
    if isinstance(part, dict) and isinstance(part.get("text"), str):
        return {"type": "text", "text": part["text"]}
    kind = part.get("type") if isinstance(part, dict) else part
    raise ValueError(f"a part must be text or an image_url, and this one is {brief(kind)}")


def _is_image_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "image_url"


def _image(given: Any) -> Image:
    url = given.get("url") if isinstance(given, dict) else given
    if not (isinstance(url, str) and url.startswith("data:")):
        raise ValueError(
            "an image's url must be a data URL, such as data:image/png;base64,..., since this "
            "endpoint reads no file and fetches no URL"
        )
    key = sha256(url.encode()).digest()
    return _images.get(key) or _images.setdefault(key, as_image(url))


def _with_few_images(messages: Any) -> Any:
    """Refuse too many images before any is decoded."""
    listed = messages if isinstance(messages, list) else []
    contents = (message.get("content") for message in listed if isinstance(message, dict))
    parts = (part for content in contents if isinstance(content, list) for part in content)
    if sum(map(_is_image_part, parts)) > MAX_IMAGES:
        raise ValueError(f"a request may have {MAX_IMAGES} images")
    return messages


def _arguments(arguments: Any) -> Any:
    return from_json(arguments.strip() or "{}") if isinstance(arguments, str) else arguments


def _stops(stop: Any) -> Any:
    return [stop] if isinstance(stop, str) else stop


class _CalledFunction(BaseModel):
    name: str
    arguments: Annotated[dict[str, Any], BeforeValidator(_arguments)] = {}


class _ToolCall(BaseModel):
    id: str
    type: Literal["function"] = "function"
    function: _CalledFunction


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[Any, BeforeValidator(_content)] = ""
    name: str | None = None
    tool_call_id: str | None = None
    tool_calls: list[_ToolCall] | None = Field(None, fail_fast=True)
    reasoning_content: str | None = None
    reasoning: str | None = None
    thinking: str | None = None

    @field_validator("content")
    @classmethod
    def _only_text_in_replies(cls, content: Any, info: ValidationInfo) -> Any:
        if info.data.get("role") == "assistant" and not isinstance(content, str):
            raise ValueError("the assistant's message cannot have an image")
        return content


class _OfferedFunction(BaseModel):
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: dict[str, Any] | None = None


class _Tool(BaseModel):
    type: Literal["function"]
    function: _OfferedFunction


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


_Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]


class ChatBody(BaseModel):
    """The fields of a request that have an effect. A field that is null counts as absent."""

    messages: Annotated[list[_Message], BeforeValidator(_with_few_images)] = Field(
        min_length=1, max_length=MAX_MESSAGES, fail_fast=True
    )
    tools: list[_Tool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    stop: Annotated[list[_Stop], BeforeValidator(_stops)] = Field([], max_length=MAX_STOPS)
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    logprobs: bool = False
    return_token_ids: bool = False
    continue_final_message: bool = False
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()


def read_request(content: bytes) -> tuple[ChatRequest, ChatBody]:
    """Parse a body into what to sample, and the fields that shape the response."""
    fields = _fields(content)
    try:
        body = ChatBody.model_validate(fields)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        param, problem = ".".join(map(str, first["loc"])), first["msg"]
        message = f"{param}: {problem.removeprefix('Value error, ').removesuffix('.')}."
        raise RequestError(400, "invalid_value", message, param) from None
    if "functions" in fields:
        message = "functions: this older form is not served. Send `tools`."
        raise RequestError(400, "unsupported_parameter", message, "functions")
    if body.continue_final_message and body.messages[-1].tool_calls:
        message = "continue_final_message: a message with tool calls cannot be continued."
        raise RequestError(400, "invalid_value", message, "continue_final_message")
    _warn_of_ignored(fields)
    # The schemas stay as the client wrote them, since a template shows their keys in order.
    tools = [] if fields.get("tool_choice") == "none" else fields.get("tools", [])
    request = ChatRequest(
        _messages(body),
        tools,
        max_tokens=body.max_completion_tokens or body.max_tokens,
        stop=tuple(body.stop),
        logprobs=body.logprobs,
        n=body.n,
        continue_final_message=body.continue_final_message,
    )
    return request, body


def _fields(content: bytes) -> dict[str, Any]:
    try:
        # Unlike `json`, this refuses deep nesting and lone surrogates, which break tokenizing.
        fields = from_json(content, allow_inf_nan=False)
    except ValueError as error:
        raise RequestError(400, "invalid_json", f"The body is not valid JSON: {error}.") from None
    if not isinstance(fields, dict):
        raise RequestError(400, "invalid_json", "The body must be a JSON object.")
    return {name: value for name, value in fields.items() if value is not None}


def _messages(body: ChatBody) -> list[Message]:
    """The request's messages in the form that chat templates read, with no empty field."""
    messages: list[Message] = []
    called: dict[str | None, str] = {}
    for written in body.messages:
        role = "system" if written.role == "developer" else written.role
        calls = written.tool_calls or []
        called |= {call.id: call.function.name for call in calls}
        optional = {
            # OpenAI's tool message has only the call's id, and some templates show the name.
            "name": written.name or called.get(written.tool_call_id),
            "tool_call_id": written.tool_call_id,
            "tool_calls": [call.model_dump() for call in calls],
            "reasoning_content": next(
                filter(None, (getattr(written, key) for key in REASONING_KEYS)), None
            ),
        }
        given = {key: value for key, value in optional.items() if value}
        messages.append({"role": role, "content": written.content, **given})
    return messages


def _warn_of_ignored(fields: dict[str, Any]) -> None:
    reasons = {
        name: reason
        for name, (neutral, reason) in _IGNORED.items()
        if fields.get(name, neutral) != neutral
    }
    if fields.get("tool_choice", "auto") not in ("auto", "none"):
        reasons["tool_choice"] = _UNCONSTRAINED
    for name, reason in reasons.items():
        warn(f"agent's {name}", f"agent: a request sets {name}, which has no effect. {reason}")
