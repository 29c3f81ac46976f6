"""The built-in sampler."""

import asyncio
import random
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from covey.engine import memory
from covey.engine.memory import Budget
from covey.engine.microbatches import Passes
from covey.engine.scheduler import Capacity, Row, Scheduler
from covey.errors import BrokenWeights
from covey.kernels.reference import Drawn
from covey.maths.truncation import reshape
from covey.models.network import Network, Policy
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

# Rows that decode together: draw a token for each, record it, and retire those that end.


class DecodeBatch:
    """Owns a key-value cache, which is freed with it."""

    def __init__(
        self, network: Network, policy: Policy, capacity: Capacity, stops: Callable[[Row], bool]
    ) -> None:
        self._network = network
        self.capacity = capacity
        self.scheduler = Scheduler(capacity)
        self._stops = stops
        self._decoding = policy.decoding(capacity)
        self._dice: dict[Row, random.Random] = {}
        self._record: _Record | None = None

    def step(self, waiting: deque[Row]) -> dict[Row, Completion] | None:
        """Admit who fits and add a token to every row. None when there is no row to run."""
        scheduler, decoding = self.scheduler, self._decoding
        admits = decoding.refills or not scheduler.running
        new_prompts = scheduler.admit(waiting) if admits else {}
        rows = list(scheduler.running)
        if not rows:
            return None
        logits = decoding.advance(new_prompts, rows)
        record = self._record = self._record or _Record(self.capacity, logits)
        alike: dict[Sampling, list[int]] = defaultdict(list)
        for index, row in enumerate(rows):
            alike[row.request.sampling].append(index)
        for sampling, indices in alike.items():
            own = logits if len(alike) == 1 else logits[indices]
            self._draw([rows[index] for index in indices], own, sampling, record)
        finished = {row: record.completion(row, why) for row in rows if (why := self._finish(row))}
        for row, completion in finished.items():
            if row.request.routes:
                finished[row] = replace(completion, routes=decoding.routes(row))
            goes_on = len(row.history) + len(row.tokens) < row.request.max_episode_tokens
            if keep := goes_on and decoding.refills:
                decoding.keep(row)
            scheduler.retire(row, keep=keep)
            del self._dice[row]
        return finished

    def _draw(self, rows: list[Row], logits: Tensor, sampling: Sampling, record: "_Record") -> None:
        for row in rows:
            if not row.tokens:
                # A row's own stream of numbers makes its tokens independent of its neighbours.
                self._dice[row] = random.Random(row.request.seed)
        uniforms = torch.tensor([self._dice[row].random() for row in rows], dtype=torch.float64)
        if sampling.reshapes:
            seen = record.seen(rows) if sampling.repetition_penalty != 1 else None
            logits = reshape(logits, sampling, seen)
        kernels = self._network.kernels
        drawn = kernels.draw(logits, uniforms, sampling.temperature, record.head_size)
        record.add(rows, drawn, (logits > -torch.inf).sum(-1) if sampling.truncates else None)
        for row, token in zip(rows, drawn.tokens.tolist(), strict=True):
            row.tokens.append(token)

    def _finish(self, row: Row) -> Finish | None:
        if self._stops(row):
            return "stop"
        return "length" if len(row.tokens) >= row.request.max_tokens else None


class _Record:
    """What was drawn at each position of each place. It stays on the device until a row ends."""

    def __init__(self, capacity: Capacity, logits: Tensor) -> None:
        self._device, self._vocabulary = logits.device, logits.shape[1]
        self.head_size = min(capacity.head_size, self._vocabulary)

        def table(dtype: torch.dtype, *more: int) -> Tensor:
            size = (capacity.rows, capacity.turn_tokens or capacity.row_tokens, *more)
            return torch.empty(size, dtype=dtype, device=self._device)

        self._logprobs, self._entropy = table(torch.float32), table(torch.float32)
        self._kept = table(torch.int64)
        self._head_ids = table(torch.int64, self.head_size)
        self._head_logprobs = table(torch.float32, self.head_size)
        self._seen: Tensor | None = None

    def add(self, rows: Sequence[Row], drawn: Drawn, kept: Tensor | None) -> None:
        """kept [R] counts the tokens that truncation left."""
        cells = [(row.place, len(row.tokens)) for row in rows]
        at = tuple(torch.tensor(cells, device=self._device).T)
        self._logprobs[at], self._entropy[at] = drawn.logprobs, drawn.entropy
        self._head_ids[at], self._head_logprobs[at] = drawn.head_ids, drawn.head_logprobs
        self._kept[at] = torch.iinfo(torch.int64).max if kept is None else kept

    def seen(self, rows: Sequence[Row]) -> Tensor:
        """[R, vocabulary] bool: the tokens in each row's prompt and completion. Call each step."""
        if self._seen is None:
            self._seen = self._kept.new_zeros(len(self._kept), self._vocabulary, dtype=torch.bool)
        for row in rows:
            if not row.tokens:
                self._seen[row.place] = False
            self._seen[row.place, row.tokens[-1:] or list(row.request.prompt)] = True
        return self._seen[[row.place for row in rows]]

    def completion(self, row: Row, finish: Finish) -> Completion:
        def own(table: Tensor) -> Tensor:
            return table[row.place, : len(row.tokens)].to("cpu", copy=True)

        logprobs, entropy = own(self._logprobs), own(self._entropy)
        if not (logprobs.isfinite().all() and entropy.isfinite().all()):
            # Every row would draw the same token, and flat groups would hide the fault for good.
            raise BrokenWeights(
                "The model's logits are not finite. If it has been training, go back to an earlier "
                'checkpoint with a lower optimizer.lr; if not, try dtype = "float32".'
            )
        head = None
        if size := row.request.head_size:
            empty = (0, max(0, size - self.head_size))
            head = TopK(
                functional.pad(own(self._head_ids[..., :size]), empty, value=NO_TOKEN),
                functional.pad(own(self._head_logprobs[..., :size]), empty, value=-torch.inf),
                own(self._kept) <= size,
            )
        return Completion(list(row.tokens), logprobs, entropy, head, finish, row.request.version)


# Scores given tokens, all pending calls as one batch.


class Scorer:
    def __init__(self, passes: Passes) -> None:
        self.pending = 0
        self._passes = passes
        self._waiting: dict[asyncio.Future[Tensor], TrainSequence] = {}
        self._worker: asyncio.Task[None] | None = None

    async def score(
        self, policy: Policy, tokens: Sequence[int], mask: Sequence[int], temperature: float
    ) -> Tensor:
        """Calls that are pending together must name one policy."""
        if len(tokens) != len(mask) or any(mask[:1]) or not temperature > 0:
            raise ValueError("Scoring needs a prompt, a flag for each token, and a temperature.")
        targets = [[token] for token, scored in zip(tokens, mask, strict=True) if scored]
        if not targets:
            return torch.empty(0)
        promise = asyncio.get_running_loop().create_future()
        self._waiting[promise] = TrainSequence(
            tokens, mask, torch.tensor(targets), Sampling(temperature)
        )
        if not self.pending and self._worker:
            self._worker.cancel()  # Its callers have all left, and its weights may be old.
        if not self.pending or not self._worker or self._worker.done():
            self._worker = asyncio.create_task(self._work(policy))
        self.pending += 1
        try:
            return await promise
        finally:
            self.pending -= 1
            self._waiting.pop(promise, None)

    async def _work(self, policy: Policy) -> None:
        while self._waiting:
            arrived = 0
            while arrived != (arrived := len(self._waiting)):
                await asyncio.sleep(0)
            promises, batch = list(self._waiting), list(self._waiting.values())
            self._waiting.clear()
            try:
                for scores in self._passes.forward(policy, batch):
                    for index, own in scores.items():
                        if not promises[index].done():
                            promises[index].set_result(own.untruncated.clone())
                    await asyncio.sleep(0)
            except Exception as error:
                for promise in promises:
                    if not promise.done():
                        promise.set_exception(error)


# The built-in sampler.


# Seconds that stand for a step while every place is held for an episode's next turn.
_IDLE_STEP = 0.005


class BuiltinSampler:
    """Decodes on the event loop's own thread, so what is batched never depends on timing."""

    def __init__(self, network: Network, source: ModelSource, budget: Budget, int8: bool) -> None:
        self._int8 = int8
        self._network = network
        self._source = source
        self._budget = budget
        self._scorer = Scorer(Passes(network, budget))
        self._policy: Policy | None = None
        self._version: int | None = None
        self._waiting: deque[Row] = deque()
        self._promises: dict[Row, asyncio.Future[Completion]] = {}
        self._worker: asyncio.Task[None] | None = None
        self._idle: DecodeBatch | None = None
        """Holds episodes while their environments think and there is nothing to decode."""

    def load(self, weights: Weights) -> None:
        if self._promises or self._scorer.pending:
            raise RuntimeError("The sampler cannot change its weights while it is sampling.")
        self._policy = self._version = self._idle = None  # Let go of the old before the new.
        with torch.no_grad(), memory.needed_for("giving the sampler its weights"):
            self._policy = self._network.bind(weights.tensors, int8=self._int8)
        self._version = weights.version

    def release(self) -> None:
        """Free the cache that is kept for later turns. Any that still come are recomputed."""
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
        hidden_states, [nodes] = self._policy.features([tuple(prompt[:-1])])
        targets = torch.tensor(prompt[-last_n:], device=hidden_states.device)[:, None]
        size, chunks = self._budget.logit_rows, []
        for rows, tokens in zip(nodes[-last_n:].split(size), targets.split(size), strict=True):
            table = self._policy.logits(hidden_states[rows]).float().log_softmax(-1)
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
        row = Row(request)
        self._waiting.append(row)
        promise = self._promises[row] = asyncio.get_running_loop().create_future()
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        try:
            return await promise
        finally:
            del self._promises[row]
            if row.place < 0 and row in self._waiting:
                self._waiting.remove(row)

    async def _work(self) -> None:
        kept: list[Request] = []
        budget = self._budget
        try:
            while self._waiting:
                kept = await self._run_batch(kept)
        except Exception as error:
            self._budget = budget  # If shrinking did not help, later requests need not crawl.
            self._waiting.clear()
            for promise in self._promises.values():
                if not promise.done():
                    promise.set_exception(error)

    async def _run_batch(self, kept: Sequence[Request]) -> list[Request]:
        """Runs until nothing that is waiting fits this batch's cache, or memory runs out.

        `kept` and the result are the last turns of episodes that have lost their cache.
        """
        assert self._policy is not None
        batch, self._idle = self._idle, None
        if batch:
            capacity = batch.capacity
        else:
            memory.reclaim()
            capacity = self._budget.capacity([*(row.request for row in self._waiting), *kept])
        try:
            batch = batch or DecodeBatch(self._network, self._policy, capacity, self._stops)
            await self._decode(batch)
            return [row.request for row in batch.scheduler.kept]
        except Exception as error:
            if not memory.ran_out(error):
                raise
        del batch
        self._shrink(capacity)
        return []

    async def _decode(self, batch: DecodeBatch) -> None:
        policy, scheduler = self._policy, batch.scheduler
        while policy is self._policy:
            with torch.no_grad():
                finished = batch.step(self._waiting)
            for row, completion in (finished or {}).items():
                if not self._abandoned(row):
                    self._promises[row].set_result(completion)
            if not (scheduler.running or self._waiting):
                self._idle = batch if scheduler.kept else None
                return
            if finished is None and scheduler.outgrown:
                return
            await asyncio.sleep(_IDLE_STEP if finished is None else 0)

    def _shrink(self, capacity: Capacity) -> None:
        """Start the unfinished requests again, whose seeds will give the same tokens."""
        rows = [row for row in self._promises if not self._abandoned(row)]
        if not rows:
            return
        smaller = self._budget.halved(self._budget.of_cache(capacity))
        after = smaller.capacity([row.request for row in rows])
        count = f"{capacity.rows} completions" if capacity.rows > 1 else "one completion"
        longest = capacity.prompt_tokens + capacity.row_tokens
        failed = f"sampling {count} of up to {longest:,} tokens"
        if (capacity.rows == 1 and after.row_tokens >= capacity.row_tokens) or not smaller.memory:
            raise memory.exhausted(failed)
        self._budget, self._waiting = smaller, deque(rows)
        for row in rows:
            row.restart()
        memory.recover(failed)

    def _stops(self, row: Row) -> bool:
        request = row.request
        ends = self._source.end_tokens if request.end_tokens is None else request.end_tokens
        if row.tokens[-1] in ends or self._abandoned(row):
            return True
        if not request.stop:
            return False
        if self._source.special_tokens.get(row.tokens[-1]) in request.stop:
            return True
        # A token is a byte or more, and the first of a decoded run may lose its leading space.
        reach = max(len(stop.encode()) for stop in request.stop) + 1
        tail = self._source.decode_tail(row.tokens, reach)
        return any(stop in tail for stop in request.stop)

    def _abandoned(self, row: Row) -> bool:
        return row not in self._promises or self._promises[row].done()
