"""A teacher on vLLM servers."""

from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from itertools import zip_longest

import torch
from torch import Tensor

from covey.backends.vllm import completions
from covey.backends.vllm.client import NAME_PREFIX, BadRequest, NoImages, ServerError, VllmClient
from covey.backends.vllm.images import OtherTokens, complete, probe_prompt
from covey.backends.vllm.pool import ServerPool, ServerReplica
from covey.errors import InputError
from covey.images import Image, ImageSpan, keyed
from covey.models.source import ModelSource

_DETOKENIZE_CHUNK = 8192


class VllmTeacher:
    """Scores tokens on the vLLM servers of one teacher. It needs no flag, and changes no server."""

    def __init__(
        self,
        urls: Sequence[str],
        student: ModelSource,
        timeout: float,
        resources: ExitStack,
        image: Image | None = None,
    ) -> None:
        """`image` is one that the teacher will be shown, which each server must then take."""
        self._image = image
        self._student = student
        self._root: str | None = None
        self.vocabulary = 0
        """The teacher accepts every token id below this."""
        servers = [VllmClient(url, timeout) for url in dict.fromkeys(urls)]
        self._pool = ServerPool([ServerReplica(server) for server in servers])
        resources.callback(self._pool.close)
        self._pool.prepare(self._check_server, starting=True)
        # vLLM wants room to sample a token. A server that is down has no context yet.
        self.context = min(server.context for server in servers if server.context) - 1

    async def score(
        self,
        tokens: Sequence[int],
        mask: Sequence[int],
        temperature: float,
        images: Sequence[ImageSpan] = (),
    ) -> Tensor:
        """Score at temperature 1 whatever is asked, since vLLM applies no other to a prompt."""
        if not any(mask):
            return torch.empty(0)
        return await self._pool.run(
            lambda server: self._score(server, tokens, mask, images), hash(keyed(tokens, images))
        )

    async def _check_server(self, server: VllmClient) -> None:
        """Check that a server has the teacher's original weights and the student's token ids."""
        await server.refresh()
        if (server.weight_version or "").startswith(NAME_PREFIX):
            raise InputError(
                f"{server.name} holds weights that a training run gave it, in place of "
                f"{server.root}'s. Restart it."
            )
        if self._root is None:
            await self._require_same_ids(server)
            self.vocabulary = await self._vocabulary_size(server)
            self._root = self._root or server.root  # Another server may have set it meanwhile.
        if server.root != self._root:
            raise InputError(
                f"{server.name} serves {server.root}, and this teacher is {self._root}. "
                "Start all of its servers with one model."
            )
        if not await _has_lora_enabled(server):
            server.scoring_lock = nullcontext()
        if self._image:
            await self._require_images(server, self._image)

    async def _require_images(self, server: VllmClient, image: Image) -> None:
        tokens, span = probe_prompt(image, [0], self._student)
        try:
            await self._score(server, tokens, [0] * (len(tokens) - 1) + [1], [span])
        except (BadRequest, NoImages, OtherTokens) as error:
            raise InputError(f"{server.root} cannot score the student's images: {error}") from None

    async def _require_same_ids(self, server: VllmClient) -> None:
        """Compare vocabularies by decoding all the student's ids, since a server lists none."""
        tokenizer = self._student.tokenizer
        ids = sorted(tokenizer.get_vocab().values())
        for start in range(0, len(ids), _DETOKENIZE_CHUNK):
            part = ids[start : start + _DETOKENIZE_CHUNK]
            reply = await server.post("/detokenize", {"model": server.model, "tokens": part})
            with completions.parsing_reply():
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

    async def _vocabulary_size(self, server: VllmClient) -> int:
        """Find the teacher's vocabulary size by bisection. The student's may have more padding."""
        taken, refused = len(self._student.tokenizer) - 1, self._student.vocabulary
        token = refused - 1
        while taken < token:
            try:
                await self._score(server, [0, token], [0, 1], ())
                taken = token
            except BadRequest:
                refused = token
            token = (taken + refused) // 2
        return taken + 1

    async def _score(
        self,
        server: VllmClient,
        tokens: Sequence[int],
        mask: Sequence[int],
        images: Sequence[ImageSpan],
    ) -> Tensor:
        body = completions.scoring_body(tokens, mask) | {"model": server.model}
        async with server.scoring_lock:
            reply = await complete(server, body, images, self._student)
        return completions.parse_scores(reply, body, mask)


async def _has_lora_enabled(server: VllmClient) -> bool:
    """Whether a server has LoRA enabled. It rejects an empty request if the route exists."""
    try:
        await server.post("/v1/unload_lora_adapter", {})
    except BadRequest:
        return True
    except ServerError as error:
        if error.status is None:
            raise
    return bool(server.adapters)
