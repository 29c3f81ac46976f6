"""The HTTP client of one vLLM server."""

import asyncio
import base64
import json
import os
import re
import ssl
from contextlib import AbstractAsyncContextManager, suppress
from time import monotonic
from typing import Any

import httpx

from covey.backends.vllm import transport
from covey.errors import InputError, RunError
from covey.runtime.credentials import redact

NAME_PREFIX = "covey-"
"""The start of every adapter name and weight version that covey gives a server."""

SCALE_OUT = "--enable-scale-out"
"""The flag that opens the route for token ids with images."""

_GET_TIMEOUT = 60.0
"""The most seconds to wait for a GET request, which computes nothing."""

_TOKEN_COUNTERS = re.compile(rb"^vllm:(?:prompt|generation)_tokens_total\b.*", re.MULTILINE)
"""The lines of `/metrics` that change for as long as a server computes."""
_CHECKS_PER_TIMEOUT = 4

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


class NoImages(RunError):
    """A server was started without the route that takes images."""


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
        self.timeout = timeout
        self._headers = {"Content-Type": "application/json", **_authorization(self.address)}
        self._tls = ssl.create_default_context() if self.address.scheme == "https" else None
        self._urls: dict[str, httpx.URL] = {}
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
        self._worked_at = self._counted_at = 0.0
        self._counters: list[bytes] = []
        self._counting = asyncio.Lock()

    async def refresh(self) -> None:
        """Ask the server for its model, context length, adapters and weight version."""
        reply = await self.get("/v1/models")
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
            return str((await self.get("/weight_info"))["weight_version"])
        except (KeyError, TypeError):
            raise ServerError("it does not name its weights as vLLM does") from None
        except ServerError as error:
            if error.status == httpx.codes.NOT_FOUND:
                return None
            raise

    async def fetch_config(self, section: str) -> dict[str, Any]:
        """One section of the server's configuration. It needs development mode."""
        try:
            config = (await self.get("/server_info?config_format=json"))["vllm_config"]
            return dict(config.get(section) or {})
        except (KeyError, TypeError, AttributeError):
            raise ServerError("it does not show its configuration as vLLM does") from None

    async def healthy(self) -> bool:
        try:
            await self.get("/health")
        except (ServerError, BadRequest):
            return False
        return True

    async def get(self, path: str) -> Any:
        """Return the JSON at a path, or None if the reply has none."""
        return _json(await self._timed("GET", path, None, min(self.timeout, _GET_TIMEOUT)))

    async def post(self, path: str, body: Any = None) -> Any:
        """Post a JSON body. Return the reply's JSON, or None if it has none."""
        return _json(await self._timed("POST", path, body, self.timeout))

    async def complete(self, body: Body, path: str = "/v1/completions") -> bytearray:
        """Post a request for a completion, and return the reply's text.

        A completion may be long, or wait in a queue. So it times out only when the server has
        computed no token, for any request, for `timeout` seconds.
        """
        start = monotonic()
        reply = asyncio.create_task(self._request("POST", path, body))
        try:
            while not (await asyncio.wait([reply], timeout=self.timeout / _CHECKS_PER_TIMEOUT))[0]:
                await self._check_progress()
                if monotonic() - max(start, self._worked_at) > self.timeout and not reply.done():
                    message = f"it has shown no progress for {self.timeout:g} s (sampler.timeout)"
                    if not self._counters:
                        message += ", and its /metrics count no tokens, as with --disable-log-stats"
                    raise ServerTimeout(message)
        finally:
            reply.cancel()
        content, self._worked_at = reply.result(), monotonic()
        return content

    async def _check_progress(self) -> None:
        """Note whether the server's token counters have moved. Waiting requests share one look."""
        async with self._counting:
            if monotonic() - self._counted_at < self.timeout / _CHECKS_PER_TIMEOUT:
                return
            with suppress(ServerError, BadRequest):
                metrics = await self._timed(
                    "GET", "/metrics", None, min(self.timeout, _GET_TIMEOUT)
                )
                if (counters := _TOKEN_COUNTERS.findall(metrics)) != self._counters:
                    self._counters, self._worked_at = counters, monotonic()
            self._counted_at = monotonic()

    async def _timed(self, method: str, path: str, body: Any, seconds: float) -> bytearray:
        try:
            async with asyncio.timeout(seconds):
                return await self._request(method, path, body)
        except TimeoutError:
            raise ServerTimeout(f"{path} had no reply within {seconds:g} seconds") from None

    async def _request(self, method: str, path: str, body: Any) -> bytearray:
        if path not in self._urls:
            self._urls[path] = httpx.URL(str(self.address).rstrip("/") + path)
        sent = b"" if body is None else json.dumps(body, separators=(",", ":")).encode()
        try:
            status, content = await transport.exchange(
                method, self._urls[path], self._headers, sent, self._tls
            )
        except OSError as error:
            raise ServerError(f"{type(error).__name__}: {error}".rstrip(": .")) from None
        if httpx.codes.is_success(status):
            return content
        message = _error_message(_json(content)) or httpx.codes.get_reason_phrase(status)
        if status == httpx.codes.FORBIDDEN and SCALE_OUT in message:
            raise NoImages(f"{self.name} takes no images. Restart it with {SCALE_OUT}, and resume.")
        if status in (httpx.codes.UNAUTHORIZED, httpx.codes.FORBIDDEN):
            raise InputError(f"{self.name} wants an API key. Put the right one in VLLM_API_KEY.")
        if status in (httpx.codes.BAD_REQUEST, httpx.codes.UNPROCESSABLE_ENTITY):
            raise BadRequest(f"{self.name} refuses a request to {path}: {message}")
        raise ServerError(f"{path} gave {status}, {message}", status)


def _authorization(address: httpx.URL) -> dict[str, str]:
    """The header for a password in the address, or else for `VLLM_API_KEY`."""
    if address.userinfo:
        login = base64.b64encode(f"{address.username}:{address.password}".encode()).decode()
        return {"Authorization": f"Basic {login}"}
    key = os.environ.get("VLLM_API_KEY", "").strip()
    return {"Authorization": f"Bearer {key}"} if key else {}


def _json(content: bytearray) -> Any:
    try:
        return json.loads(content)
    except ValueError:
        return None


def _error_message(reply: Any) -> str:
    """The text of an error reply, however deeply it is nested, on one line."""
    while isinstance(reply, dict):
        reply = reply.get("error") or reply.get("message") or reply.get("detail")
    return " ".join(str(reply or "").split())[:500].rstrip(".")
