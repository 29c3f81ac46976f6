"""What passes between the endpoint and the code that samples: a request, a reply or a refusal."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from covey.types import Finish, Message


@dataclass(frozen=True)
class ChatRequest:
    """A validated request for replies to one conversation."""

    messages: list[Message]
    """The conversation in transformers' chat form.

    Each `content` is one string unless it has an image, a `developer` message is a `system` one,
    reasoning is under `reasoning_content`, and a tool call's `function.arguments` is a dict.
    """
    tools: list[dict[str, Any]] = field(default_factory=list)
    """The schemas of the tools on offer."""
    max_tokens: int | None = None
    """The client's limit on the reply. It may shorten the run's limit, and never lengthens it."""
    stop: tuple[str, ...] = ()
    """The client's stop strings, which end the reply as well as the run's."""
    logprobs: bool = False
    """Whether the client asks for log-probabilities, so that the reply needs `token_texts`."""
    n: int = 1
    """How many replies to sample."""
    continue_final_message: bool = False
    """Whether a last message of the assistant's begins the reply, and is not a finished turn."""


@dataclass(frozen=True)
class ChatReply:
    """One sampled reply of n tokens."""

    message: Message
    """The assistant's message, in the form of `ChatRequest.messages`. Each call has an `id`."""
    finish: Finish
    prompt_ids: Sequence[int]
    token_ids: Sequence[int]
    """[n], with any end token."""
    logprobs: Sequence[float]
    """[n], under the distribution that was sampled."""
    token_texts: Sequence[str] = ()
    """[n]: each token decoded alone. Empty unless the request has `logprobs`."""


Complete = Callable[[ChatRequest], Awaitable[list[ChatReply]]]
"""Samples all of a request's replies, on the sampler's event loop, or raises `RequestError`.

Calls may overlap. A call is cancelled if its client goes away, and must then record nothing.
"""


class RequestError(Exception):
    """A refusal of one request, which the client gets in OpenAI's form of error.

    OpenAI's clients send a request again after the statuses 408, 409, 429 and 5xx.
    """

    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param
        """The field of the request that is at fault."""
