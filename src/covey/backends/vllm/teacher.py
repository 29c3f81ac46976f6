"""vLLM servers of one model as a teacher."""

from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from itertools import zip_longest

import torch
from torch import Tensor

from covey.backends.vllm import replies
from covey.backends.vllm.pool import Member, Pool
from covey.backends.vllm.server import OURS, Fault, Refusal, Server
from covey.errors import InputError
from covey.models.source import ModelSource

_DECODED_AT_ONCE = 8192


class VllmTeacher:
    """It needs no flag, and never changes a server."""

    def __init__(
        self, urls: Sequence[str], student: ModelSource, timeout: float, resources: ExitStack
    ) -> None:
        self._student = student
        self._root: str | None = None
        self.vocabulary = 0
        """It takes every id below this."""
        servers = [Server(url, timeout) for url in dict.fromkeys(urls)]
        self._pool = Pool([Member(server) for server in servers])
        resources.callback(self._pool.close)
        self._pool.prepare(self._meet)
        # vLLM wants room to sample a token. A server that is down has no context yet.
        self.context = min(server.context for server in servers if server.context) - 1

    async def score(self, tokens: Sequence[int], mask: Sequence[int], temperature: float) -> Tensor:
        """At temperature 1, whatever is asked: vLLM applies none to a prompt."""
        if not any(mask):
            return torch.empty(0)
        return await self._pool.run(
            lambda server: _score(server, tokens, mask), hash(tuple(tokens))
        )

    async def _meet(self, server: Server) -> None:
        await server.introduce()
        if (server.label or "").startswith(OURS):
            raise InputError(
                f"{server.name} holds weights that a training run gave it, in place of "
                f"{server.root}'s. Restart it."
            )
        if self._root is None:
            await self._require_same_ids(server)
            self.vocabulary = await self._count_ids(server)
            self._root = self._root or server.root  # Another may have been met meanwhile.
        if server.root != self._root:
            raise InputError(
                f"{server.name} serves {server.root}, and this teacher is {self._root}. "
                "Start all of its servers with one model."
            )
        if not await _takes_adapters(server):
            server.scoring = nullcontext()

    async def _require_same_ids(self, server: Server) -> None:
        """A server does not show its vocabulary, so it decodes the whole of the student's."""
        tokenizer = self._student.tokenizer
        ids = sorted(tokenizer.get_vocab().values())
        for start in range(0, len(ids), _DECODED_AT_ONCE):
            part = ids[start : start + _DECODED_AT_ONCE]
            reply = await server.post("/detokenize", {"model": server.model, "tokens": part})
            with replies.readable():
                # Versions of a tokenizer differ in where they put spaces.
                theirs, ours = (
                    "".join(t.split()) for t in (reply["prompt"], tokenizer.decode(part))
                )
            if theirs != ours:
                at = next(i for i, (a, b) in enumerate(zip_longest(ours, theirs)) if a != b)
                raise InputError(
                    f"{server.root} has other token ids than the student, so its scores would mean "
                    f"nothing: it reads {theirs[at : at + 12]!r} where the student reads "
                    f"{ours[at : at + 12]!r}. Choose a teacher with the student's tokenizer."
                )

    async def _count_ids(self, server: Server) -> int:
        """Its vocabulary may have less padding than the student's. Found by bisection."""
        taken, refused = len(self._student.tokenizer) - 1, self._student.vocabulary
        token = refused - 1
        while taken < token:
            try:
                await _score(server, [0, token], [0, 1])
                taken = token
            except Refusal:
                refused = token
            token = (taken + refused) // 2
        return taken + 1


async def _score(server: Server, tokens: Sequence[int], mask: Sequence[int]) -> Tensor:
    body = replies.scoring_body(tokens, mask) | {"model": server.model}
    async with server.scoring:
        return replies.scores(await server.post("/v1/completions", body), body, mask)


async def _takes_adapters(server: Server) -> bool:
    """An empty request is refused if the route exists."""
    try:
        await server.post("/v1/unload_lora_adapter", {})
    except Refusal:
        return True
    except Fault as fault:
        if fault.status is None:
            raise
    return bool(server.adapters)
