"""The memory budget: size the KV cache, micro-batches and chunks of logits to fit in memory."""

from dataclasses import dataclass, replace
from typing import Any, Self

from covey.kernels.kv_cache import PAGE_TOKENS
from covey.models.network import CacheCapacity

# Float32 copies of a row of logits that the reference softmax, top-k and sampling hold at once.
_LOGIT_COPIES = 6
_CACHE_SHARE = 0.75
_MAX_SEQS = 512


@dataclass(frozen=True)
class Footprint:
    """A model's memory use, in bytes per token."""

    cache: int
    """Keys and values, over all layers."""
    activations: int
    recomputed: int
    """Activations under activation checkpointing, which keeps only each layer's input."""
    logits: int
    paged: bool = True
    """False on the general path, which keeps `transformers`' own KV cache."""
    state: int = 0
    """A hybrid model's recurrent states, in bytes per slot."""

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
            paged=fast,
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

    def of_cache(self, pages: int, running: int) -> int:
        """The bytes of budget that decoding this many sequences in this many pages needs."""
        cache = pages * self._page_bytes
        cache = max(cache + min(cache, self._all_states), 2 * running * self.footprint.state)
        return max(int(cache / _CACHE_SHARE), 4 * running * self.footprint.logits)

    def halved(self, failed_bytes: int) -> Self:
        """A smaller budget, after work with an estimate of `failed_bytes` ran out of memory."""
        return replace(self, memory=min(self.memory, failed_bytes) // 2)

    @property
    def capacity(self) -> CacheCapacity:
        """The limits of decoding. The KV cache has most of the memory, and activations the rest.

        A hybrid model's recurrent states take up to half of the cache's part.
        """
        cache, state = int(self.memory * _CACHE_SHARE), self.footprint.state
        of_states = min(cache // 2, self._all_states)
        prefill_tokens = min(self.enough_tokens, self.memory // 4 // self.footprint.recomputed)
        return CacheCapacity(
            running=min(self.logit_rows, _MAX_SEQS if self.on_gpu else 128),
            seqs=_MAX_SEQS,
            pages=(cache - of_states) // self._page_bytes,
            prefill_tokens=max(1, prefill_tokens),
            paged=self.footprint.paged,
            states=max(2, of_states // state) if state else 0,
        )

    @property
    def _all_states(self) -> int:
        """The bytes of recurrent state if each sequence has a prompt of its own."""
        return 2 * _MAX_SEQS * self.footprint.state

    @property
    def _page_bytes(self) -> int:
        copies = 1 if self.footprint.paged else 2  # `transformers` copies its cache to extend it.
        return PAGE_TOKENS * self.footprint.cache * copies
