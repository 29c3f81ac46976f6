"""The Tinker sampler. Every request is in flight at once, and the service batches them."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import Any

import tinker
import torch
from tenacity import retry, retry_if_exception, stop_after_attempt, wait_exponential
from tinker.types.topk_logprobs import MASK_LOGPROB
from torch import Tensor
from torch.nn import functional

from covey.backends.spec import no_images
from covey.backends.tinker.connection import failure_message, is_refusal
from covey.errors import InputError, RunError
from covey.types import NO_TOKEN, Completion, Finish, ImageSpan, Metrics, Request, TopK, Weights


def _is_transient(error: BaseException) -> bool:
    """Whether the service accepted a request and then failed at it, so that a retry may work."""
    ended_here = isinstance(error, TimeoutError) or not isinstance(error, Exception)
    return not ended_here and not is_refusal(error)


@dataclass(frozen=True, kw_only=True)
class ServiceWeights(Weights):
    """Weights that stay on the service. `client` samples from them, and `tensors` is empty."""

    client: Any


@dataclass(frozen=True)
class HeadSupport:
    """How the service gives the top-k head. `TinkerSampler.probe_head` finds out."""

    limit: int | None = None
    """The largest k that it takes, if that is less than the run asks for."""
    while_sampling: bool = True
    """False if it gives the head only for a prompt, which takes a second pass."""


_NO_HEAD = (
    "This Tinker service gives no top-k log-probabilities, which score centering needs. "
    "Set algorithm.centering=0 and algorithm.log_centering=0."
)


class _Refused(RunError):
    """The service rejected a request as it was written."""


class TinkerSampler:
    """A `Sampler` that sends each request to the SDK's sampling client for the loaded weights."""

    def __init__(self, end_tokens: frozenset[int], timeout: float) -> None:
        self.head = HeadSupport()
        self._end_tokens = end_tokens
        self._timeout = timeout
        self._weights: ServiceWeights | None = None
        self._last_reply = 0.0
        self._head_gaps: list[Tensor] = []

    def load(self, weights: Weights) -> None:
        assert isinstance(weights, ServiceWeights)
        self._weights = weights

    async def sample(self, request: Request) -> Completion:
        if self._weights is None or request.version != self._weights.version:
            loaded = self._weights and self._weights.version
            raise ValueError(f"Weights {request.version} were asked for, not {loaded}.")
        if request.images:
            raise no_images("tinker")
        client, sampling = self._weights.client, request.sampling
        stop: list[Any] = list(request.stop) or sorted(self._end_tokens)
        parameters = tinker.SamplingParams(
            max_tokens=request.max_tokens,
            seed=request.seed,
            stop=stop or None,
            temperature=sampling.temperature,
            top_k=sampling.top_k or -1,
            top_p=sampling.top_p,
        )
        prompt, size = tinker.ModelInput.from_ints(list(request.prompt)), request.top_logprobs
        allowed = min(size, self.head.limit or size)
        at_once = allowed if self.head.while_sampling else 0
        reply = await self._request(
            lambda: client.sample(prompt, 1, parameters, topk_sample_logprobs=at_once)
        )
        [sequence] = reply.sequences
        if not sequence.tokens or sequence.logprobs is None:
            raise RunError("Tinker sent a completion with no tokens or no log-probabilities.")
        # The SDK takes stop strings or stop tokens, so beside strings it may pass an end token.
        ends = (at + 1 for at, token in enumerate(sequence.tokens) if token in self._end_tokens)
        tokens = sequence.tokens[: next(ends, None)]
        finish: Finish = "stop" if tokens[-1] in self._end_tokens else sequence.stop_reason
        logprobs, head = torch.tensor(sequence.logprobs[: len(tokens)]), None
        if size and sequence.topk_logprobs_np is not None:
            head = _top_k(sequence.topk_logprobs_np, slice(len(tokens)), size)
        elif size:
            head = await self._top_k_by_second_pass(client, request, tokens, logprobs, allowed)
        return Completion(tokens, logprobs, None, head, finish, request.version)

    async def score(
        self,
        tokens: Sequence[int],
        mask: Sequence[int],
        temperature: float,
        images: Sequence[ImageSpan] = (),
    ) -> Tensor:
        if images:
            raise no_images("tinker")
        if self._weights is None or temperature != 1:
            raise ValueError("Tinker scores only loaded weights, and only at temperature 1.")
        if not any(mask):
            return torch.empty(0)
        reply = await self._score(self._weights.client, tokens, top_k=0)
        return torch.from_numpy(reply.prompt_logprobs_np)[torch.tensor(mask, dtype=torch.bool)]

    async def probe_head(self, k: int) -> None:
        """Find how large a head the service gives, up to `k`, and warn if that is less.

        The API states no limit, and the wording of a refusal is unknown. So this tries one-token
        requests: one if `k` is allowed, and otherwise those of a binary search.
        """
        assert self._weights is not None
        client, tokens = self._weights.client, [0, 0]
        prompt, one = tinker.ModelInput.from_ints(tokens), tinker.SamplingParams(max_tokens=1)

        async def while_sampling(size: int) -> Any:
            send = partial(client.sample, prompt, 1, one, topk_sample_logprobs=size)
            return (await self._request(send)).sequences[0].topk_logprobs_np

        async def for_a_prompt(size: int) -> Any:
            return (await self._score(client, tokens, size)).topk_prompt_logprobs_np

        for ask in (while_sampling, for_a_prompt):
            if size := await _largest_head(ask, k):
                break
        else:
            await while_sampling(0)  # If even this is refused, the head was not the cause.
            raise InputError(_NO_HEAD)
        self.head = HeadSupport(size if size < k else None, ask is while_sampling)
        if size < k:
            logging.getLogger("covey").warning(
                "Tinker gives at most the top %d log-probabilities of a token, so score centering "
                "uses %d in place of %d. centering/head_mass shows how much they cover.",
                size,
                size,
                k,
            )

    def metrics(self) -> Metrics:
        """The gap between sampled and second-pass log-probabilities, since the last call."""
        gaps, self._head_gaps = self._head_gaps, []
        if not gaps:
            return {}
        size = torch.cat(gaps).abs()
        return {"head_gap/abs_mean": float(size.mean()), "head_gap/abs_max": float(size.max())}

    async def _top_k_by_second_pass(
        self, client: Any, request: Request, tokens: list[int], logprobs: Tensor, k: int
    ) -> TopK:
        """Get the top-k by scoring the completion, from a service that gave none in sampling."""
        reply = await self._score(client, [*request.prompt, *tokens], k)
        if reply.topk_prompt_logprobs_np is None:
            raise RunError(_NO_HEAD)
        completion = slice(len(request.prompt), None)
        self._head_gaps.append(torch.from_numpy(reply.prompt_logprobs_np[completion]) - logprobs)
        return _top_k(reply.topk_prompt_logprobs_np, completion, request.top_logprobs)

    async def _score(self, client: Any, tokens: Sequence[int], top_k: int) -> Any:
        """Ask for the log-probabilities of `tokens`, as a prompt with a one-token completion."""
        prompt, one = tinker.ModelInput.from_ints(list(tokens)), tinker.SamplingParams(max_tokens=1)
        return await self._request(lambda: client.sample(prompt, 1, one, True, top_k))

    async def _request(self, send: Callable[[], Any]) -> Any:
        """Send a request, with retries, and turn its final failure into a `RunError`."""
        try:
            return await self._send_and_wait(send)
        except TimeoutError:
            raise RunError(
                f"Tinker sent no sample for {self._timeout:g} s. Check the service or raise "
                "sampler.timeout, then run the same command to resume."
            ) from None
        except Exception as error:
            error_type = _Refused if is_refusal(error) else RunError
            raise error_type(failure_message("sample", error)) from None

    # Sampling changes nothing on the service, so it is safe to repeat: after 1, 4 and 16 seconds.
    @retry(
        retry=retry_if_exception(_is_transient),
        stop=stop_after_attempt(4),
        wait=wait_exponential(exp_base=4),
        reraise=True,
    )
    async def _send_and_wait(self, send: Callable[[], Any]) -> Any:
        """Await one reply. Any other reply restarts the time-out, since this one may be queued."""
        reply = asyncio.wrap_future(send().future())
        sent = monotonic()
        try:
            while not reply.done():
                if (left := max(sent, self._last_reply) + self._timeout - monotonic()) <= 0:
                    raise TimeoutError
                await asyncio.wait([reply], timeout=left)
            self._last_reply = monotonic()
            return reply.result()
        finally:
            reply.cancel()


async def _largest_head(ask: Callable[[int], Awaitable[Any]], k: int) -> int:
    """The size of the largest head, up to `k`, that `ask` returns. It is 0 if there is none."""
    allowed, refused, size = 0, k + 1, k
    while allowed + 1 < refused:
        try:
            head = await ask(size)
        except _Refused:
            refused = size
        else:
            given = 0 if head is None else int((head.logprobs[-1] > MASK_LOGPROB).sum())
            if given < size:  # The service has cut the head, or ignored it, without a word.
                return given
            allowed = size
        size = (allowed + refused) // 2
    return allowed


def _top_k(reply: Any, rows: slice, k: int) -> TopK:
    """Convert `rows` of the SDK's top-k arrays into a sorted `TopK` of shape [tokens, k].

    A service may give fewer than `k` entries, in any order.
    """
    logprobs, order = torch.from_numpy(reply.logprobs[rows]).sort(descending=True, stable=True)
    ids = torch.from_numpy(reply.token_ids[rows]).long().gather(1, order)
    masked, padding = logprobs <= MASK_LOGPROB, (0, k - ids.shape[1])
    return TopK(
        functional.pad(ids.masked_fill(masked, NO_TOKEN), padding, value=NO_TOKEN),
        functional.pad(logprobs.masked_fill(masked, -torch.inf), padding, value=-torch.inf),
        torch.zeros(len(ids), dtype=torch.bool),
    )
