"""The Tinker sampler. Every request is in flight at once, and the service batches them."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import monotonic
from typing import Any

import tinker
import torch
from tenacity import retry, retry_if_exception, stop_after_attempt, wait_exponential
from tinker.types.topk_logprobs import MASK_LOGPROB
from torch import Tensor
from torch.nn import functional

from covey.backends.tinker.connection import failure_message, is_refusal
from covey.errors import RunError
from covey.types import NO_TOKEN, Completion, Finish, Metrics, Request, TopK, Weights


def _is_transient(error: BaseException) -> bool:
    """Whether the service accepted a request and then failed at it, so that a retry may work."""
    ended_here = isinstance(error, TimeoutError) or not isinstance(error, Exception)
    return not ended_here and not is_refusal(error)


@dataclass(frozen=True, kw_only=True)
class ServiceWeights(Weights):
    """Weights that stay on the service. `client` samples from them, and `tensors` is empty."""

    client: Any


class TinkerSampler:
    """A `Sampler` that sends each request to the SDK's sampling client for the loaded weights."""

    def __init__(self, end_tokens: frozenset[int], timeout: float) -> None:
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
        reply = await self._request(
            lambda: client.sample(prompt, 1, parameters, topk_sample_logprobs=size)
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
            head = await self._top_k_by_second_pass(client, request, tokens, logprobs)
        return Completion(tokens, logprobs, None, head, finish, request.version)

    async def score(self, tokens: Sequence[int], mask: Sequence[int], temperature: float) -> Tensor:
        if self._weights is None or temperature != 1:
            raise ValueError("Tinker scores only loaded weights, and only at temperature 1.")
        if not any(mask):
            return torch.empty(0)
        reply = await self._score(self._weights.client, tokens, top_k=0)
        return torch.from_numpy(reply.prompt_logprobs_np)[torch.tensor(mask, dtype=torch.bool)]

    def metrics(self) -> Metrics:
        """The gap between sampled and second-pass log-probabilities, since the last call."""
        gaps, self._head_gaps = self._head_gaps, []
        if not gaps:
            return {}
        size = torch.cat(gaps).abs()
        return {"head_gap/abs_mean": float(size.mean()), "head_gap/abs_max": float(size.max())}

    async def _top_k_by_second_pass(
        self, client: Any, request: Request, tokens: list[int], logprobs: Tensor
    ) -> TopK:
        """Get the top-k by scoring the completion, from a service that gave none in sampling."""
        reply = await self._score(client, [*request.prompt, *tokens], request.top_logprobs)
        if reply.topk_prompt_logprobs_np is None:
            raise RunError(
                "This Tinker service gives no top-k log-probabilities, which score centering "
                "needs. Set algorithm.centering=0 and algorithm.log_centering=0."
            )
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
            raise RunError(failure_message("sample", error)) from None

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
