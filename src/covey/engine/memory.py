"""The memory budget: size the KV cache, micro-batches and chunks of logits to fit in memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from covey.models.network import CacheCapacity, DecodeSequence
from covey.types import Request

# Float32 copies of a row of logits that the reference softmax, top-k and sampling hold at once.
_LOGIT_COPIES = 6
_CACHE_SHARE = 0.75
# Episodes start at their environments' pace, so the cache has slots for more than are waiting.
_MIN_EPISODES, _MAX_EPISODES = 64, 512


@dataclass(frozen=True)
class Footprint:
    """A model's memory use, in bytes per token."""

    cache: int
    """Keys and values, over all layers."""
    activations: int
    recomputed: int
    """Activations under activation checkpointing, which keeps only each layer's input."""
    logits: int
    unshared_prefill: int = 0
    """Prefill's activations on the general path, which takes all prompts at once."""

    @classmethod
    def of(cls, config: Any, itemsize: int, *, fast: bool, keeps_logits: bool) -> "Footprint":
        """Estimate the footprint from a `transformers` config, on the high side."""
        config = config.get_text_config()

        def size(name: str, default: int) -> int:
            value = getattr(config, name, None) or default
            return int(max(value) if isinstance(value, list) else value)

        hidden, layers = size("hidden_size", 4096), size("num_hidden_layers", 32)
        heads = size("num_attention_heads", 1)
        head_dim = size("head_dim", hidden // heads)
        kv = 2 * size("num_key_value_heads", heads) * head_dim
        mlp = size("intermediate_size", 4 * hidden) * size("num_experts_per_tok", 1)
        # Two float32 residuals, their norms, attention's inputs and output, and the MLP's middle.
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
    """Turns the bytes of working memory into batch sizes. Sampler and learner may each use all.

    Past a certain size, larger batches are no faster and only cost memory. On a CPU that size is
    small.
    """

    memory: int
    footprint: Footprint
    on_gpu: bool

    @property
    def logit_rows(self) -> int:
        """How many rows of logits to hold at once."""
        fit = self.memory // 4 // self.footprint.logits
        return max(1, min(fit, 4096 if self.on_gpu else 512))

    @property
    def enough_tokens(self) -> int:
        """The micro-batch size, in tokens, that already runs at full speed."""
        return 16384 if self.on_gpu else 1024

    def token_limit(self, *, recompute: bool) -> int:
        """The most tokens that a micro-batch may compute."""
        room = self.memory - self.logit_rows * self.footprint.logits
        per_token = self.footprint.recomputed if recompute else self.footprint.activations
        return max(1, room // per_token)

    def of_pass(self, tokens: int, *, recompute: bool) -> int:
        """The bytes of budget that a micro-batch of this many tokens needs."""
        per_token = self.footprint.recomputed if recompute else self.footprint.activations
        return tokens * per_token + min(tokens, self.logit_rows) * self.footprint.logits

    def of_cache(self, capacity: CacheCapacity) -> int:
        """The bytes of budget that a KV cache of this capacity needs."""
        return int(capacity.seqs * self._bytes_per_seq(capacity) / _CACHE_SHARE)

    def halved(self, failed_bytes: int) -> Self:
        """A smaller budget, after work with an estimate of `failed_bytes` ran out of memory."""
        return replace(self, memory=min(self.memory, failed_bytes) // 2)

    def capacity(self, requests: Sequence[Request]) -> CacheCapacity:
        """Size a KV cache that fits any of these requests, and as many at once as is useful."""
        seqs = [DecodeSequence(request) for request in requests]
        prompts = {seq.shared_prefix for seq in seqs}
        # Groups finish unevenly, so about twice as many prompts are in use as full groups need.
        wanted = CacheCapacity(
            prompts=min(len(seqs), 2 * len(prompts)),
            prompt_tokens=max(map(len, prompts)),
            seqs=len(seqs),
            seq_tokens=max(seq.slot_tokens_needed for seq in seqs),
            top_logprobs=max(request.top_logprobs for request in requests),
            prefill_tokens=min(self.enough_tokens, self.memory // 4 // self.footprint.recomputed),
            routes=any(request.routes for request in requests),
        )
        if any(seq.multi_turn for seq in seqs):
            return self._for_turns(wanted, requests)
        fitted = self._limited(wanted, 512 if self.on_gpu else 128)
        return replace(fitted, prompts=min(fitted.prompts, len(prompts)))

    def _for_turns(self, current: CacheCapacity, requests: Sequence[Request]) -> CacheCapacity:
        """Size a KV cache for multi-turn episodes, with room for them to grow.

        Moving to a larger cache prefills every history again. But `max_episode_tokens` may be the
        model's whole context, which few episodes reach.
        """
        max_episode_tokens = max(
            current.seq_tokens, *(request.max_episode_tokens for request in requests)
        )
        seqs = max(_MIN_EPISODES, 1 << (current.seqs - 1).bit_length())
        slack = max(16, current.prompt_tokens // 4)
        minimum = replace(
            current,
            prompts=math.ceil(seqs * max(current.prompts / current.seqs, 0.25)),
            prompt_tokens=current.prompt_tokens + slack,
            seqs=seqs,
            seq_tokens=min(max_episode_tokens + slack, 4 * current.seq_tokens),
            turn_tokens=max(request.max_tokens for request in requests),
        )
        if self._max_seqs(minimum) < 1:
            return replace(current, prompts=1, seqs=1, turn_tokens=minimum.turn_tokens)
        fitted = self._limited(minimum, _MAX_EPISODES)
        fitted = replace(fitted, could_grow=seqs < min(self._max_seqs(minimum), _MAX_EPISODES))
        longest = min(max_episode_tokens + slack, max(2048, minimum.seq_tokens))
        while (longer := replace(fitted, seq_tokens=min(2 * fitted.seq_tokens, longest))) != fitted:
            if self._max_seqs(longer) < fitted.seqs:
                break
            fitted = longer
        return fitted

    def _limited(self, wanted: CacheCapacity, max_seqs: int) -> CacheCapacity:
        """The wanted capacity, cut down to the sequences that fit, and to at most `max_seqs`."""
        seqs = max(1, min(wanted.seqs, self._max_seqs(wanted), max_seqs))
        return replace(wanted, seqs=seqs, prompts=math.ceil(seqs * wanted.prompts / wanted.seqs))

    def _max_seqs(self, capacity: CacheCapacity) -> int:
        """How many sequences of this capacity's size fit in the KV cache."""
        return int(self.memory * _CACHE_SHARE // self._bytes_per_seq(capacity))

    def _bytes_per_seq(self, capacity: CacheCapacity) -> float:
        footprint, prompts_per_seq = self.footprint, capacity.prompts / capacity.seqs
        cache = (capacity.seq_tokens + prompts_per_seq * capacity.prompt_tokens) * footprint.cache
        if prefill := footprint.unshared_prefill:
            cache += capacity.prompt_tokens * footprint.cache
            # Sequences that join are copied in beside the others.
            cache *= 2 if capacity.turn_tokens or capacity.routes else 1
            cache += capacity.prompt_tokens * prompts_per_seq * prefill
        return cache + footprint.logits
