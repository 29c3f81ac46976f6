"""One decode step of the built-in sampler: schedule, run the model, sample, and read the tokens.

With CUDA graphs, a step is launched before the last one's tokens are read, so that the GPU never
waits for Python. A sequence that has just ended then computes one more token, which is dropped.
"""

import random
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from covey.engine.scheduler import Schedule, Scheduler
from covey.errors import BrokenWeights
from covey.kernels.reference import Kernels
from covey.kernels.transfers import Download, upload
from covey.models.network import CacheCapacity, DecodeSequence, Decoding, Policy
from covey.types import NO_TOKEN, Completion, Finish, Sampling, TopK

_Launched = list[tuple[Sequence[DecodeSequence], Download]]
"""A step that has not been read: for each set of sequences that sample alike, their records."""


@dataclass(slots=True)
class _Progress:
    """What a sequence has besides its tokens. It lasts through a preemption."""

    rng: random.Random
    """With a generator for each sequence, its tokens do not depend on the batch."""
    records: bytearray = field(default_factory=bytearray)
    """For each token, a row of float32 as `DecodeBatch._sample` returns it."""


class DecodeBatch:
    """The sequences that decode together, and their KV cache."""

    def __init__(
        self,
        kernels: Kernels,
        policy: Policy,
        capacity: CacheCapacity,
        waiting: deque[DecodeSequence],
    ) -> None:
        self._kernels = kernels
        self._capacity = capacity
        self._waiting = waiting
        self._decoding = policy.decoding(capacity)
        self.has_graphs = self._decoding.graphs is not None
        self._seen: Tensor | None = None
        """[slots, vocabulary] bool: each sequence's tokens so far, for the repetition penalty."""
        self.clear()

    def clear(self) -> None:
        """Forget every sequence, and free the KV cache."""
        save_routes = partial(_save_routes, self._decoding)
        self.scheduler = Scheduler(self._capacity, self._waiting, save_routes)
        self._progress: dict[DecodeSequence, _Progress] = {}
        self._launched: _Launched = []
        self._decoding.release()

    def step(
        self, stops: Callable[[DecodeSequence], bool]
    ) -> dict[DecodeSequence, Completion] | None:
        """Admit the waiting sequences that fit, and sample one token for each running sequence.

        Returns the completions that finished, or None if no sequence could run.
        """
        admit = self._decoding.continuous_batching or not self.scheduler.running
        schedule = self.scheduler.schedule(admit=admit)
        if not (schedule.seqs or self._launched):
            return None
        to_read = self._launch(schedule) if schedule.seqs else []
        if self.has_graphs:
            to_read, self._launched = self._launched, to_read
        finished = {}
        for seqs, download in to_read:
            for seq in self._read(seqs, download.result()):
                if stops(seq):
                    finished[seq] = self._finish(seq, "stop")
                elif len(seq.tokens) >= seq.request.max_tokens:
                    finished[seq] = self._finish(seq, "length")
        return finished

    def _launch(self, schedule: Schedule) -> _Launched:
        decoding, seqs = self._decoding, schedule.seqs
        if schedule.new_pages:
            decoding.assign(schedule.new_pages)
        rows = decoding.advance(schedule.new_prompts, seqs)
        alike: dict[tuple[Sampling, int], list[int]] = defaultdict(list)
        for index, seq in enumerate(seqs):
            request = seq.request
            alike[request.sampling, request.top_logprobs].append(index)
            if seq not in self._progress:
                self._progress[seq] = _Progress(random.Random(request.seed))
            if request.sampling.repetition_penalty != 1 and not seq.pending:
                self._mark_seen(seq, rows)
            seq.cached = seq.length
            seq.pending += 1
        if len(alike) == 1 and decoding.graphs:
            [settings] = alike
            sample = partial(self._sample_rows, *settings)
            records = decoding.graphs.run(settings, sample, rows, *self._draw(seqs))
            return [(seqs, Download(records))]
        logits = decoding.logits(rows)
        launched: _Launched = []
        for settings, indices in alike.items():
            members = [seqs[index] for index in indices]
            part = logits if len(alike) == 1 else logits[upload(torch.tensor(indices), rows.device)]
            slots, uniforms = self._draw(members)
            if rows.is_cuda:  # Other devices have no float64.
                uniforms = upload(uniforms, rows.device)
            records = self._sample(*settings, part, upload(slots, rows.device), uniforms)
            launched.append((members, Download(records)))
        return launched

    def _draw(self, seqs: Sequence[DecodeSequence]) -> tuple[Tensor, Tensor]:
        """The sequences' slots, and a uniform random number for each."""
        uniforms = [self._progress[seq].rng.random() for seq in seqs]
        return torch.tensor([seq.slot for seq in seqs]), torch.tensor(uniforms, dtype=torch.float64)

    def _sample_rows(
        self, sampling: Sampling, top_logprobs: int, rows: Tensor, slots: Tensor, uniforms: Tensor
    ) -> Tensor:
        return self._sample(sampling, top_logprobs, self._decoding.logits(rows), slots, uniforms)

    def _sample(
        self, sampling: Sampling, top_logprobs: int, logits: Tensor, slots: Tensor, uniforms: Tensor
    ) -> Tensor:
        """Sample from each row of logits, and return records [B, 4 + 2 k] for one download.

        A record is the token, its log-probability, the entropy, how many tokens truncation kept,
        and the top k's ids and log-probabilities. Float32 holds any id exactly.
        """
        table = self._seen if sampling.repetition_penalty != 1 else None
        seen = None if table is None else table[slots]
        top_logprobs = min(top_logprobs, logits.shape[1])
        sampled = self._kernels.sample(logits, uniforms, sampling, top_logprobs, seen)
        self._decoding.feed(slots, sampled.tokens)
        if table is not None:
            table.view(-1).index_fill_(0, slots * table.shape[1] + sampled.tokens, True)
        columns = sampled.tokens, sampled.logprobs, sampled.entropy, sampled.kept
        return torch.column_stack([*columns, sampled.head_ids, sampled.head_logprobs])

    def _mark_seen(self, seq: DecodeSequence, rows: Tensor) -> None:
        """Start the repetition penalty's row of a sequence that has just been given its slot."""
        if seq.tokens and seq.cached:
            return
        if self._seen is None:
            size = self._capacity.slots, self._decoding.logits(rows[:1]).shape[1]
            self._seen = rows.new_zeros(size, dtype=torch.bool)
        tokens = upload(torch.tensor([*seq.request.prompt, *seq.tokens]), rows.device)
        self._seen[seq.slot].zero_().index_fill_(0, tokens, True)

    def _read(self, seqs: Sequence[DecodeSequence], records: Tensor) -> list[DecodeSequence]:
        """Give the sequences their tokens, and return those that had not already finished."""
        raw, size = records.numpy().tobytes(), records.shape[1] * records.itemsize
        unfinished = []
        for index, (seq, token) in enumerate(zip(seqs, records[:, 0].tolist(), strict=True)):
            if progress := self._progress.get(seq):
                progress.records += raw[index * size : (index + 1) * size]
                seq.tokens.append(int(token))
                seq.pending -= 1
                unfinished.append(seq)
        return unfinished

    def _finish(self, seq: DecodeSequence, why: Finish) -> Completion:
        decoding, request = self._decoding, seq.request
        records = torch.frombuffer(self._progress.pop(seq).records, dtype=torch.float32)
        completion = _completion(seq, records.view(len(seq.tokens), -1), why)
        if request.routes:
            completion = replace(completion, routes=decoding.routes(seq))
        has_next_turn = len(seq.history) + len(seq.tokens) < request.max_episode_tokens
        self.scheduler.retire(seq, keep=has_next_turn and decoding.continuous_batching)
        return completion


def _save_routes(decoding: Decoding, seq: DecodeSequence) -> None:
    """Take a sequence's routes out of the pages that it is about to lose."""
    if seq.request.routes and seq.tokens:
        seq.routes = decoding.routes(seq)


def _completion(seq: DecodeSequence, records: Tensor, finish: Finish) -> Completion:
    """A finished sequence's result, from its records [tokens, 4 + 2 k]."""
    _, logprobs, entropy, kept = (column.clone() for column in records[:, :4].T.contiguous())
    if not (logprobs.isfinite().all() and entropy.isfinite().all()):
        # Every sequence would repeat one token, and flat groups would hide the fault for good.
        raise BrokenWeights(
            "The model's logits are not finite. If it has been training, go back to an earlier "
            'checkpoint with a lower optimizer.lr; if not, try dtype = "float32".'
        )
    head, request = None, seq.request
    if size := request.top_logprobs:
        ids, head_logprobs = records[:, 4:].chunk(2, dim=1)
        empty = (0, size - ids.shape[1])
        head = TopK(
            functional.pad(ids.long(), empty, value=NO_TOKEN),
            functional.pad(head_logprobs, empty, value=-torch.inf),
            (kept <= size) & request.sampling.truncates,
        )
    return Completion(list(seq.tokens), logprobs, entropy, head, finish, request.version)
