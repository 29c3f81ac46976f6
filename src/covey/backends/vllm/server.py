"""HTTP calls to one vLLM server."""

import asyncio
import os
import ssl
from contextlib import AbstractAsyncContextManager
from typing import Any

import httpx

from covey.errors import InputError, RunError
from covey.run.credentials import redact

OURS = "covey-"
"""Begins the name of every adapter and of all weights that covey gives a server."""

_QUICK = 60.0
"""Seconds for a call that computes nothing."""


class Fault(Exception):
    """A server gave no usable answer. Another try, or another server, may."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class Timeout(Fault):
    """No reply came in time."""


class Refusal(RunError):
    """A server understood a request and will not serve it, however often it is asked."""


def address(url: str) -> httpx.URL:
    """People know a server by its OpenAI address too, which ends in `/v1`."""
    try:
        parsed = httpx.URL(url.rstrip("/").removesuffix("/v1"))
        if parsed.scheme in ("http", "https") and parsed.host and (parsed.port or 0) < 2**16:
            return parsed
    except httpx.InvalidURL:
        pass
    raise InputError(f"{redact(url)!r} is no server's address. Write it as in http://node1:8000.")


class Server:
    def __init__(self, url: str, timeout: float) -> None:
        self.address = address(url)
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
        """The name that it serves its model under."""
        self.root = ""
        """The hub id or folder that it was started with."""
        self.context = 0
        self.adapters: list[str] = []
        self.label: str | None = None
        """Names the weights that it holds. None outside development mode, where they are fixed."""
        self.reloads = 0
        self.checked = False
        """Its flags were right, and it has not failed since."""
        self.scoring: AbstractAsyncContextManager[Any] = asyncio.Lock()
        """Held around a request for scores. With LoRA enabled, vLLM 0.32's engine for CPUs dies
        if one shares its batch."""

    async def introduce(self) -> None:
        """Ask what it holds now."""
        reply = await self._call("GET", "/v1/models")
        try:
            own, *adapters = reply["data"]
            self.model, self.root, self.context = own["id"], own["root"], int(own["max_model_len"])
            self.adapters = [card["id"] for card in adapters]
        except (KeyError, TypeError, ValueError):
            raise Fault("it does not list its models as vLLM does") from None
        self.label = await self.current_label()

    async def current_label(self) -> str | None:
        try:
            return str((await self._call("GET", "/weight_info"))["weight_version"])
        except (KeyError, TypeError):
            raise Fault("it does not name its weights as vLLM does") from None
        except Fault as fault:
            if fault.status == httpx.codes.NOT_FOUND:
                return None
            raise

    async def healthy(self) -> bool:
        try:
            await self._call("GET", "/health")
        except (Fault, Refusal):
            return False
        return True

    async def post(self, path: str, body: Any = None) -> Any:
        """The reply's JSON, or None if it has none."""
        return await self._call("POST", path, body)

    async def close(self) -> None:
        await self._client.aclose()

    async def _call(self, method: str, path: str, body: Any = None) -> Any:
        seconds = self._timeout if method == "POST" else min(self._timeout, _QUICK)
        try:
            async with asyncio.timeout(seconds):
                response = await self._client.request(method, path, json=body)
        except TimeoutError:
            raise Timeout(f"{path} had no reply within {seconds:g} seconds") from None
        except (httpx.HTTPError, OSError) as error:
            raise Fault(f"{type(error).__name__}: {error}".rstrip(": .")) from None
        try:
            reply = response.json()
        except ValueError:
            reply = None
        if response.is_success:
            return reply
        if response.status_code in (httpx.codes.UNAUTHORIZED, httpx.codes.FORBIDDEN):
            raise InputError(f"{self.name} wants an API key. Put the right one in VLLM_API_KEY.")
        said = _complaint(reply) or response.reason_phrase
        if response.status_code in (httpx.codes.BAD_REQUEST, httpx.codes.UNPROCESSABLE_ENTITY):
            raise Refusal(f"{self.name} refuses a request to {path}: {said}")
        raise Fault(f"{path} gave {response.status_code}, {said}", response.status_code)


def _complaint(reply: Any) -> str:
    while isinstance(reply, dict):
        reply = reply.get("error") or reply.get("message") or reply.get("detail")
    return " ".join(str(reply or "").split())[:500].rstrip(".")
