"""Find out from its replies which flags a server was started without."""

import math
import re
import shlex
from typing import Any

from covey.backends.spec import BackendSpec
from covey.backends.vllm.replies import MASKED, parameters, readable
from covey.backends.vllm.server import Refusal, Server
from covey.config.settings import resolve_stages
from covey.models.source import ModelSource
from covey.types import Sampling

DEVELOPMENT_MODE = "VLLM_SERVER_DEV_MODE"
LORA_UPDATING = "VLLM_ALLOW_RUNTIME_LORA_UPDATING"

_STOP_STRINGS, _USUAL_STOP_STRINGS = "VLLM_MAX_STOP_STRINGS", 4
_PROCESSED = "--logprobs-mode processed_logprobs"
_NEUTRAL = "--generation-config vllm"
_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
"""The values that `--max-lora-rank` takes."""
_PROBED = 5
_NOISE = 0.25
"""Two bfloat16 passes over one prompt differ by less, whatever they are batched with."""


def probe_tokens(source: ModelSource) -> list[int]:
    text = "one plus one is two. two plus one is three. three plus one is"
    return list(source.tokenizer(text)["input_ids"])[:16]


def rank_flag(rank: int) -> str:
    return f"--max-lora-rank {next((size for size in _RANKS if size >= rank), rank)}"


def stop_switch(needs: BackendSpec) -> dict[str, str]:
    """Empty unless the run has more stop strings than a server takes by default."""
    count = len(_stops(needs))
    return {_STOP_STRINGS: str(count)} if count > _USUAL_STOP_STRINGS else {}


def with_revision(command: str, source: ModelSource) -> str:
    """Add the model's hub commit to a command that gives vLLM the model and no revision."""
    if not source.commit or "--revision" in command:
        return command
    model = rf"(\bserve +|--model[= ]+)(['\"]?)(\{{model\}}|{re.escape(source.name)})\2(?!\S)"
    flag = f" --revision {shlex.quote(source.commit)}"
    return re.sub(model, lambda found: found[0] + flag, command, count=1)


def in_all(needs: BackendSpec, *, adapter: bool, whole: bool) -> str:
    """Everything that this run asks of a server."""
    switches = [f"{LORA_UPDATING}=1"] * adapter + [f"{DEVELOPMENT_MODE}=1"] * whole
    switches += map("=".join, stop_switch(needs).items())
    flags = [_PROCESSED, _NEUTRAL, f"--max-logprobs {max(needs.head_size, 20)}"]
    flags += ["--enable-lora", rank_flag(needs.settings.lora.rank)] * adapter
    command = " ".join([*switches, "vllm serve", needs.source.name, *flags])
    return with_revision(command, needs.source)


async def missing(server: Server, needs: BackendSpec) -> list[str]:
    """Each flag that sampling needs and the server lacks, with the reason."""

    async def likeliest(count: int, **given: Any) -> list[float]:
        body = {"model": server.model, "prompt": probe_tokens(needs.source), "max_tokens": 1}
        body |= {"logprobs": count, "return_tokens_as_token_ids": True, "seed": 0}
        reply = await server.post("/v1/completions", body | given)
        with readable():
            [row] = reply["choices"][0]["logprobs"]["top_logprobs"]
            return sorted(map(float, row.values()), reverse=True)[:count]

    found = []
    if server.context < needs.longest:
        found.append(
            f"--max-model-len {needs.longest}: it takes {server.context} tokens. Or shorten "
            "episodes by data.max_prompt_tokens, and rollout.max_tokens or .max_episode_tokens"
        )
    try:
        await likeliest(min(needs.head_size, needs.source.vocabulary))
    except Refusal as refusal:
        if "logprobs" not in str(refusal):
            raise
        found.append(f"--max-logprobs {needs.head_size}: the algorithm records that many tokens")
    for name, count in stop_switch(needs).items():
        try:
            await likeliest(1, stop=_stops(needs))
        except Refusal:
            found.append(f"{name}={count}: rollout.stop has that many")

    only = await likeliest(_PROBED, **parameters(Sampling(top_k=1)))
    if only[-1] > MASKED or abs(sum(math.exp(min(value, 1)) for value in only) - 1) > 0.01:
        return [*found, f"{_PROCESSED}: its log-probabilities ignore temperature and truncation"]
    neutral, default = await likeliest(_PROBED, **parameters(Sampling())), await likeliest(_PROBED)
    if any(abs(one - other) > _NOISE for one, other in zip(neutral, default, strict=False)):
        found.append(f"{_NEUTRAL}: it applies the model's own sampling defaults")
    return found


def _stops(needs: BackendSpec) -> list[str]:
    return max((own.rollout.stop for own, _ in resolve_stages(needs.settings)), key=len)
