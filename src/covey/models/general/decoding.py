"""Decode through a model's own forward pass, in the fastest of three ways that is exact for it.

`UncachedDecoding` needs no cache. `CachedDecoding` runs a static batch on the model's cache.
`ContinuousDecoding` splits and joins that cache, so that sequences can join and return.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import DynamicCache

from covey.kernels.hardware import is_out_of_memory
from covey.kernels.prefix_tree import Tokens
from covey.models.logits import PROBE, agree, plain_logits
from covey.models.network import DecodeSequence, Decoding, Network, Policy
from covey.types import Request


@dataclass(frozen=True)
class PastKeyValues:
    """A `transformers` KV cache as bare tensors, which can be split and joined by sequence."""

    tensors: list[Tensor]
    """Read-only cache tensors, left-padded, with sequences on axis 0 and tokens on axis 2."""
    lengths: list[int]

    @property
    def width(self) -> int:
        return self.tensors[0].shape[2]

    def select(self, indices: Sequence[int]) -> "PastKeyValues":
        """Copy these sequences, with no more padding than they need."""
        lengths = [self.lengths[index] for index in indices]
        start = self.width - max(lengths)
        return PastKeyValues([tensor[list(indices), :, start:] for tensor in self.tensors], lengths)

    def single(self, index: int, *, drop: int) -> "PastKeyValues":
        """Copy one sequence, without its last `drop` tokens."""
        kept = slice(self.width - self.lengths[index], self.width - drop)
        tensors = [tensor[index, None, :, kept].clone() for tensor in self.tensors]
        return PastKeyValues(tensors, [self.lengths[index] - drop])


def concatenate(pasts: Sequence[PastKeyValues]) -> PastKeyValues:
    """Join caches into one batch, padding the narrower ones on the left."""
    if len(pasts) == 1:
        return pasts[0]
    width = max(past.width for past in pasts)

    def padded(part: Tensor) -> Tensor:
        missing = width - part.shape[2]
        return functional.pad(part, (0, 0, missing, 0)) if missing else part

    columns = zip(*(past.tensors for past in pasts), strict=True)
    tensors = [torch.cat([padded(part) for part in parts]) for parts in columns]
    return PastKeyValues(tensors, [length for past in pasts for length in past.lengths])


Forward = Callable[[Tensor, Tensor, Any], tuple[Tensor, Any]]
"""Maps new ids [B, n], the attention mask and a cache to the last logits and the grown cache."""


def cached_forward(
    model: Callable[..., Any], arguments: Collection[str], ids: Tensor, mask: Tensor, cache: Any
) -> tuple[Tensor, Any]:
    """Implements `Forward`, given the model and the names of its `forward`'s arguments."""
    positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
    optional = {"position_ids": positions, "logits_to_keep": 1}
    # Models with remote code still use the older name.
    key = "cache" if "cache" in arguments else "past_key_values"
    output = model(
        input_ids=ids,
        attention_mask=mask,
        use_cache=True,
        **{key: cache},
        **{name: value for name, value in optional.items() if name in arguments},
    )
    return output.logits[:, -1], getattr(output, key)


class CachedDecoding(Decoding):
    """Static batching: sequences start together, padded on the left, and leave one by one."""

    continuous_batching = False

    def __init__(self, forward: Forward, device: torch.device) -> None:
        self._forward = forward
        self._device = device
        self._seqs: list[DecodeSequence] = []
        self._cache: Any = None
        self._mask = torch.empty(0)

    def advance(self, new_prompts: Mapping[int, Tokens], seqs: Sequence[DecodeSequence]) -> Tensor:
        if not seqs[0].tokens:
            return self._prefill(seqs)
        if len(seqs) < len(self._seqs):
            index = {seq: at for at, seq in enumerate(self._seqs)}
            self._select([index[seq] for seq in seqs], seqs)
        self._mask = torch.cat([self._mask, self._mask.new_ones(len(seqs), 1)], dim=1)
        return self._extend([seq.tokens[-1:] for seq in seqs])

    def _prefill(self, seqs: Sequence[DecodeSequence]) -> Tensor:
        prompts = list(dict.fromkeys(seq.request.prompt for seq in seqs))
        longest = max(map(len, prompts))
        masks = [[0] * (longest - len(prompt)) + [1] * len(prompt) for prompt in prompts]
        self._cache, self._mask = None, torch.tensor(masks, device=self._device)
        logits = self._extend([prompt[:1] * (longest - len(prompt)) + prompt for prompt in prompts])
        copies = [prompts.index(seq.request.prompt) for seq in seqs]
        self._select(copies, seqs)
        return logits[copies]

    def _extend(self, tokens: Sequence[Sequence[int]]) -> Tensor:
        ids = torch.tensor(tokens, device=self._device)
        logits, self._cache = self._forward(ids, self._mask, self._cache)
        return logits

    def _select(self, indices: list[int], seqs: Sequence[DecodeSequence]) -> None:
        self._cache.reorder_cache(torch.tensor(indices, device=self._device))
        self._mask, self._seqs = self._mask[indices], list(seqs)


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
        for part in self.network.split(sequences, limit=self.at_once, enough=self.at_once):
            hidden_states, nodes = self.policy.hidden_states([sequences[index] for index in part])
            last |= {i: hidden_states[n[-1]].clone() for i, n in zip(part, nodes, strict=True)}
        return self.policy.logits(torch.stack([last[index] for index in range(len(seqs))]))


def cache_is_exact(model: Any, forward: Forward) -> bool:
    """Whether `CachedDecoding` matches the uncached forward pass on this model.

    The probe has padding, a shared prompt, and a sequence that leaves early.
    """
    prompts = [PROBE[:6], PROBE[:6], PROBE[3:5]]
    seqs = [DecodeSequence(Request(prompt, seed=0, max_tokens=3, version=0)) for prompt in prompts]
    decoding = CachedDecoding(forward, model.device)
    for running in (seqs, seqs, seqs[1:]):
        try:
            logits = decoding.advance({}, running)
        except Exception:  # Models refuse a cache or padding in many ways.
            return False
        if not _matches_uncached(model, running, logits):
            return False
        for seq, token in zip(running, PROBE, strict=False):
            seq.tokens.append(token)
    return True


class ContinuousDecoding(Decoding):
    """Continuous batching, for a model whose cache holds only keys and values."""

    continuous_batching = True

    def __init__(self, forward: Forward, device: torch.device, at_once: int) -> None:
        self._forward = forward
        self._device = device
        self._at_once = at_once
        self._seqs: list[DecodeSequence] = []
        self._past = self._blank = self._run(None, [PROBE[:1]])[1].single(0, drop=1)
        self._prompts: dict[int, PastKeyValues] = {}
        self._kept: dict[int, PastKeyValues] = {}

    def advance(self, new_prompts: Mapping[int, Tokens], seqs: Sequence[DecodeSequence]) -> Tensor:
        # A joining sequence's last token is left to the step that all sequences take together.
        prefilled = self._extend([(self._blank, prompt[:-1]) for prompt in new_prompts.values()])
        self._prompts.update(zip(new_prompts, prefilled, strict=True))
        if list(seqs) != self._seqs:
            index = {seq: at for at, seq in enumerate(self._seqs)}
            staying = [index[seq] for seq in seqs if seq.tokens]
            self._past = self._past.select(staying) if staying else self._blank
            joining = self._extend([self._start(seq) for seq in seqs if not seq.tokens])
            self._past = concatenate([self._past, *joining] if staying else joining)
            self._seqs = list(seqs)
        last = [(seq.tokens or seq.request.prompt)[-1:] for seq in seqs]
        logits, self._past = self._run(self._past, last)
        return logits

    def keep(self, seq: DecodeSequence) -> None:
        self._kept[seq.slot] = self._past.select([self._seqs.index(seq)])

    def _start(self, seq: DecodeSequence) -> tuple[PastKeyValues, Tokens]:
        """A joining sequence's cached prefix, and the rest of its prompt except the last token."""
        kept = self._kept.pop(seq.slot, None)
        past = kept if kept and seq.cached else self._prompts[seq.prompt_slot]
        return past, seq.request.prompt[past.lengths[0] : -1]

    def _extend(self, jobs: Sequence[tuple[PastKeyValues, Tokens]]) -> list[PastKeyValues]:
        """Extend each cache by its tokens. Similar lengths run together, padded on the right."""
        grown, sizes = [past for past, _ in jobs], [len(tokens) for _, tokens in jobs]
        order = sorted((at for at in range(len(jobs)) if sizes[at]), key=lambda at: -sizes[at])
        while order:
            longest = sizes[order[0]]
            part = [at for at in order if 2 * sizes[at] >= longest]
            part = part[: max(1, self._at_once // longest)]
            _, past = self._run(
                concatenate([jobs[at][0] for at in part]), [jobs[at][1] for at in part]
            )
            for index, at in enumerate(part):
                grown[at] = past.single(index, drop=longest - sizes[at])
            del order[: len(part)]
        return grown

    def _run(
        self, past: PastKeyValues | None, tokens: Sequence[Sequence[int]]
    ) -> tuple[Tensor, PastKeyValues]:
        """Return the last logits, and the cache extended by these tokens and their padding."""
        new, device = max(map(len, tokens)), self._device
        ids = torch.tensor(
            [[*part, *[part[0]] * (new - len(part))] for part in tokens], device=device
        )
        width, lengths = (past.width, past.lengths) if past else (0, [0] * len(tokens))
        bounds = [
            (width - old, width + len(part)) for old, part in zip(lengths, tokens, strict=True)
        ]
        starts, ends = torch.tensor(bounds, device=device).T[..., None]
        columns = torch.arange(width + new, device=device)
        mask = ((columns >= starts) & (columns < ends)).long()
        logits, cache = self._forward(ids, mask, _cache(past))
        tensors = [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]
        return logits, PastKeyValues(tensors, [length + new for length in lengths])


def _cache(past: PastKeyValues | None) -> Any:
    """Build a `DynamicCache` from the tensors.

    With no config, it keeps every token. The model's mask still applies any sliding window.
    """
    cache, tensors = DynamicCache(), past.tensors if past else []
    for index, (keys, values) in enumerate(zip(tensors[::2], tensors[1::2], strict=False)):
        cache.update(keys[:, :, :0], values[:, :, :0], index)
        cache.layers[index].keys, cache.layers[index].values = keys, values  # Spares a copy.
    return cache


def continuous_batching_is_exact(model: Any, forward: Forward) -> bool:
    """Whether `ContinuousDecoding` matches the uncached forward pass on this model.

    The probe has prompts of unequal length, and a sequence that leaves and returns for a second
    turn.
    """
    prompts = {0: PROBE[:4], 1: PROBE[3:6], 2: PROBE[:1]}
    first = [DecodeSequence(Request(prompt, 0, 2, 0), [], at, at) for at, prompt in prompts.items()]
    later = DecodeSequence(
        Request((*PROBE[:4], *PROBE[:4]), 0, 2, 0, shared_prefix_len=4), [], 0, 0, cached=1
    )
    try:
        decoding = ContinuousDecoding(forward, model.device, at_once=64)
        for step, running in enumerate((first, first, first[1:], [first[2], later])):
            if step == 2:
                decoding.keep(first[0])
            logits = decoding.advance({} if step else prompts, running)
            if not _matches_uncached(model, running, logits):
                return False
            for seq in running:
                seq.tokens.append(PROBE[step])
    except Exception as error:  # Models refuse a cache or padding in many ways.
        if is_out_of_memory(error):
            raise
        return False
    return True


def _matches_uncached(model: Any, seqs: Sequence[DecodeSequence], logits: Tensor) -> bool:
    """Whether the sequences' next logits [B, vocabulary] are those of the uncached forward pass."""
    return all(
        agree(actual, plain_logits(model, (*seq.request.prompt, *seq.tokens))[-1], model.dtype)
        for seq, actual in zip(seqs, logits, strict=True)
    )
