"""Play episodes on an OpenEnv server, each over its own WebSocket, which is the server's session.

The server's action schema decides how the policy acts:

- With one text field, the reply is the action.
- With any other fields, the policy calls a tool named `step`.
- With MCP's tool call, the policy calls the tools that the server lists.

Only OpenEnv's protocol is used. Its package would bring a web interface and an MCP server with it.
"""

import asyncio
import json
import math
import re
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from importlib.util import find_spec
from reprlib import repr as brief
from time import monotonic
from typing import TYPE_CHECKING, Any

import httpx

from covey.data.content import Content
from covey.envs.calls import TIMED_OUT, EnvError
from covey.envs.content import is_image, with_images_shown
from covey.envs.tools import DescribedTool
from covey.envs.wrappers import checked_reward, opening, row_seed
from covey.errors import BadImage, InputError, suggest
from covey.images import as_image, is_encoded_image, joined
from covey.runtime.hosts import is_loopback
from covey.types import Example, Message, Step

if TYPE_CHECKING:
    from websockets.asyncio.client import ClientConnection

_MOST_MESSAGE_BYTES = 100 * 2**20
_RETRY_SECONDS = 0.5
"""How often a full server is asked again, in case another client has left it."""
_TIMEOUTS_TO_FINISH = 10
"""How many times `env_timeout` a server may take to finish a call that covey has given up on."""
_REJECTED_BY_VALIDATOR = re.compile(r"Unable to serialize unknown type: .*(Value|Assertion)Error")
"""OpenEnv 0.10 fails so when it reports that an action's own pydantic validator has raised."""

Json = dict[str, Any]


class ServerFull(EnvError):
    """The server has as many sessions as it allows."""


class OpenEnvServer:
    """One OpenEnv server: its address, its action schema, and the queue for its sessions."""

    def __init__(
        self,
        url: str,
        /,
        *,
        headers: Mapping[str, str] | None = None,
        action: str | None = None,
        observation: Sequence[str] | str | None = None,
    ) -> None:
        """The keywords are `env.options`, which docs/environments.md describes."""
        self._url = _checked_url(url)
        if find_spec("websockets") is None:
            raise InputError("env: an OpenEnv server needs a library: run pip install websockets.")
        if not isinstance(headers, Mapping | None):
            raise InputError("env.options.headers must be a table of names and values.")
        self.name = f"{self._url.scheme}://{self._url.netloc.decode()}"
        """The address for messages, with no credentials."""
        self.action_field = action
        self.shown_fields = [observation] if isinstance(observation, str) else observation
        self._headers = dict(headers or {})
        self._use_proxy = not is_loopback(self._url.host)
        self._action_schema: Json | None = None
        self._sessions = 0
        self._last_session_ended = 0.0
        self._last_abandoned = -math.inf
        self._queue = asyncio.Lock()
        self._freed = asyncio.Semaphore(0)

    async def connect(self) -> "ClientConnection":
        from websockets.asyncio.client import connect
        from websockets.exceptions import WebSocketException

        secure = self._url.scheme == "https"
        try:
            return await connect(
                str(self._endpoint("ws").copy_with(scheme="wss" if secure else "ws")),
                additional_headers=self._headers,
                ssl=self._ssl_context if secure else None,
                proxy=True if self._use_proxy else None,
                max_size=_MOST_MESSAGE_BYTES,
                # A server that is busy with a step answers no ping. env_timeout is the only limit.
                open_timeout=None,
                ping_timeout=None,
            )
        except (OSError, WebSocketException) as error:
            raise EnvError("no OpenEnv server answers", f"{self.name}: {error}") from None

    async def action_schema(self) -> Json:
        if self._action_schema is None:
            url = self._endpoint("schema")
            async with httpx.AsyncClient(
                auth=(url.username, url.password) if url.userinfo else None,
                headers=self._headers,
                verify=self._ssl_context,
                trust_env=self._use_proxy,
                timeout=None,
            ) as client:
                response = await client.get(url.copy_with(userinfo=b""))  # httpx logs the URL.
            if not response.is_success:
                cause = f"{self.name} answered /schema with HTTP {response.status_code}"
                raise EnvError("the server has no action schema", cause)
            self._action_schema = response.json()["action"]
        return self._action_schema

    async def admit(self, begin: Callable[[], Awaitable[Any]], timeout: float) -> Any:
        """Call `begin` until the server has room for its session. Call `leave` after that session.

        Waiting for this run's other episodes has no time limit, since each of their calls has one.
        """
        arrived = monotonic()
        while True:
            try:
                result = await begin()
            except ServerFull as error:
                async with self._queue:
                    waited = monotonic() - max(arrived, self._last_session_ended)
                    may_finish = monotonic() - self._last_abandoned < _TIMEOUTS_TO_FINISH * timeout
                    if not (self._sessions or may_finish) and waited > timeout:
                        cause = f"other clients or hung calls have filled {self.name}. {error}"
                        raise EnvError(f"waiting for a session {TIMED_OUT}", cause) from None
                    with suppress(TimeoutError):
                        await asyncio.wait_for(self._freed.acquire(), _RETRY_SECONDS)
            else:
                self._sessions += 1
                return result

    def leave(self) -> None:
        """Note that a session has ended, and let the next episode in the queue try."""
        self._sessions -= 1
        self._last_session_ended = monotonic()
        if self._queue.locked():
            self._freed.release()

    def abandon(self) -> None:
        """Note a call that was given up on. The server holds its session until the call returns."""
        self._last_abandoned = monotonic()

    def _endpoint(self, name: str) -> httpx.URL:
        return self._url.copy_with(path=f"{self._url.path.rstrip('/')}/{name}", fragment=None)

    @cached_property
    def _ssl_context(self) -> Any:
        return httpx.create_ssl_context()  # Loading the certificates takes longer than a step.


class OpenEnvWrapper:
    """One episode's session on an OpenEnv server, with covey's interface."""

    def __init__(self, server: OpenEnvServer) -> None:
        self.server = server
        self._socket: ClientConnection | None = None
        self._awaits_answer = False
        self._fields: Json = {}
        """The schema of each field of an action."""
        self._text_field: str | None = None
        self._tools: list[DescribedTool] = []

    async def reset(self, example: Example) -> list[Message]:
        await self.close()  # The connection of an earlier try, which found the server full.
        self._socket = await self.server.connect()
        result = await self._request("reset", {**example.columns, "seed": row_seed(example)})
        if result.get("done"):
            raise EnvError("reset ended the episode", "the server says `done` before any action")
        schema = await self.server.action_schema()
        fields = self._fields = _without_metadata(schema.get("properties", {}))
        self._text_field = self.server.action_field or _text_field(fields, schema)
        if self._text_field and fields and self._text_field not in fields:
            cause = f"{self._text_field!r}. {suggest(self._text_field, fields)}"
            raise EnvError("env.options.action is no field of the server's action", cause)
        if not self._text_field:
            lists_tools = not fields or {"tool_name", "arguments"} <= fields.keys()
            self._tools = await self._listed_tools() if lists_tools else [self._step_tool(schema)]
        return opening(example, self._shown(result["observation"]))

    async def step(self, completion_content: str) -> Step:
        if self._text_field is None:  # The policy acts through tools, and has called none.
            return Step(done=True)
        return await self._act({self._text_field: completion_content})

    def described_tools(self) -> list[DescribedTool]:
        return self._tools

    async def close(self) -> None:
        """End the session. The server hangs up once the session's place is free."""
        from websockets.exceptions import ConnectionClosed

        socket, self._socket = self._socket, None
        if socket is None:
            return
        try:
            if self._awaits_answer:
                self.server.abandon()
            else:
                with suppress(ConnectionClosed):
                    await socket.send(json.dumps({"type": "close"}))
                await socket.wait_closed()
        finally:
            socket.transport.abort()

    async def _listed_tools(self) -> list[DescribedTool]:
        observation = (await self._request("step", {"type": "list_tools"}))["observation"]
        if not observation.get("tools"):
            raise EnvError("the server lists no tools", f"it answered {brief(observation)}")
        return [
            DescribedTool(
                _tool_schema(tool["name"], tool["description"], tool["input_schema"]),
                partial(self._call_tool, tool["name"]),
            )
            for tool in observation["tools"]
        ]

    def _step_tool(self, schema: Json) -> DescribedTool:
        kept = {key: value for key, value in schema.items() if key in ("required", "$defs")}
        parameters = {"type": "object", "properties": self._fields, **kept}
        description = schema.get("description", "Take an action.")
        return DescribedTool(_tool_schema("step", description, parameters), self._act)

    async def _act(self, action: Json) -> Step:
        answer = await self._exchange("step", action)
        if mistakes := _mistakes(answer, {*action, *self._fields}):
            return Step([{"role": "user", "content": f"Error: bad action. {mistakes}."}])
        result = _result("step", answer)
        return _as_step(result, self._shown(result["observation"]))

    async def _call_tool(self, name: str, arguments: Json) -> Step:
        action = {"type": "call_tool", "tool_name": name, "arguments": arguments}
        result = await self._request("step", action)
        observation = result["observation"]
        if error := observation.get("error"):
            if error["error_type"] in ("timeout", "transport_error"):
                how = TIMED_OUT if error["error_type"] == "timeout" else "failed"
                raise EnvError(f"the tool {name} {how}", error["message"])
            return _as_step(result, f"Error: {error['message']}")
        if "result" not in observation:
            return _as_step(result, self._shown(observation))
        return _as_step(result, _tool_content(observation["result"]))

    async def _request(self, kind: str, data: Json) -> Json:
        """Send a `reset` or a `step`, and return its observation, reward and `done`."""
        return _result(kind, await self._exchange(kind, data))

    async def _exchange(self, kind: str, data: Json) -> Json:
        from websockets.exceptions import ConnectionClosed

        assert self._socket is not None
        message = json.dumps({"type": kind, "data": data}, default=_as_text)
        self._awaits_answer = True
        try:
            with suppress(ConnectionClosed):  # A full server says so, and hangs up at once.
                await self._socket.send(message)
            answer = json.loads(await self._socket.recv())
        except ConnectionClosed as error:
            raise EnvError("the server dropped the connection", f"in {kind}, {error}") from None
        self._awaits_answer = False
        return dict(answer)

    def _shown(self, observation: Json) -> Content:
        """An observation as the policy sees it: a lone text or image as it is, the rest as JSON."""
        if (names := self.server.shown_fields) is None:
            names = list(_without_metadata(observation))
        elif observation.keys() > {"metadata"} and observation.keys().isdisjoint(names):
            cause = f"it has {', '.join(_without_metadata(observation))}"
            raise EnvError("env.options.observation names no field of the observation", cause)
        fields = {name: observation.get(name) for name in names}
        fields = {name: value for name, value in fields.items() if value not in (None, "", [], {})}
        if len(fields) == 1 and isinstance(text := next(iter(fields.values())), str):
            return _content(text)
        return _content(fields or "")


def _checked_url(text: str) -> httpx.URL:
    """Parse the server's URL. An error never quotes it, since it may hold a password."""
    try:
        url = httpx.URL(text)
    except httpx.InvalidURL:
        url = httpx.URL()
    scheme = {"ws": "http", "wss": "https"}.get(url.scheme, url.scheme)
    if scheme not in ("http", "https") or not url.host:
        raise InputError(
            "env: write an OpenEnv server's URL as http://host:port or https://host, and "
            "percent-encode any password in it."
        )
    if url.username and not url.password:  # websockets insists on the colon.
        url = url.copy_with(userinfo=url.userinfo.removesuffix(b":") + b":")
    return url.copy_with(scheme=scheme)


def _as_text(value: Any) -> str:
    """The text that a server gets for a value which JSON cannot hold."""
    return as_image(value).data_url() if is_image(value) else str(value)


def _without_metadata(fields: Json) -> Json:
    """The fields of an action or an observation that are the policy's business."""
    return {name: value for name, value in fields.items() if name != "metadata"}


def _text_field(fields: Json, schema: Json) -> str | None:
    """The field that takes a whole reply: an action's only field or only required one, if text."""
    names = schema.get("required") or list(fields)
    if len(names) != 1 or names == ["tool_name"]:
        return None
    field = fields[names[0]]
    # A choice among fixed words is better shown in a tool's schema.
    is_free_text = field.get("type") == "string" and field.keys().isdisjoint({"enum", "const"})
    return names[0] if is_free_text else None


def _tool_schema(name: str, description: str, parameters: Json) -> Json:
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def _result(kind: str, answer: Json) -> Json:
    """The data of the server's answer. Raises `EnvError` if the answer is an error."""
    data: Json = answer["data"]
    if answer["type"] != "error":
        return data
    if data.get("code") == "CAPACITY_REACHED":
        raise ServerFull("the server is full", data["message"])
    cause = f"{data['message']} {_validation_errors(data)}".strip().partition("\n")[0]
    raise EnvError(f"{kind} failed on the server", cause[:300])


def _mistakes(answer: Json, action_fields: Collection[str]) -> str:
    """What the server found wrong with the policy's action. Empty if the fault is not there."""
    if answer["type"] != "error":
        return ""
    if _REJECTED_BY_VALIDATOR.search(answer["data"]["message"]):
        return "It breaks one of the environment's rules"
    errors = answer["data"].get("errors", [])
    in_action = all(error["loc"] and error["loc"][0] in action_fields for error in errors)
    return _validation_errors(answer["data"]) if errors and in_action else ""


def _validation_errors(data: Json) -> str:
    errors = data.get("errors", [])
    return "; ".join(f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in errors)


def _as_step(result: Json, content: Content) -> Step:
    observation = result["observation"]
    info = _without_metadata(observation) | observation.get("metadata", {})
    reward = checked_reward(result.get("reward") or 0.0, "step")
    return Step([{"role": "user", "content": content}], reward, bool(result.get("done")), info)


def _tool_content(result: Any) -> Content:
    """A tool's result: MCP's text and image parts, or else whatever the server sent."""
    parts = result.get("content") if isinstance(result, dict) else None
    if isinstance(parts, list) and all(isinstance(part, dict) for part in parts):
        content: Content = joined(map(_part_content, parts), "\n")
        return content
    return _content(result)


def _part_content(part: Json) -> Content:
    if part.get("type") == "image":
        return _content(f"data:image/*;base64,{part.get('data')}")
    return str(part.get("text", f"[{part.get('type')}]"))


def _content(value: Any) -> Content:
    """A server's text as it is, and any other value as JSON, with each image in its place."""

    def write(plain: Any) -> str:
        return plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False)

    return with_images_shown(_with_images(value), write)


def _with_images(value: Any) -> Any:
    """Decode the images that a server sends in base64. Its text never names a file or a URL."""
    if isinstance(value, dict):
        return {key: _with_images(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_with_images, value))
    try:
        return as_image(value) if is_encoded_image(value) else value
    except BadImage as cause:
        raise EnvError("the server returned a bad image", str(cause)) from None
