"""The built-in sampler: continuous batching of completion requests, and scoring of given tokens."""

import asyncio
from collections import deque
from collections.abc import Sequence

import torch
from torch import Tensor

from covey.engine.decode_batch import DecodeBatch
from covey.engine.memory import MemoryBudget
from covey.engine.microbatches import MicroBatchRunner
from covey.images import ImageSpan
from covey.kernels import hardware
from covey.models.network import DecodeSequence, Network, Policy
from covey.models.source import ModelSource
from covey.types import (
    Completion,
    Request,
    Sampling,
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
        self._batch: DecodeBatch | None = None

    @torch.no_grad()
    @hardware.needed_for("giving the sampler its weights")
    def load(self, weights: Weights) -> None:
        if self._futures or self._scorer.pending:
            raise RuntimeError("The sampler cannot change its weights while it is sampling.")
        self._waiting.clear()  # Only a request that was cancelled and then preempted can be left.
        self._empty_batch()
        self._version, tensors = None, weights.tensors
        if self._batch and self._policy and not weights.merged:
            # The batch's CUDA graphs read the policy's tensors, so those are written over.
            new = self._network.bind(tensors, int8=self._int8)
            for old_tensor, new_tensor in zip(self._policy.weights(), new.weights(), strict=True):
                if old_tensor is not new_tensor:
                    old_tensor.copy_(new_tensor)
        else:
            self._policy = self._batch = None  # Free the old weights first.
            if self._network.kernels.capturable:  # A policy may hold the snapshot's own tensors.
                tensors = {name: tensor.clone() for name, tensor in tensors.items()}
            self._policy = self._network.bind(tensors, int8=self._int8)
        self._version = weights.version

    def release(self) -> None:
        """Free the KV cache that is kept between turns. Later turns then prefill their history."""
        # The batch also holds a preempted sequence's log-probabilities and random generator.
        has_preempted = any(seq.tokens for seq in self._waiting)
        if self._batch and not (self._batch.scheduler.running or has_preempted):
            self._empty_batch()

    async def score(
        self,
        tokens: Sequence[int],
        mask: Sequence[int],
        temperature: float,
        images: Sequence[ImageSpan] = (),
    ) -> Tensor:
        if self._policy is None:
            raise ValueError("The sampler has no weights to score with.")
        return await self._scorer.score(self._policy, tokens, mask, temperature, images)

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
        if request.images:
            self._network.load_tower()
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
        budget = self._budget
        try:
            while self._waiting:
                await self._decode_or_shrink()
        except Exception as error:
            self._budget = budget  # Shrinking did not help, so it should not slow later requests.
            self._batch = None
            self._waiting.clear()
            for future in self._futures.values():
                if not future.done():
                    future.set_exception(error)

    async def _decode_or_shrink(self) -> None:
        """Decode until no request is left, or until memory runs out."""
        assert self._policy is not None
        if not (self._batch and self._batch.scheduler.kept):
            hardware.reclaim()
        try:
            self._batch = self._batch or DecodeBatch(
                self._network.kernels, self._policy, self._budget.capacity, self._waiting
            )
            return await self._decode(self._batch)
        except Exception as error:
            if not hardware.is_out_of_memory(error):
                raise
        self._shrink()

    async def _decode(self, batch: DecodeBatch) -> None:
        """Step the batch until it is idle, or new weights have replaced it."""
        while batch is self._batch:
            with torch.no_grad():
                finished = batch.step(self._stops)
            for seq, completion in (finished or {}).items():
                if not self._abandoned(seq):
                    self._futures[seq].set_result(completion)
            if not (batch.scheduler.running or self._waiting):
                if not batch.scheduler.kept:
                    self._empty_batch()
                return
            await asyncio.sleep(_IDLE_STEP if finished is None else 0)

    def _empty_batch(self) -> None:
        """Free the KV cache. Only a batch that has CUDA graphs is worth keeping."""
        if self._batch and self._batch.has_graphs:
            self._batch.clear()
        else:
            self._batch = None

    def _shrink(self) -> None:
        """After running out of memory, restart the unfinished requests with half the budget.

        Their seeds give the same tokens again.
        """
        budget, scheduler = self._budget, self._batch.scheduler if self._batch else None
        self._batch = None
        seqs = [seq for seq in self._futures if not self._abandoned(seq)]
        if not seqs:
            return
        running = len(scheduler.running) if scheduler else 0
        used = budget.of_cache(scheduler.pages_in_use, running) if scheduler else budget.memory
        smaller = budget.halved(used or budget.memory)
        alone = running == 1 and not (scheduler and scheduler.kept)
        count = f"{running} completions" if running > 1 else "one completion"
        longest = max(len(seq.request.prompt) + len(seq.tokens) for seq in seqs)
        failed = f"sampling {count} of up to {longest:,} tokens"
        if alone or not smaller.memory:
            raise hardware.exhausted(failed)
        self._budget, self._waiting = smaller, deque(seqs)
        for seq in seqs:
            seq.restart()
        del scheduler  # It keeps the KV cache alive.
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


class BatchScorer:
    """Computes the log-probabilities of given tokens, batching the calls that are pending."""

    def __init__(self, runner: MicroBatchRunner) -> None:
        self.pending = 0
        self._runner = runner
        self._waiting: dict[asyncio.Future[Tensor], TrainSequence] = {}
        self._worker: asyncio.Task[None] | None = None

    async def score(
        self,
        policy: Policy,
        tokens: Sequence[int],
        mask: Sequence[int],
        temperature: float,
        images: Sequence[ImageSpan] = (),
    ) -> Tensor:
        """Score the masked tokens. Calls that are pending together must pass the same policy."""
        if len(tokens) != len(mask) or any(mask[:1]) or not temperature > 0:
            raise ValueError("Scoring needs a prompt, a flag for each token, and a temperature.")
        targets = [[token] for token, scored in zip(tokens, mask, strict=True) if scored]
        if not targets:
            return torch.empty(0)
        future = asyncio.get_running_loop().create_future()
        self._waiting[future] = TrainSequence(
            tokens, mask, torch.tensor(targets), Sampling(temperature), images=tuple(images)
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
