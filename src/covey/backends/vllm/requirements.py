"""What a run needs of a vLLM server, and how to find out from its replies what it lacks."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from covey.backends.vllm import images
from covey.backends.vllm.client import SCALE_OUT, BadRequest, NoImages, VllmClient
from covey.backends.vllm.completions import MASKED, parsing_reply, sampling_parameters
from covey.backends.vllm.launch import DEV_MODE, LORA_UPDATING, with_revision
from covey.errors import InputError
from covey.images import Image
from covey.models.source import ModelSource
from covey.types import Sampling

EXPERT_ADAPTERS = "--enable-mixed-moe-lora-format"

_SLEEP_MODE = "--enable-sleep-mode"
_ROUTES = "--enable-return-routed-experts"
_STOP_STRINGS, _DEFAULT_STOP_STRINGS = "VLLM_MAX_STOP_STRINGS", 4
_LOGPROBS_MODE = "--logprobs-mode processed_logprobs"
_GENERATION_CONFIG = "--generation-config vllm"
_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
"""The values that `--max-lora-rank` takes."""
_PROBE_TOP_K = 5
_PROBE_TOLERANCE = 0.25
"""Two bfloat16 passes over one prompt differ by less, whatever they are batched with."""
_NO_CHANGE = 1e-3
"""Weights that move no log-probability by more than this have had no effect."""


@dataclass(frozen=True)
class ServerRequirements:
    """What one run needs of each of its vLLM servers."""

    source: ModelSource
    max_model_len: int
    top_k: int
    """The most top log-probabilities that a request asks for."""
    stop: Sequence[str]
    """The longest list of stop strings among the run's stages."""
    lora_rank: int
    routes: bool = False
    sleeps: bool = False
    image: Image | None = None
    """An image of the run's rows, if they have any."""

    @property
    def max_logprobs(self) -> int:
        """A request with images needs one more than its head has."""
        return self.top_k + 1 if self.image else self.top_k

    @property
    def rank_flag(self) -> str:
        rank = next((size for size in _RANKS if size >= self.lora_rank), self.lora_rank)
        return f"--max-lora-rank {rank}"

    def variables(self, *, adapter: bool, full_model: bool) -> dict[str, str]:
        """The environment variables for weight sync by adapter, by full model, or by both."""
        # Each opens routes that anyone who reaches the port can use, so only what is needed is set.
        switches = {LORA_UPDATING: adapter, DEV_MODE: full_model or self.sleeps}
        return {name: "1" for name, needed in switches.items() if needed} | self._stop_variable()

    def refusal(
        self, server: VllmClient, missing: Sequence[str], *, adapter: bool, full_model: bool
    ) -> InputError:
        """The error that lists a server's missing flags, with a command that has them all."""
        variables = self.variables(adapter=adapter, full_model=full_model)
        words = [f"{name}={value}" for name, value in variables.items()]
        words += ["vllm serve", self.source.name, _LOGPROBS_MODE, _GENERATION_CONFIG]
        words.append(f"--max-logprobs {max(self.max_logprobs, 20)}")
        if adapter:
            words += ["--enable-lora", self.rank_flag]
        wanted = {
            EXPERT_ADAPTERS: any(line.startswith(EXPERT_ADAPTERS) for line in missing),
            _ROUTES: self.routes,
            _SLEEP_MODE: self.sleeps,
        }
        words += [flag for flag, needed in wanted.items() if needed]
        if self.image:
            words += filter(None, [SCALE_OUT, images.processor_flag(self.source)])
        listed = "".join(f"  {line}\n" for line in missing)
        return InputError(
            f"sampler: {server.name} was started without:\n{listed}"
            f"For this run, start it as in:\n  {with_revision(' '.join(words), self.source)}"
        )

    async def missing_for_sleep(self, server: VllmClient) -> list[str]:
        """What a server lacks to sleep. Without the flag it would obey, and free no memory."""
        reason = "sampler.sleep is set"
        if server.weight_version is None:
            return [f"{DEV_MODE}=1: {reason}"]
        if not (await server.fetch_config("model_config")).get("enable_sleep_mode"):
            return [f"{_SLEEP_MODE}: {reason}"]
        return []

    async def next_logprobs(self, server: VllmClient, model: str) -> list[float]:
        """The largest log-probabilities after a short text, which tell sets of weights apart."""
        neutral = sampling_parameters(Sampling())
        return await self._top_logprobs(server, _PROBE_TOP_K, model=model, **neutral)

    async def missing_flags(self, server: VllmClient) -> list[str]:
        """Probe a server, and return each flag for sampling that it lacks, with the reason."""
        top_logprobs = partial(self._top_logprobs, server)
        found = []
        if server.context < self.max_model_len:
            found.append(
                f"--max-model-len {self.max_model_len}: it takes {server.context} tokens. Or "
                "shorten episodes by data.max_prompt_tokens, and rollout.max_tokens or "
                ".max_episode_tokens"
            )
        try:
            await top_logprobs(min(self.max_logprobs, self.source.vocabulary))
        except BadRequest as error:
            if "logprobs" not in str(error):
                raise
            reason = f"the algorithm records {self.top_k} tokens at each position"
            found.append(f"--max-logprobs {self.max_logprobs}: {reason}")
        for name, count in self._stop_variable().items():
            try:
                await top_logprobs(1, stop=self.stop)
            except BadRequest:
                found.append(f"{name}={count}: rollout.stop has that many")
        if self.routes and not (await self._probe(server)).get("routed_experts"):
            found.append(f"{_ROUTES}: algorithm.router_replay is set")
        if self.image and server.context >= self.max_model_len:
            found += await self._missing_for_images(server, self.image)

        greedy = await top_logprobs(_PROBE_TOP_K, **sampling_parameters(Sampling(top_k=1)))
        if greedy[-1] > MASKED or abs(sum(math.exp(min(value, 1)) for value in greedy) - 1) > 0.01:
            reason = "its log-probabilities ignore temperature and truncation"
            return [*found, f"{_LOGPROBS_MODE}: {reason}"]
        neutral = await top_logprobs(_PROBE_TOP_K, **sampling_parameters(Sampling()))
        default = await top_logprobs(_PROBE_TOP_K)
        if any(abs(a - b) > _PROBE_TOLERANCE for a, b in zip(neutral, default, strict=False)):
            found.append(f"{_GENERATION_CONFIG}: it applies the model's own sampling defaults")
        return found

    async def _missing_for_images(self, server: VllmClient, image: Image) -> list[str]:
        """Have a server turn an image into tokens, and return the flag that it lacks for that."""
        prompt, span = images.probe_prompt(image, (), self.source)
        body = {"model": server.model, "prompt": prompt, "max_tokens": 1}
        try:
            await images.complete(server, body, [span], self.source)
        except NoImages:
            return [f"{SCALE_OUT}: the prompts have images"]
        except (images.OtherTokens, BadRequest) as error:
            if not (flag := images.processor_flag(self.source)):
                raise InputError(f"sampler: {error}") from None
            return [f"{flag}: it does not turn images into the run's tokens"]
        return []

    async def _probe(self, server: VllmClient, **given: Any) -> dict[str, Any]:
        """Sample one token after a short text, and return the reply's choice."""
        body = {"model": server.model, "prompt": probe_tokens(self.source), "max_tokens": 1}
        body |= {"return_tokens_as_token_ids": True, "seed": 0}
        content = await server.complete(body | given)
        with parsing_reply():
            return dict(json.loads(content)["choices"][0])

    async def _top_logprobs(self, server: VllmClient, count: int, **given: Any) -> list[float]:
        choice = await self._probe(server, logprobs=count, **given)
        with parsing_reply():
            [row] = choice["logprobs"]["top_logprobs"]
            return sorted(map(float, row.values()), reverse=True)[:count]

    def _stop_variable(self) -> dict[str, str]:
        """The variable that allows more stop strings than vLLM's default, if the run has more."""
        count = len(self.stop)
        return {_STOP_STRINGS: str(count)} if count > _DEFAULT_STOP_STRINGS else {}


def probe_tokens(source: ModelSource) -> list[int]:
    """A short prompt with which servers are checked."""
    text = "one plus one is two. two plus one is three. three plus one is"
    tokens = list(source.tokenizer(text)["input_ids"])[:16]
    # After one token repeated, such as the unknown token, attention's weights change nothing.
    return tokens if len(set(tokens)) > 2 else list(range(len(tokens)))


def is_unchanged(found: Sequence[float], *repeats: Sequence[float]) -> bool:
    """Whether log-probabilities are no further from `repeats` than those are from each other.

    The repeats of one request differ where a server has batched them with other work.
    """

    def distance(one: Sequence[float], other: Sequence[float]) -> float:
        return max(abs(a - b) for a, b in zip(one, other, strict=False))

    noise = distance(repeats[0], repeats[-1])
    return min(distance(found, each) for each in repeats) <= max(_NO_CHANGE, 2 * noise)
