"""What every request passes before anything parses it: the key, and limits on its body."""

from hmac import compare_digest

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from covey.errors import InputError
from covey.serve import bodies
from covey.serve.batches import Bounds
from covey.serve.refusals import TooLarge, shortened

DOWNLOADS = "/download/"
"""Links under here are signed instead, since the SDK fetches them with no key."""

# The first is protobuf, which its route checks. The second is never read.
_NOT_PARSED_AS_JSON = ("/api/v1/forward_backward", "/api/v1/telemetry")


class Gate:
    def __init__(self, app: ASGIApp, key: str, bounds: Bounds) -> None:
        self._app = app
        self._key = key.encode()
        self._bounds = bounds

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        if scope["method"] == "GET" and scope["path"].startswith(DOWNLOADS):
            return await self._app(scope, receive, send)
        if not compare_digest(dict(scope["headers"]).get(b"x-api-key", b""), self._key):
            detail = "Wrong key. Set TINKER_API_KEY to the server's."
            return await JSONResponse({"detail": detail}, 401)(scope, receive, send)

        try:
            unread: list[Message] = [
                {"type": "http.request", "body": await self._body(Request(scope, receive))}
            ]
        except ClientDisconnect:
            return
        except InputError as error:
            detail, status = shortened(str(error)), getattr(error, "status", 400)
            return await JSONResponse({"detail": detail}, status)(scope, receive, send)

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        await self._app(scope, replay, send)

    async def _body(self, request: Request) -> bytes:
        """The request's body, once it is known to be cheap to parse."""
        bounds, is_json = self._bounds, request.scope["path"] not in _NOT_PARSED_AS_JSON
        most = min(bounds.size, bodies.most_prompt_bytes(bounds.tokens)) if is_json else bounds.size
        chunks, size = [], 0
        # Read to the end regardless: a client that is cut off sees no answer, and tries again.
        async for chunk in request.stream():
            size += len(chunk)
            if size <= most:
                chunks.append(chunk)
        too_large = f"The request has {size / 2**20:.1f} MB, which is too large."
        if size > bounds.size:
            raise TooLarge(
                f"{too_large} Send less at a time, or raise the server's limits.request_mb."
            )
        if size > most:
            raise InputError(f"{too_large} A prompt may have {bounds.tokens} tokens.")
        if request.headers.get("content-encoding", "identity") != "identity":
            raise InputError("Content-Encoding: this server takes no compressed body.")
        body = b"".join(chunks)
        if is_json and body:
            bodies.check_json(body, bounds.tokens)
        return body
