"""Decode through a model's own forward pass: on its own cache if that is exact, or else on none."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from covey.kernels.hardware import is_out_of_memory
from covey.kernels.prefix_tree import Tokens
from covey.models.logits import PROBE, agree, float32_activations, plain_logits
from covey.models.network import DecodeSequence, Decoding, Network, Policy
from covey.types import Request

Forward = Callable[[Tensor, Any], tuple[Tensor, Any]]
"""Maps new ids [B, n] and a cache, at first None, to the last logits and the grown cache."""


def cached_forward(
    model: Callable[..., Any], arguments: Collection[str], ids: Tensor, cache: Any
) -> tuple[Tensor, Any]:
    """Implements `Forward`, given the model and the names of its `forward`'s arguments."""
    # Models with remote code still use the older name.
    key = "cache" if "cache" in arguments else "past_key_values"
    optional = {"logits_to_keep": 1} if "logits_to_keep" in arguments else {}
    output = model(input_ids=ids, use_cache=True, **{key: cache}, **optional)
    return output.logits[:, -1], getattr(output, key)


@dataclass
class CachedDecoding(Decoding):
    """Static batching on the model's cache: sequences start together, and leave one by one.

    Only prompts of one length share a batch. Padding would be faster, but some models count it as
    positions, and only so far into a sequence that no probe would show it.
    """

    forward: Forward
    device: torch.device
    _batches: dict[int, tuple[list[DecodeSequence], Any]] = field(default_factory=dict)
    """By the length of their prompts, the sequences of the last step and their cache."""
    continuous_batching = False

    def advance(self, new_prompts: Mapping[int, Tokens], seqs: Sequence[DecodeSequence]) -> Tensor:
        by_length: dict[int, list[DecodeSequence]] = {}
        for seq in seqs:
            by_length.setdefault(len(seq.request.prompt), []).append(seq)
        before, self._batches = self._batches, {}
        rows: dict[DecodeSequence, Tensor] = {}
        for length, batch in by_length.items():
            if batch[0].tokens:
                logits, cache = self._decode(batch, *before.pop(length))
            else:
                logits, cache = self._prefill(batch)
            self._batches[length] = batch, cache
            rows.update(zip(batch, logits, strict=True))
        return torch.stack([rows[seq] for seq in seqs])

    def _prefill(self, batch: Sequence[DecodeSequence]) -> tuple[Tensor, Any]:
        prompts = list(dict.fromkeys(seq.request.prompt for seq in batch))
        logits, cache = self.forward(self._tensor(prompts), None)
        copies = self._tensor([prompts.index(seq.request.prompt) for seq in batch])
        cache.reorder_cache(copies)
        return logits[copies], cache

    def _decode(
        self, batch: Sequence[DecodeSequence], before: list[DecodeSequence], cache: Any
    ) -> tuple[Tensor, Any]:
        if len(batch) < len(before):
            cache.reorder_cache(self._tensor([before.index(seq) for seq in batch]))
        return self.forward(self._tensor([seq.tokens[-1:] for seq in batch]), cache)

    def _tensor(self, numbers: Sequence[Any]) -> Tensor:
        return torch.tensor(numbers, device=self.device)


@dataclass
class UncachedDecoding(Decoding):
    """Recomputes each whole sequence for every token: slow, but right for any causal model."""

    network: Network
    policy: Policy
    at_once: int
    continuous_batching = False

    def advance(self, new_prompts: Mapping[int, Tokens], seqs: Sequence[DecodeSequence]) -> Tensor:
        sequences = [(*seq.request.prompt, *seq.tokens) for seq in seqs]
        last: dict[int, Tensor] = {}
        alone = [[tokens] for tokens in sequences]
        for part in self.network.split(alone, limit=self.at_once, enough=self.at_once):
            hidden_states, nodes = self.policy.hidden_states([sequences[index] for index in part])
            last |= {i: hidden_states[n[-1]].clone() for i, n in zip(part, nodes, strict=True)}
        return self.policy.logits(torch.stack([last[index] for index in range(len(seqs))]))


def cache_is_exact(model: Any, forward: Forward) -> bool:
    """Whether `CachedDecoding` matches the uncached forward pass on this model."""
    try:
        if _cache_agrees(model, forward):
            return True
        # In 16 bits, rounding alone can make a real model's two passes differ that much.
        with float32_activations(model):
            return _cache_agrees(model, forward)
    except Exception as error:  # Models refuse a cache in many ways.
        if is_out_of_memory(error):
            raise
        return False


def _cache_agrees(model: Any, forward: Forward) -> bool:
    """Compare the two on a shared prompt, and with a sequence that leaves early."""
    prompts = [PROBE[:4], PROBE[:4], PROBE[4:]]
    seqs = [DecodeSequence(Request(prompt, seed=0, max_tokens=3, version=0)) for prompt in prompts]
    decoding = CachedDecoding(forward, model.device)
    for running in (seqs, seqs, seqs[1:]):
        logits = decoding.advance({}, running)
        for seq, token in zip(running, PROBE, strict=False):
            seq.tokens.append(token)
    expected = [plain_logits(model, (*seq.request.prompt, *seq.tokens))[-2] for seq in running]
    return agree(logits, torch.stack(expected), model.dtype)
