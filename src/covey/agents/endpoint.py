"""The OpenAI-compatible HTTP server on loopback, which routes each request by its episode's key."""

import asyncio
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from reprlib import repr as brief
from typing import Any

import uvicorn

from covey.agents.protocol import ChatReply, ChatRequest, Complete, RequestError
from covey.agents.requests import read_request
from covey.agents.responses import Response, chat_response, error_response, models_response
from covey.agents.session import Session, invalid_key
from covey.runtime.credentials import MARK
from covey.runtime.event_loop import EventLoopThread

HOST = "127.0.0.1"
MAX_BODY_BYTES = 64 * 2**20

_Event = dict[str, Any]


class Endpoint:
    """A server for all of a run's episodes.

    It has its own thread. The sampler's event loop takes one turn for each decode step, and none
    between rollouts, so there every stage of a request would wait for a token, or for ever.
    """

    def __init__(self, model: str) -> None:
        self._model = model
        self._sessions: dict[bytes, Session] = {}
        # asyncio turns Nagle's algorithm off only if the socket names TCP. It costs 40 ms a reply.
        listener = socket.socket(proto=socket.IPPROTO_TCP)
        listener.bind((HOST, 0))
        listener.listen(socket.SOMAXCONN)
        self.base_url = f"http://{HOST}:{listener.getsockname()[1]}/v1"
        config = uvicorn.Config(
            self._handle,
            interface="asgi3",
            http="h11",  # It limits the size of the URL and the headers, and httptools does not.
            ws="none",
            lifespan="off",
            proxy_headers=False,
            access_log=False,
            log_config=None,
            timeout_keep_alive=120,  # Longer than clients keep a connection, so they close first.
            timeout_graceful_shutdown=1,
        )
        self._server = uvicorn.Server(config)
        self._thread = EventLoopThread("covey-endpoint")
        self._serving = self._thread.submit(self._server.serve([listener]))

    @asynccontextmanager
    async def session(self, complete: Complete) -> AsyncIterator[Session]:
        """Issue a key, and while the block runs, answer its requests with `complete`."""
        session = Session(complete)
        self._sessions[session.key.encode()] = session
        try:
            yield session
        finally:
            del self._sessions[session.key.encode()]
            await session.end()

    def close(self) -> None:
        self._server.should_exit = True
        self._serving.result()
        self._thread.close()

    async def _handle(
        self,
        scope: _Event,
        receive: Callable[[], Awaitable[_Event]],
        send: Callable[[_Event], Awaitable[None]],
    ) -> None:
        """The ASGI application."""
        request = _HttpRequest(scope, receive)
        with suppress(_Disconnected):
            try:
                response = await self._route(request)
            except RequestError as error:
                response = error_response(error)
            headers = {
                b"content-type": response.media_type,
                b"content-length": b"%d" % len(response.content),
                b"x-should-retry": b"false",  # No refusal here is one that passes.
            }
            start = {"status": response.status, "headers": headers.items()}
            await send({"type": "http.response.start", **start})
            await send({"type": "http.response.body", "body": response.content, "more_body": True})
            # A client that is cut off while it sends would miss the refusal, and try again.
            await request.discard_body()
            await send({"type": "http.response.body"})

    async def _route(self, request: "_HttpRequest") -> Response:
        key = request.headers.get(b"authorization", b"").rpartition(b" ")[2]
        if (session := self._sessions.get(key)) is None:
            raise invalid_key()
        if request.route == "GET /v1/models":
            return models_response(self._model)
        if request.route != "POST /v1/chat/completions":
            raise _unknown_route(request.route)
        # Messages are stored, and a tool's output may quote the key.
        content = (await request.body()).replace(key, MARK.encode())
        try:
            chat, body = read_request(content)
            replies = await _sample(session, chat, request)
        except RequestError as refusal:
            session.retries.refused(refusal, len(content))
            raise
        session.retries.answered()
        return chat_response(replies, body, self._model)


class _Disconnected(Exception):
    """The client has gone, so there is nobody to respond to."""


class _HttpRequest:
    """One request, as ASGI delivers it."""

    def __init__(self, scope: _Event, receive: Callable[[], Awaitable[_Event]]) -> None:
        self.route = f"{scope['method']} {scope['path'].rstrip('/')}"
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self._receive = receive
        self._more_body = True

    async def body(self) -> bytes:
        """Read the body. One that passes the limit is refused as soon as that is known."""
        declared, body = int(self.headers.get(b"content-length", 0)), bytearray()
        while max(declared, len(body)) <= MAX_BODY_BYTES:
            if not self._more_body:
                return bytes(body)
            body += await self._next_chunk()
        message = f"A request may have {MAX_BODY_BYTES // 2**20} MB. Send a shorter history."
        raise RequestError(413, "request_too_large", message)

    async def discard_body(self) -> None:
        while self._more_body:
            await self._next_chunk()

    async def disconnected(self) -> None:
        """Once the body is read, wait until the client closes the connection."""
        await self._receive()

    async def _next_chunk(self) -> bytes:
        event = await self._receive()
        if event["type"] == "http.disconnect":
            raise _Disconnected
        self._more_body = event["more_body"]
        chunk: bytes = event["body"]
        return chunk


async def _sample(session: Session, chat: ChatRequest, request: _HttpRequest) -> list[ChatReply]:
    """Sample the request's replies, and stop if the client goes away or the episode ends."""
    replies = asyncio.wrap_future(session.submit(chat))
    gone, ended = asyncio.create_task(request.disconnected()), asyncio.wrap_future(session.ended)
    waits: list[asyncio.Future[Any]] = [replies, gone, ended]
    try:
        done, _ = await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for each in waits:
            each.cancel()
    if replies in done and not replies.cancelled():
        return replies.result()
    raise _Disconnected if gone in done else invalid_key()


def _unknown_route(route: str) -> RequestError:
    message = f"{brief(route)} is not served. POST /v1/chat/completions and GET /v1/models are."
    if route.startswith("POST /v1/responses"):
        message += (
            " Call client.chat.completions.create, or choose your framework's chat completions "
            "model, such as OpenAIChatCompletionsModel."
        )
    return RequestError(404, "unknown_url", message)
