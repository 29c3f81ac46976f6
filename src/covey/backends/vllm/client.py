"""The HTTP client of one vLLM server, and the requests and replies of `/v1/completions`.

A reply is checked closely before it is trained on. One that fails a check is a `ServerError`, so
the request is retried.
"""

import asyncio
import os
import ssl
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, contextmanager
from typing import Any

import httpx
import torch
from torch import Tensor
from torch.nn import functional

from covey.errors import InputError, RunError
from covey.models.source import ModelSource
from covey.runtime.credentials import redact
from covey.types import NO_TOKEN, Completion, Request, Sampling, TopK

NAME_PREFIX = "covey-"
"""The start of every adapter name and weight version that covey gives a server."""

_GET_TIMEOUT = 60.0
"""The most seconds to wait for a GET request, which computes nothing."""

MASKED = -9999.0
"""JSON has no infinity, so vLLM writes this for a token that truncation removed."""

_TOLERANCE = 1e-5

Body = dict[str, Any]


class ServerError(Exception):
    """A server gave no usable answer. A retry, or another server, may succeed."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class ServerTimeout(ServerError):
    """A server did not reply in time."""


class BadRequest(RunError):
    """A server rejected a request with status 400 or 422, so a retry would fail too."""


def parse_url(url: str) -> httpx.URL:
    """Parse a server's address. Its OpenAI address, which ends in `/v1`, is accepted too."""
    try:
        parsed = httpx.URL(url.rstrip("/").removesuffix("/v1"))
        if parsed.scheme in ("http", "https") and parsed.host and (parsed.port or 0) < 2**16:
            return parsed
    except httpx.InvalidURL:
        pass
    raise InputError(f"{redact(url)!r} is no server's address. Write it as in http://node1:8000.")


class VllmClient:
    """Makes HTTP calls to one vLLM server, and records the model and weights that it holds."""

    def __init__(self, url: str, timeout: float) -> None:
        self.address = parse_url(url)
        self.name = redact(str(self.address))
        self._timeout = timeout
        key = os.environ.get("VLLM_API_KEY")
        self._client = httpx.AsyncClient(
            base_url=self.address,
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=None,
            # httpx's pool takes quadratic time over idle connections, and vLLM soon closes them.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            # Plain HTTP has nothing to verify, and certificates are slow to load.
            verify=ssl.create_default_context() if self.address.scheme == "https" else False,
            trust_env=False,  # A cluster's web proxy does not reach its nodes.
        )
        self.model = ""
        """The name under which the server serves its model."""
        self.root = ""
        """The hub id or folder that the server was started with."""
        self.context = 0
        self.adapters: list[str] = []
        self.weight_version: str | None = None
        """The name of the server's weights. None without development mode: they cannot change."""
        self.reloads = 0
        """How often covey has begun to replace the server's full weights."""
        self.flags_checked = False
        """The server's flags were found to be right, and it has not failed since."""
        self.scoring_lock: AbstractAsyncContextManager[Any] = asyncio.Lock()
        """Held around a request for scores. With LoRA enabled, vLLM 0.32's engine for CPUs dies
        if one shares its batch."""

    async def refresh(self) -> None:
        """Ask the server for its model, context length, adapters and weight version."""
        reply = await self._call("GET", "/v1/models")
        try:
            base, *adapters = reply["data"]
            self.model, self.root = base["id"], base["root"]
            self.context = int(base["max_model_len"])
            self.adapters = [card["id"] for card in adapters]
        except (KeyError, TypeError, ValueError):
            raise ServerError("it does not list its models as vLLM does") from None
        self.weight_version = await self.fetch_weight_version()

    async def fetch_weight_version(self) -> str | None:
        try:
            return str((await self._call("GET", "/weight_info"))["weight_version"])
        except (KeyError, TypeError):
            raise ServerError("it does not name its weights as vLLM does") from None
        except ServerError as error:
            if error.status == httpx.codes.NOT_FOUND:
                return None
            raise

    async def healthy(self) -> bool:
        try:
            await self._call("GET", "/health")
        except (ServerError, BadRequest):
            return False
        return True

    async def post(self, path: str, body: Any = None) -> Any:
        """Post a JSON body. Return the reply's JSON, or None if it has none."""
        return await self._call("POST", path, body)

    async def close(self) -> None:
        await self._client.aclose()

    async def _call(self, method: str, path: str, body: Any = None) -> Any:
        seconds = self._timeout if method == "POST" else min(self._timeout, _GET_TIMEOUT)
        try:
            async with asyncio.timeout(seconds):
                response = await self._client.request(method, path, json=body)
        except TimeoutError:
            raise ServerTimeout(f"{path} had no reply within {seconds:g} seconds") from None
        except (httpx.HTTPError, OSError) as error:
            raise ServerError(f"{type(error).__name__}: {error}".rstrip(": .")) from None
        try:
            reply = response.json()
        except ValueError:
            reply = None
        if response.is_success:
            return reply
        if response.status_code in (httpx.codes.UNAUTHORIZED, httpx.codes.FORBIDDEN):
            raise InputError(f"{self.name} wants an API key. Put the right one in VLLM_API_KEY.")
        message = _error_message(reply) or response.reason_phrase
        if response.status_code in (httpx.codes.BAD_REQUEST, httpx.codes.UNPROCESSABLE_ENTITY):
            raise BadRequest(f"{self.name} refuses a request to {path}: {message}")
        raise ServerError(f"{path} gave {response.status_code}, {message}", response.status_code)


def _error_message(reply: Any) -> str:
    """The text of an error reply, however deeply it is nested, on one line."""
    while isinstance(reply, dict):
        reply = reply.get("error") or reply.get("message") or reply.get("detail")
    return " ".join(str(reply or "").split())[:500].rstrip(".")


def sampling_parameters(sampling: Sampling) -> Body:
    """All of vLLM's sampling parameters, so that none falls back to a default of the server's."""
    return {
        "temperature": sampling.temperature,
        "top_k": sampling.top_k,
        "top_p": sampling.top_p,
        "repetition_penalty": sampling.repetition_penalty,
        "min_p": 0.0,
        "presence_penalty": 0.0,
        "frequency_penalty": 0.0,
        "watermarking": False,
    }


def sampling_body(request: Request, source: ModelSource) -> Body:
    """The request for one completion, with token ids in and out."""
    specials = (token for token, text in source.special_tokens.items() if text in request.stop)
    return sampling_parameters(request.sampling) | {
        "prompt": list(request.prompt),
        "max_tokens": request.max_tokens,
        "seed": request.seed,
        "logprobs": min(request.top_logprobs, source.vocabulary),
        # The end tokens are the student's, whichever model the server was started with.
        "ignore_eos": True,
        "stop_token_ids": sorted({*source.end_tokens, *specials}),
        "stop": list(request.stop),
        "return_token_ids": True,
        "return_tokens_as_token_ids": True,
    }


def scoring_body(tokens: Sequence[int], mask: Sequence[int]) -> Body:
    """The request for the prompt log-probabilities of `tokens`, up to the last masked token."""
    end = max(at for at, scored in enumerate(mask) if scored) + 1
    prompt = list(tokens[:end])
    return {"prompt": prompt, "max_tokens": 1, "prompt_logprobs": 0, "return_token_ids": True}


def parse_completion(reply: Any, body: Body, request: Request, source: ModelSource) -> Completion:
    """Check the reply to a `sampling_body`, and convert it."""
    with parsing_reply():
        choice = _choice(reply, body)
        tokens, recorded = choice["token_ids"], choice["logprobs"]
        _require(all(type(t) is int and 0 <= t < source.vocabulary for t in tokens), "unknown ids")
        _require(len(tokens) == reply["usage"]["completion_tokens"], "too few ids")
        _require(_has_valid_end(choice, body, source), "a completion that breaks off or runs on")
        _require(recorded["tokens"] == [f"token_id:{t}" for t in tokens], "others' probabilities")
        logprobs = _logprobs(recorded["token_logprobs"], len(tokens))
        _require(bool(logprobs.isfinite().all()), "a sampled token that has no probability")
        head = None
        if request.top_logprobs:
            head = _top_k(recorded["top_logprobs"], tokens, body["logprobs"], request)
            _require(int(head.ids.max()) < source.vocabulary, "unknown ids")
        return Completion(tokens, logprobs, None, head, choice["finish_reason"], request.version)


def parse_scores(reply: Any, body: Body, mask: Sequence[int]) -> Tensor:
    """The log-probabilities [n] of the masked tokens, from the reply to a `scoring_body`."""
    with parsing_reply():
        rows = zip(_choice(reply, body)["prompt_logprobs"], body["prompt"], strict=True)
        asked = (pair for pair, scored in zip(rows, mask, strict=False) if scored)
        return _logprobs([row[str(token)]["logprob"] for row, token in asked], sum(mask))


@contextmanager
def parsing_reply() -> Iterator[None]:
    """Turn any error that a reply of the wrong shape causes in the block into a `ServerError`."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise ServerError(f"its reply is malformed ({type(error).__name__}: {error})") from None


def _require(holds: bool, defect: str) -> None:
    if not holds:
        raise ServerError(f"its reply has {defect}")


def _choice(reply: Any, body: Body) -> Any:
    """The reply's only choice, checked to be for the weights and the prompt that were sent."""
    [choice] = reply["choices"]
    _require(reply["model"] == body["model"], "the name of other weights")
    _require(choice["prompt_token_ids"] == body["prompt"], "another prompt")
    return choice


def _has_valid_end(choice: Any, body: Body, source: ModelSource) -> bool:
    """Whether a completion ends at its first end token, at a stop string, or at `max_tokens`."""
    tokens, ends, most = choice["token_ids"], set(body["stop_token_ids"]), body["max_tokens"]
    if not 0 < len(tokens) <= most or not ends.isdisjoint(tokens[:-1]):
        return False
    if choice["finish_reason"] != "stop":
        return choice["finish_reason"] == "length" and len(tokens) == most
    if tokens[-1] in ends:
        return True
    # Decoded apart from its prompt, a completion may lose a leading space.
    return (stop := choice["stop_reason"]) in body["stop"] and stop.strip() in source.decode(tokens)


def _logprobs(values: Sequence[Any], count: int) -> Tensor:
    """Check `count` log-probabilities, or rows of them, and turn `MASKED` into minus infinity."""
    logprobs = torch.tensor(values, dtype=torch.float32)
    _require(len(logprobs) == count, "too few or too many log-probabilities")
    _require(bool((logprobs <= _TOLERANCE).all()), "values that are no log-probabilities")
    return logprobs.masked_fill(logprobs <= MASKED, -torch.inf)


def _top_k(
    rows: Sequence[Mapping[str, float]], tokens: Sequence[int], asked: int, request: Request
) -> TopK:
    """Convert rows of `asked` likeliest tokens into a sorted `TopK`, [tokens, top_logprobs]."""
    ids, values = [], []
    for row, token in zip(rows, tokens, strict=True):
        # A row also holds the sampled token, where that is not among the likeliest.
        extra = f"token_id:{token}" if len(row) > asked else None
        names = [name for name in row if name != extra]
        _require(len(names) == asked, "a head of the wrong size")
        ids.append([int(name.removeprefix("token_id:")) for name in names])
        values.append([row[name] for name in names])
    logprobs, order = _logprobs(values, len(tokens)).sort(dim=1, descending=True, stable=True)
    likeliest = torch.tensor(ids).gather(1, order)
    _require(int(likeliest.min()) >= 0, "unknown ids")
    padding = (0, request.top_logprobs - asked)
    holds_all = logprobs[:, -1].isinf() | (logprobs.double().exp().sum(1) > 1 - _TOLERANCE)
    return TopK(
        functional.pad(likeliest.masked_fill(logprobs.isinf(), NO_TOKEN), padding, value=NO_TOKEN),
        functional.pad(logprobs, padding, value=-torch.inf),
        holds_all & request.sampling.truncates,
    )
