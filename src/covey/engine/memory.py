"""Fits the decode batch, the micro-batch and the output layer's chunks to memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from covey.models.network import CacheCapacity, DecodeSequence
from covey.types import Request

# Fits the decode batch, the micro-batch and the output layer's chunks to memory.


# Float32 copies of a row of logits that the plain softmax, top-k and draw hold at once.
_LOGIT_COPIES = 6
_CACHE_SHARE = 0.75
# Episodes open at their environments' pace, so their cache has room for more than have asked.
_FEWEST_EPISODES, _MOST_EPISODES = 64, 512


@dataclass(frozen=True)
class Footprint:
    """Bytes per token."""

    cache: int
    activations: int
    recomputed: int
    """Activations, when only each layer's input is kept."""
    logits: int
    unshared_prefill: int = 0
    """On the general path, which prefills all prompts at once and copies each for its rows."""

    @classmethod
    def of(cls, config: Any, itemsize: int, *, fast: bool, keeps_logits: bool) -> "Footprint":
        """An estimate from a `transformers` config, on the high side."""
        config = config.get_text_config()

        def size(name: str, default: int) -> int:
            value = getattr(config, name, None) or default
            return int(max(value) if isinstance(value, list) else value)

        hidden, layers = size("hidden_size", 4096), size("num_hidden_layers", 32)
        heads = size("num_attention_heads", 1)
        head_dim = size("head_dim", hidden // heads)
        kv = 2 * size("num_key_value_heads", heads) * head_dim
        mlp = size("intermediate_size", 4 * hidden) * size("num_experts_per_tok", 1)
        # Two float32 streams, their norms, attention's inputs and output, and the MLP's inside.
        layer = 8 * hidden + itemsize * (2 * hidden + 3 * heads * head_dim + 2 * kv + 4 * mlp)
        if not fast:
            layer *= 2
        logits = 4 * _LOGIT_COPIES * size("vocab_size", 1)
        kept = logits if keeps_logits else 0
        return cls(
            cache=layers * kv * itemsize,
            activations=(layers + 2) * layer + kept,
            recomputed=layers * 4 * hidden + 3 * layer + kept,
            logits=logits,
            unshared_prefill=0 if fast else layer,
        )


@dataclass(frozen=True)
class MemoryBudget:
    """Sampler and learner may each use all of `memory`.

    Past a size, larger batches are no faster and only cost memory. On a CPU that size is small.
    """

    memory: int
    footprint: Footprint
    on_gpu: bool

    @property
    def logit_rows(self) -> int:
        """Rows of logits to hold at once."""
        fit = self.memory // 4 // self.footprint.logits
        return max(1, min(fit, 4096 if self.on_gpu else 512))

    @property
    def enough_tokens(self) -> int:
        """A micro-batch of this size already runs at full speed."""
        return 16384 if self.on_gpu else 1024

    def token_limit(self, *, recompute: bool) -> int:
        """The most tokens that a micro-batch may compute."""
        room = self.memory - self.logit_rows * self.footprint.logits
        per_token = self.footprint.recomputed if recompute else self.footprint.activations
        return max(1, room // per_token)

    def of_pass(self, tokens: int, *, recompute: bool) -> int:
        """The budget that a micro-batch of this many tokens fills."""
        per_token = self.footprint.recomputed if recompute else self.footprint.activations
        return tokens * per_token + min(tokens, self.logit_rows) * self.footprint.logits

    def of_cache(self, capacity: CacheCapacity) -> int:
        """The budget that it fills."""
        return int(capacity.seqs * self._bytes_per_seq(capacity) / _CACHE_SHARE)

    def halved(self, failed: int) -> Self:
        """After work that needed `failed` bytes by the estimates has not fitted."""
        return replace(self, memory=min(self.memory, failed) // 2)

    def capacity(self, requests: Sequence[Request]) -> CacheCapacity:
        """A cache in which any of these requests fits, for as many at once as pays."""
        seqs = [DecodeSequence(request) for request in requests]
        prompts = {seq.shared_prefix for seq in seqs}
        # Groups finish unevenly, so about twice as many prompts are in use as full groups need.
        everyone = CacheCapacity(
            prompts=min(len(seqs), 2 * len(prompts)),
            prompt_tokens=max(map(len, prompts)),
            seqs=len(seqs),
            seq_tokens=max(seq.slot_tokens_needed for seq in seqs),
            head_size=max(request.head_size for request in requests),
            prefill_tokens=min(self.enough_tokens, self.memory // 4 // self.footprint.recomputed),
            routes=any(request.routes for request in requests),
        )
        if any(seq.multi_turn for seq in seqs):
            return self._for_turns(everyone, requests)
        fitted = self._fitted(everyone, 512 if self.on_gpu else 128)
        return replace(fitted, prompts=min(fitted.prompts, len(prompts)))

    def _for_turns(self, now: CacheCapacity, requests: Sequence[Request]) -> CacheCapacity:
        """With room to grow, since moving to a larger cache computes each history again.

        A horizon may be the model's whole context, which few episodes reach.
        """
        max_episode_tokens = max(
            now.seq_tokens, *(request.max_episode_tokens for request in requests)
        )
        seqs = max(_FEWEST_EPISODES, 1 << (now.seqs - 1).bit_length())
        slack = max(16, now.prompt_tokens // 4)
        least = replace(
            now,
            prompts=math.ceil(seqs * max(now.prompts / now.seqs, 0.25)),
            prompt_tokens=now.prompt_tokens + slack,
            seqs=seqs,
            seq_tokens=min(max_episode_tokens + slack, 4 * now.seq_tokens),
            turn_tokens=max(request.max_tokens for request in requests),
        )
        if self._fit(least) < 1:
            return replace(now, prompts=1, seqs=1, turn_tokens=least.turn_tokens)
        fitted = self._fitted(least, _MOST_EPISODES)
        fitted = replace(fitted, could_grow=seqs < min(self._fit(least), _MOST_EPISODES))
        longest = min(max_episode_tokens + slack, max(2048, least.seq_tokens))
        while (longer := replace(fitted, seq_tokens=min(2 * fitted.seq_tokens, longest))) != fitted:
            if self._fit(longer) < fitted.seqs:
                break
            fitted = longer
        return fitted

    def _fitted(self, wanted: CacheCapacity, most: int) -> CacheCapacity:
        seqs = max(1, min(wanted.seqs, self._fit(wanted), most))
        return replace(wanted, seqs=seqs, prompts=math.ceil(seqs * wanted.prompts / wanted.seqs))

    def _fit(self, capacity: CacheCapacity) -> int:
        """How many rows like its own."""
        return int(self.memory * _CACHE_SHARE // self._bytes_per_seq(capacity))

    def _bytes_per_seq(self, capacity: CacheCapacity) -> float:
        footprint, prompts_per_seq = self.footprint, capacity.prompts / capacity.seqs
        cache = (capacity.seq_tokens + prompts_per_seq * capacity.prompt_tokens) * footprint.cache
        if prefill := footprint.unshared_prefill:
            cache += capacity.prompt_tokens * footprint.cache
            # Rows that join are copied in beside the others.
            cache *= 2 if capacity.turn_tokens or capacity.routes else 1
            cache += capacity.prompt_tokens * prompts_per_seq * prefill
        return cache + footprint.logits
