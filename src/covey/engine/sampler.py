"""The built-in sampler: continuous batching of completion requests, and scoring of given tokens."""

import asyncio
import random
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from covey.engine.memory import MemoryBudget
from covey.engine.microbatches import MicroBatchRunner
from covey.engine.scheduler import Scheduler
from covey.errors import BrokenWeights
from covey.kernels import hardware
from covey.kernels.reference import SampledTokens
from covey.models.network import CacheCapacity, DecodeSequence, Network, Policy
from covey.models.source import ModelSource
from covey.types import (
    NO_TOKEN,
    Completion,
    Finish,
    Request,
    Sampling,
    TopK,
    TrainSequence,
    Weights,
)

# Seconds to sleep in place of a decode step, while every slot is kept for an episode's next turn.
_IDLE_STEP = 0.005


class BuiltinSampler:
    """Samples from the model in this process. `contracts.Sampler` documents the methods.

    Decoding runs on the event loop's thread, so what is batched together never depends on timing.
    """

    def __init__(
        self, network: Network, source: ModelSource, budget: MemoryBudget, int8: bool
    ) -> None:
        self._int8 = int8
        self._network = network
        self._source = source
        self._budget = budget
        self._scorer = BatchScorer(MicroBatchRunner(network, budget))
        self._policy: Policy | None = None
        self._version: int | None = None
        self._waiting: deque[DecodeSequence] = deque()
        self._futures: dict[DecodeSequence, asyncio.Future[Completion]] = {}
        self._worker: asyncio.Task[None] | None = None
        self._idle: DecodeBatch | None = None
        """The batch whose KV cache is kept while all its episodes wait for their environments."""

    def load(self, weights: Weights) -> None:
        if self._futures or self._scorer.pending:
            raise RuntimeError("The sampler cannot change its weights while it is sampling.")
        self._policy = self._version = self._idle = None  # Free the old weights first.
        with torch.no_grad(), hardware.needed_for("giving the sampler its weights"):
            self._policy = self._network.bind(weights.tensors, int8=self._int8)
        self._version = weights.version

    def release(self) -> None:
        """Free the KV cache that is kept between turns. Later turns then prefill their history."""
        self._idle = None

    async def score(self, tokens: Sequence[int], mask: Sequence[int], temperature: float) -> Tensor:
        if self._policy is None:
            raise ValueError("The sampler has no weights to score with.")
        return await self._scorer.score(self._policy, tokens, mask, temperature)

    @torch.no_grad()
    def prompt_logprobs(
        self, prompt: Sequence[int], last_n: int, k: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Score a prompt's last n tokens at temperature 1, with the top k at each position.

        Returns the log-probabilities [n], the top-k ids [n, k] and their log-probabilities [n, k].
        """
        assert self._policy is not None
        hidden_states, [nodes] = self._policy.hidden_states([tuple(prompt[:-1])])
        targets = torch.tensor(prompt[-last_n:], device=hidden_states.device)[:, None]
        size, chunks = self._budget.logit_rows, []
        for seqs, tokens in zip(nodes[-last_n:].split(size), targets.split(size), strict=True):
            table = self._policy.logits(hidden_states[seqs]).float().log_softmax(-1)
            top = table.topk(min(k, table.shape[1]))
            chunks.append((table.gather(1, tokens)[:, 0], top.indices, top.values))
        logprobs, top_ids, top_logprobs = (torch.cat(c).cpu() for c in zip(*chunks, strict=True))
        return logprobs, top_ids, top_logprobs

    async def sample(self, request: Request) -> Completion:
        if request.version != self._version:
            raise ValueError(f"Weights {request.version} were asked for, not {self._version}.")
        if not request.prompt or request.max_tokens < 1:
            raise ValueError("A request needs a prompt, and room for a token.")
        if request.routes and not self._network.has_routes:
            raise ValueError("This sampler was not started to record routes.")
        seq = DecodeSequence(request)
        self._waiting.append(seq)
        future = self._futures[seq] = asyncio.get_running_loop().create_future()
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        try:
            return await future
        finally:
            del self._futures[seq]
            if seq.slot < 0 and seq in self._waiting:
                self._waiting.remove(seq)

    async def _work(self) -> None:
        """Decode until no request is waiting. An error fails every pending request."""
        kept: list[Request] = []
        budget = self._budget
        try:
            while self._waiting:
                kept = await self._run_batch(kept)
        except Exception as error:
            self._budget = budget  # Shrinking did not help, so it should not slow later requests.
            self._waiting.clear()
            for future in self._futures.values():
                if not future.done():
                    future.set_exception(error)

    async def _run_batch(self, kept: Sequence[Request]) -> list[Request]:
        """Decode with one KV cache, until the requests need another one or memory runs out.

        `kept` and the result are the last turns of episodes that lost their cache, and that the
        next cache should have room for.
        """
        assert self._policy is not None
        batch, self._idle = self._idle, None
        if batch:
            capacity = batch.capacity
        else:
            hardware.reclaim()
            capacity = self._budget.capacity([*(seq.request for seq in self._waiting), *kept])
        try:
            batch = batch or DecodeBatch(self._network, self._policy, capacity, self._stops)
            await self._decode(batch)
            return [seq.request for seq in batch.scheduler.kept]
        except Exception as error:
            if not hardware.is_out_of_memory(error):
                raise
        del batch
        self._shrink(capacity)
        return []

    async def _decode(self, batch: "DecodeBatch") -> None:
        """Step the batch until it is idle or outgrown, or the weights change."""
        policy, scheduler = self._policy, batch.scheduler
        while policy is self._policy:
            with torch.no_grad():
                finished = batch.step(self._waiting)
            for seq, completion in (finished or {}).items():
                if not self._abandoned(seq):
                    self._futures[seq].set_result(completion)
            if not (scheduler.running or self._waiting):
                self._idle = batch if scheduler.kept else None
                return
            if finished is None and scheduler.outgrown:
                return
            await asyncio.sleep(_IDLE_STEP if finished is None else 0)

    def _shrink(self, capacity: CacheCapacity) -> None:
        """After running out of memory, restart the unfinished requests with half the budget.

        Their seeds give the same tokens again.
        """
        seqs = [seq for seq in self._futures if not self._abandoned(seq)]
        if not seqs:
            return
        smaller = self._budget.halved(self._budget.of_cache(capacity))
        after = smaller.capacity([seq.request for seq in seqs])
        count = f"{capacity.seqs} completions" if capacity.seqs > 1 else "one completion"
        longest = capacity.prompt_tokens + capacity.seq_tokens
        failed = f"sampling {count} of up to {longest:,} tokens"
        if (capacity.seqs == 1 and after.seq_tokens >= capacity.seq_tokens) or not smaller.memory:
            raise hardware.exhausted(failed)
        self._budget, self._waiting = smaller, deque(seqs)
        for seq in seqs:
            seq.restart()
        hardware.recover(failed)

    def _stops(self, seq: DecodeSequence) -> bool:
        """Whether the sequence has reached an end token or a stop string, or was cancelled."""
        request = seq.request
        ends = self._source.end_tokens if request.end_tokens is None else request.end_tokens
        if seq.tokens[-1] in ends or self._abandoned(seq):
            return True
        if not request.stop:
            return False
        if self._source.special_tokens.get(seq.tokens[-1]) in request.stop:
            return True
        # A token is at least one byte, and the tail's first token may lose its leading space.
        tail_length = max(len(stop.encode()) for stop in request.stop) + 1
        tail = self._source.decode_tail(seq.tokens, tail_length)
        return any(stop in tail for stop in request.stop)

    def _abandoned(self, seq: DecodeSequence) -> bool:
        return seq not in self._futures or self._futures[seq].done()


class DecodeBatch:
    """The sequences that decode together, and their KV cache, which is freed with the batch."""

    def __init__(
        self,
        network: Network,
        policy: Policy,
        capacity: CacheCapacity,
        stops: Callable[[DecodeSequence], bool],
    ) -> None:
        self._network = network
        self.capacity = capacity
        self.scheduler = Scheduler(capacity)
        self._stops = stops
        self._decoding = policy.decoding(capacity)
        self._rngs: dict[DecodeSequence, random.Random] = {}
        self._token_log: _TokenLog | None = None

    def step(self, waiting: deque[DecodeSequence]) -> dict[DecodeSequence, Completion] | None:
        """Admit the waiting sequences that fit, and sample one token for each running sequence.

        Returns the completions that finished, or None if no sequence could run.
        """
        scheduler, decoding = self.scheduler, self._decoding
        admits = decoding.continuous_batching or not scheduler.running
        new_prompts = scheduler.admit(waiting) if admits else {}
        seqs = list(scheduler.running)
        if not seqs:
            return None
        logits = decoding.advance(new_prompts, seqs)
        token_log = self._token_log = self._token_log or _TokenLog(self.capacity, logits)
        alike: dict[Sampling, list[int]] = defaultdict(list)
        for index, seq in enumerate(seqs):
            alike[seq.request.sampling].append(index)
        for sampling, indices in alike.items():
            alike_logits = logits if len(alike) == 1 else logits[indices]
            self._sample_tokens(
                [seqs[index] for index in indices], alike_logits, sampling, token_log
            )
        finished = {
            seq: token_log.completion(seq, why) for seq in seqs if (why := self._finish(seq))
        }
        for seq, completion in finished.items():
            if seq.request.routes:
                finished[seq] = replace(completion, routes=decoding.routes(seq))
            has_next_turn = len(seq.history) + len(seq.tokens) < seq.request.max_episode_tokens
            if keep := has_next_turn and decoding.continuous_batching:
                decoding.keep(seq)
            scheduler.retire(seq, keep=keep)
            del self._rngs[seq]
        return finished

    def _sample_tokens(
        self, seqs: list[DecodeSequence], logits: Tensor, sampling: Sampling, token_log: "_TokenLog"
    ) -> None:
        for seq in seqs:
            if not seq.tokens:
                # With a generator for each sequence, its tokens do not depend on the batch.
                self._rngs[seq] = random.Random(seq.request.seed)
        uniforms = torch.tensor([self._rngs[seq].random() for seq in seqs], dtype=torch.float64)
        if logits.device.type != "mps":  # MPS has no float64.
            uniforms = uniforms.to(logits.device)
        seen = token_log.seen(seqs) if sampling.repetition_penalty != 1 else None
        kernels = self._network.kernels
        sampled = kernels.sample(logits, uniforms, sampling, token_log.top_logprobs, seen)
        token_log.add(seqs, sampled)
        for seq, token in zip(seqs, sampled.tokens.tolist(), strict=True):
            seq.tokens.append(token)

    def _finish(self, seq: DecodeSequence) -> Finish | None:
        if self._stops(seq):
            return "stop"
        return "length" if len(seq.tokens) >= seq.request.max_tokens else None


class _TokenLog:
    """The log-probability, entropy and top-k of each sampled token, as [slots, tokens] tables.

    The tables stay on the device until a sequence finishes.
    """

    def __init__(self, capacity: CacheCapacity, logits: Tensor) -> None:
        self._device, self._vocabulary = logits.device, logits.shape[1]
        self.top_logprobs = min(capacity.top_logprobs, self._vocabulary)

        def table(dtype: torch.dtype, *more: int) -> Tensor:
            size = (capacity.seqs, capacity.turn_tokens or capacity.seq_tokens, *more)
            return torch.empty(size, dtype=dtype, device=self._device)

        self._logprobs, self._entropy = table(torch.float32), table(torch.float32)
        self._kept = table(torch.int64)
        self._head_ids = table(torch.int64, self.top_logprobs)
        self._head_logprobs = table(torch.float32, self.top_logprobs)
        self._seen: Tensor | None = None

    def add(self, seqs: Sequence[DecodeSequence], sampled: SampledTokens) -> None:
        """Log one step."""
        cells = [(seq.slot, len(seq.tokens)) for seq in seqs]
        at = tuple(torch.tensor(cells, device=self._device).T)
        self._logprobs[at], self._entropy[at] = sampled.logprobs, sampled.entropy
        self._head_ids[at], self._head_logprobs[at] = sampled.head_ids, sampled.head_logprobs
        self._kept[at] = sampled.kept

    def seen(self, seqs: Sequence[DecodeSequence]) -> Tensor:
        """[B, vocabulary] bool: the tokens so far in each sequence. Call it at every step."""
        if self._seen is None:
            self._seen = self._kept.new_zeros(len(self._kept), self._vocabulary, dtype=torch.bool)
        for seq in seqs:
            if not seq.tokens:
                self._seen[seq.slot] = False
            self._seen[seq.slot, seq.tokens[-1:] or list(seq.request.prompt)] = True
        return self._seen[[seq.slot for seq in seqs]]

    def completion(self, seq: DecodeSequence, finish: Finish) -> Completion:
        """Copy a finished sequence's results to the CPU."""

        def read(table: Tensor) -> Tensor:
            return table[seq.slot, : len(seq.tokens)].to("cpu", copy=True)

        logprobs, entropy = read(self._logprobs), read(self._entropy)
        if not (logprobs.isfinite().all() and entropy.isfinite().all()):
            # Every sequence would repeat one token, and flat groups would hide the fault for good.
            raise BrokenWeights(
                "The model's logits are not finite. If it has been training, go back to an earlier "
                'checkpoint with a lower optimizer.lr; if not, try dtype = "float32".'
            )
        head = None
        if size := seq.request.top_logprobs:
            empty = (0, max(0, size - self.top_logprobs))
            head = TopK(
                functional.pad(read(self._head_ids[..., :size]), empty, value=NO_TOKEN),
                functional.pad(read(self._head_logprobs[..., :size]), empty, value=-torch.inf),
                read(self._kept) <= size,
            )
        return Completion(list(seq.tokens), logprobs, entropy, head, finish, seq.request.version)


class BatchScorer:
    """Computes the log-probabilities of given tokens, batching the calls that are pending."""

    def __init__(self, runner: MicroBatchRunner) -> None:
        self.pending = 0
        self._runner = runner
        self._waiting: dict[asyncio.Future[Tensor], TrainSequence] = {}
        self._worker: asyncio.Task[None] | None = None

    async def score(
        self, policy: Policy, tokens: Sequence[int], mask: Sequence[int], temperature: float
    ) -> Tensor:
        """Score the masked tokens. Calls that are pending together must pass the same policy."""
        if len(tokens) != len(mask) or any(mask[:1]) or not temperature > 0:
            raise ValueError("Scoring needs a prompt, a flag for each token, and a temperature.")
        targets = [[token] for token, scored in zip(tokens, mask, strict=True) if scored]
        if not targets:
            return torch.empty(0)
        future = asyncio.get_running_loop().create_future()
        self._waiting[future] = TrainSequence(
            tokens, mask, torch.tensor(targets), Sampling(temperature)
        )
        if not self.pending and self._worker:
            self._worker.cancel()  # Its callers were all cancelled, and its policy may be stale.
        if not self.pending or not self._worker or self._worker.done():
            self._worker = asyncio.create_task(self._work(policy))
        self.pending += 1
        try:
            return await future
        finally:
            self.pending -= 1
            self._waiting.pop(future, None)

    async def _work(self, policy: Policy) -> None:
        while self._waiting:
            arrived = 0  # Wait until no more calls arrive, so that they form one batch.
            while arrived != (arrived := len(self._waiting)):
                await asyncio.sleep(0)
            futures, batch = list(self._waiting), list(self._waiting.values())
            self._waiting.clear()
            try:
                for scores in self._runner.forward(policy, batch):
                    for index, scored in scores.items():
                        if not futures[index].done():
                            futures[index].set_result(scored.untruncated.clone())
                    await asyncio.sleep(0)
            except Exception as error:
                for future in futures:
                    if not future.done():
                        future.set_exception(error)
