"""Real OpenEnv servers on one loopback port, which this script prints. Each has a path."""

import os
import socket
import time

import uvicorn
from fastapi import FastAPI
from fastmcp import FastMCP
from mcp.types import ImageContent
from openenv.core.env_server import (
    Action,
    CallToolAction,
    CallToolObservation,
    Environment,
    MCPEnvironment,
    Observation,
    State,
    create_fastapi_app,
)
from pydantic import field_validator

AUTHORIZATIONS = (b"Basic YWRhOmh1bnRlci0yMg==", b"Bearer hunter-22")  # ada:hunter-22


class Say(Action):
    message: str


class Move(Action):
    """Move on the board."""

    x: int
    y: int = 0

    @field_validator("x")
    @classmethod
    def on_the_board(cls, x):
        if x < 0:
            raise ValueError("off the board")
        return x


class Seen(Observation):
    text: str = ""
    solution: int | None = None


class Echo(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def reset(self, seed=None, fault=None, pause=0.0, solution=None):
        self.turn, self.fault, self.pause = 0, fault, pause
        return Seen(text=f"seed {seed}", solution=solution, done=fault == "done")

    def step(self, action):
        self.turn += 1
        time.sleep(self.pause)
        if self.fault == "raise":
            raise ValueError("it fell over")
        if self.fault == "observation":
            return Seen(text=1)
        text = action.message if isinstance(action, Say) else f"at {action.x} {action.y}"
        return Seen(text=text, reward=len(text), done=self.turn == 2, metadata={"turn": self.turn})


class Till(MCPEnvironment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def __init__(self):
        tools, self.total = FastMCP("till"), 0

        @tools.tool
        def add(amount: int) -> int:
            """Add to the total."""
            self.total += amount
            return self.total

        super().__init__(tools)

    def reset(self, **kwargs):
        return Observation(metadata={"status": "ready"})

    async def step_async(self, action, **kwargs):
        observation = await super().step_async(action, **kwargs)
        if isinstance(observation, CallToolObservation) and not observation.error:
            observation.reward, observation.done = 0.5, self.total >= 10
        return observation

    def _step_impl(self, action, **kwargs):
        raise NotImplementedError


class Viewer(Till):
    def __init__(self):
        tools, self.total = FastMCP("viewer"), 0

        @tools.tool
        def look():
            """Look at the picture."""
            return ["Here", ImageContent(type="image", data=self.picture, mimeType="image/png")]

        MCPEnvironment.__init__(self, tools)

    def reset(self, image, **kwargs):
        self.picture = image.partition(",")[2]
        return Seen(text=self.picture, solution=1)


def guarded(app):
    """The app behind a check of credentials, as a hosted server is."""

    async def check(scope, receive, send):
        if dict(scope["headers"]).get(b"authorization") in AUTHORIZATIONS:
            return await app(scope, receive, send)
        await FastAPI()(scope, receive, send)

    return check


def dropping(app):
    """The app behind a proxy that cuts a connection when the policy says `drop`."""

    async def cut(scope, receive, send):
        async def watched():
            message = await receive()
            if '"drop"' in (message.get("text") or ""):
                await send({"type": "websocket.close", "code": 1011})
                return {"type": "websocket.disconnect", "code": 1011}
            return message

        await app(scope, watched, send)

    return cut


def main():
    def served(env, action, sessions=16, observation=Seen):
        return create_fastapi_app(env, action, observation, max_concurrent_envs=sessions)

    app = FastAPI()
    app.mount("/say", dropping(served(Echo, Say)))
    app.mount("/move", served(Echo, Move))
    app.mount("/two", served(Echo, Say, sessions=2))
    app.mount("/one", served(Echo, Say, sessions=1))
    app.mount("/private", guarded(served(Echo, Say)))
    app.mount("/till", served(Till, CallToolAction, observation=CallToolObservation))
    app.mount("/viewer", served(Viewer, CallToolAction, observation=CallToolObservation))
    listener = socket.create_server(("127.0.0.1", 0))
    os.write(1, f"{listener.getsockname()[1]}\n".encode())
    uvicorn.Server(uvicorn.Config(app, log_level="critical")).run([listener])


if __name__ == "__main__":
    main()
