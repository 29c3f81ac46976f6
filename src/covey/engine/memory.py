"""Fits the decode batch, the micro-batch and the output layer's chunks to memory."""

import errno
import gc
import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self
from weakref import WeakSet

import torch

from covey.engine.scheduler import Capacity, Row
from covey.errors import RunError
from covey.types import Request

# Running out of memory: how to tell, how to make room, and what to say.


# Only CUDA's allocator has an exception of its own. These are the CPU's, MPS's and libraries'.
_SYMPTOMS = ("DefaultCPUAllocator", "out of memory", "std::bad_alloc", "ALLOC_FAILED")


class Borrower(Protocol):
    def release(self) -> None:
        """Free whatever is held only in case it is needed again."""


borrowers: WeakSet[Borrower] = WeakSet()
"""Those in this process who hold memory between their turns, which the next in turn may need."""


def reclaim() -> None:
    for borrower in list(borrowers):
        borrower.release()


def ran_out(error: BaseException) -> bool:
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    foreign = isinstance(error, RuntimeError) and not isinstance(error, RunError)
    return foreign and any(symptom in str(error) for symptom in _SYMPTOMS)


def recover(failed: str) -> None:
    """Call it outside the `except` block, whose traceback holds on to the failed tensors."""
    logging.getLogger("covey").warning("Out of memory while %s. Going on with less.", failed)
    reclaim()
    gc.collect()
    reclaim()  # What was just collected may have gone to a borrower.
    torch.cuda.empty_cache()


def exhausted(failed: str) -> RunError:
    return RunError(
        f"Out of memory while {failed}, which cannot be made any smaller. Close other programs on "
        "this device, or use shorter episodes (rollout.max_tokens), a lower lora.rank above 0, "
        'quantize = "nf4", or a smaller model.'
    )


@contextmanager
def needed_for(doing: str) -> Iterator[None]:
    """For work that has no batch to shrink."""
    try:
        yield
    except Exception as error:
        if ran_out(error):
            raise exhausted(doing) from error
        raise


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
class Budget:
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

    def of_cache(self, capacity: Capacity) -> int:
        """The budget that it fills."""
        return int(capacity.rows * self._per_row(capacity) / _CACHE_SHARE)

    def halved(self, failed: int) -> Self:
        """After work that needed `failed` bytes by the estimates has not fitted."""
        return replace(self, memory=min(self.memory, failed) // 2)

    def capacity(self, requests: Sequence[Request]) -> Capacity:
        """A cache in which any of these requests fits, for as many at once as pays."""
        rows = [Row(request) for request in requests]
        prompts = {row.opening for row in rows}
        # Groups finish unevenly, so about twice as many prompts are in use as full groups need.
        everyone = Capacity(
            prompts=min(len(rows), 2 * len(prompts)),
            prompt_tokens=max(map(len, prompts)),
            rows=len(rows),
            row_tokens=max(row.reach for row in rows),
            head_size=max(request.head_size for request in requests),
            prefill_tokens=min(self.enough_tokens, self.memory // 4 // self.footprint.recomputed),
            routes=any(request.routes for request in requests),
        )
        if any(row.in_turns for row in rows):
            return self._for_turns(everyone, requests)
        fitted = self._fitted(everyone, 512 if self.on_gpu else 128)
        return replace(fitted, prompts=min(fitted.prompts, len(prompts)))

    def _for_turns(self, now: Capacity, requests: Sequence[Request]) -> Capacity:
        """With room to grow, since moving to a larger cache computes each history again.

        A horizon may be the model's whole context, which few episodes reach.
        """
        horizon = max(now.row_tokens, *(request.max_episode_tokens for request in requests))
        rows = max(_FEWEST_EPISODES, 1 << (now.rows - 1).bit_length())
        slack = max(16, now.prompt_tokens // 4)
        least = replace(
            now,
            prompts=math.ceil(rows * max(now.prompts / now.rows, 0.25)),
            prompt_tokens=now.prompt_tokens + slack,
            rows=rows,
            row_tokens=min(horizon + slack, 4 * now.row_tokens),
            turn_tokens=max(request.max_tokens for request in requests),
        )
        if self._fit(least) < 1:
            return replace(now, prompts=1, rows=1, turn_tokens=least.turn_tokens)
        fitted = self._fitted(least, _MOST_EPISODES)
        fitted = replace(fitted, could_grow=rows < min(self._fit(least), _MOST_EPISODES))
        longest = min(horizon + slack, max(2048, least.row_tokens))
        while (longer := replace(fitted, row_tokens=min(2 * fitted.row_tokens, longest))) != fitted:
            if self._fit(longer) < fitted.rows:
                break
            fitted = longer
        return fitted

    def _fitted(self, wanted: Capacity, most: int) -> Capacity:
        rows = max(1, min(wanted.rows, self._fit(wanted), most))
        return replace(wanted, rows=rows, prompts=math.ceil(rows * wanted.prompts / wanted.rows))

    def _fit(self, capacity: Capacity) -> int:
        """How many rows like its own."""
        return int(self.memory * _CACHE_SHARE // self._per_row(capacity))

    def _per_row(self, capacity: Capacity) -> float:
        footprint, prompts_per_row = self.footprint, capacity.prompts / capacity.rows
        cache = (capacity.row_tokens + prompts_per_row * capacity.prompt_tokens) * footprint.cache
        if prefill := footprint.unshared_prefill:
            cache += capacity.prompt_tokens * footprint.cache
            # Rows that join are copied in beside the others.
            cache *= 2 if capacity.turn_tokens or capacity.routes else 1
            cache += capacity.prompt_tokens * prompts_per_row * prefill
        return cache + footprint.logits
