"""Forward and backward passes over traces, in micro-batches that fit in memory."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import groupby

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from covey.contracts import Loss
from covey.engine.memory import MemoryBudget
from covey.kernels import hardware
from covey.kernels.prefix_tree import Tokens, offsets
from covey.kernels.reference import Kernels
from covey.maths.truncation import reshape
from covey.models.network import Network, Policy
from covey.types import Logprobs, TrainSequence

# From the output layer's inputs to log-probabilities, a chunk of rows at a time.


def logit_chunks(traces: Sequence[TrainSequence], rows: int) -> Iterator[slice]:
    """Runs of traces that can share a chunk of `rows` rows. A longer trace is a run of its own."""
    start = used = 0
    for index, trace in enumerate(traces):
        first = traces[start]
        alike = (trace.sampling, trace.targets.shape[1]) == (first.sampling, first.targets.shape[1])
        if index > start and (not alike or used + len(trace.targets) > rows):
            yield slice(start, index)
            start, used = index, 0
        used += len(trace.targets)
    yield slice(start, len(traces))


def scored_positions(trace: TrainSequence) -> list[int]:
    return [position for position, trained in enumerate(trace.mask) if trained]


def inputs(trace: TrainSequence) -> Tokens:
    """The tokens that the scored ones depend on."""
    positions = scored_positions(trace)
    if not positions or positions[0] == 0 or len(positions) != len(trace.targets):
        raise ValueError("A trace needs a prompt, and one row of targets per masked token.")
    return tuple(trace.tokens[: positions[-1]])


def score(
    policy: Policy,
    kernels: Kernels,
    hidden_states: Tensor,
    traces: Sequence[TrainSequence],
    rows: int,
) -> list[Logprobs]:
    """Scores on the CPU for one bundle, whose features [n, width] are in the traces' order."""
    sampling = traces[0].sampling
    targets = torch.cat([trace.targets for trace in traces]).to(hidden_states.device)

    def chunk(hidden_states: Tensor, part: slice) -> Tensor:
        """[rows, k + 1]: the targets' log-probabilities, then column 0's without truncation."""
        logits = policy.logits(hidden_states)
        if not sampling.reshapes:
            logprobs = kernels.logprobs(logits, targets[part], sampling.temperature)
            return torch.cat([logprobs, logprobs[:, :1]], dim=1)
        seen = _seen(traces, logits, part) if sampling.repetition_penalty != 1 else None
        only = _complete(traces)[part].to(logits.device)
        reshaped = reshape(logits, sampling, seen, targets[part], only)
        plain = Kernels()  # It leaves the logits intact, and here they are read twice.
        logprobs = plain.logprobs(reshaped, targets[part], sampling.temperature)
        untruncated = plain.logprobs(logits, targets[part, :1], sampling.temperature)
        return torch.cat([logprobs, untruncated], dim=1)

    if len(hidden_states) <= rows:
        table = chunk(hidden_states, slice(None))
    else:
        # The loss needs the whole episode first, so each chunk's logits are made again for it.
        parts = [slice(start, start + rows) for start in range(0, len(hidden_states), rows)]
        table = torch.cat(
            [checkpoint(chunk, hidden_states[p], p, use_reentrant=False) for p in parts]
        )
    tables = table.cpu().split([len(trace.targets) for trace in traces])
    return [Logprobs(own[:, :-1], own[:, -1]) for own in tables]


def _complete(traces: Sequence[TrainSequence]) -> Tensor:
    def flags(trace: TrainSequence) -> Tensor:
        unknown = torch.zeros(len(trace.targets), dtype=torch.bool)
        return unknown if trace.complete is None else trace.complete

    return torch.cat([flags(trace) for trace in traces])


def _seen(traces: Sequence[TrainSequence], logits: Tensor, part: slice) -> Tensor:
    """Like the logits, but bool: the tokens that came before each row's."""
    first_use = torch.full((len(traces), logits.shape[1]), 2**30, dtype=torch.int32)
    cells = []
    for owner, trace in enumerate(traces):
        positions = torch.arange(len(trace.tokens), dtype=torch.int32)
        first_use[owner].scatter_reduce_(0, torch.tensor(trace.tokens), positions, "amin")
        cells += [(owner, position) for position in scored_positions(trace)]
    owners, positions = torch.tensor(cells[part], device=logits.device).T
    return first_use.to(logits.device)[owners] < positions[:, None]


# Forward and backward passes over traces, in micro-batches that fit in memory.


@dataclass(frozen=True)
class _MicroBatch:
    """A micro-batch."""

    traces: Mapping[int, TrainSequence]
    """By their index in the batch."""
    recompute: bool
    owed: dict[str, Tensor]
    """The parameters that have not had its gradient yet."""


class MicroBatchRunner:
    """A micro-batch that runs out of memory is done again in smaller ones, as are all after it."""

    def __init__(self, network: Network, budget: MemoryBudget) -> None:
        self._network = network
        self._budget = budget

    def forward(
        self, policy: Policy, batch: Sequence[TrainSequence]
    ) -> Iterator[dict[int, Logprobs]]:
        """Scores by index, a micro-batch at a time."""
        return self._each(batch, policy, {}, None)

    def backward(
        self, parameters: Mapping[str, Tensor], batch: Sequence[TrainSequence], loss: Loss
    ) -> Iterator[dict[int, Logprobs]]:
        """The same, while each micro-batch's gradient is added to the parameters'."""
        return self._each(batch, None, parameters, loss)

    def _each(
        self,
        batch: Sequence[TrainSequence],
        policy: Policy | None,
        parameters: Mapping[str, Tensor],
        loss: Loss | None,
    ) -> Iterator[dict[int, Logprobs]]:
        hardware.reclaim()
        micro_batches, before = self._split(dict(enumerate(batch)), parameters), self._budget
        while micro_batches:
            micro_batch = micro_batches.pop(0)
            try:
                with torch.set_grad_enabled(loss is not None):
                    policy = policy or self._network.bind(parameters)
                    scores = self._run(policy, micro_batch, loss)
            except Exception as error:
                if not hardware.is_out_of_memory(error):
                    raise
            else:
                yield scores
                continue
            self._shrink(micro_batch, before, learning=loss is not None)
            micro_batches = list(self._split_again([micro_batch, *micro_batches]))

    def _split(
        self, traces: Mapping[int, TrainSequence], owed: Mapping[str, Tensor]
    ) -> list[_MicroBatch]:
        budget, entries = self._budget, list(traces.items())
        sequences = [inputs(trace) for trace in traces.values()]
        recompute = any(len(tokens) > budget.token_limit(recompute=False) for tokens in sequences)
        limit = budget.token_limit(recompute=recompute)
        parts = self._network.split(sequences, limit=limit, enough=budget.enough_tokens)
        return [
            _MicroBatch(dict(entries[at] for at in part), recompute, dict(owed)) for part in parts
        ]

    def _split_again(self, micro_batches: Sequence[_MicroBatch]) -> Iterator[_MicroBatch]:
        """Traces can share a micro-batch only if the same parameters still lack their gradient."""
        for _, group in groupby(micro_batches, key=lambda micro_batch: micro_batch.owed.keys()):
            alike = list(group)
            traces = {
                index: trace for micro_batch in alike for index, trace in micro_batch.traces.items()
            }
            yield from self._split(traces, alike[0].owed)

    def _shrink(self, micro_batch: _MicroBatch, before: MemoryBudget, *, learning: bool) -> None:
        budget, count = self._budget, len(micro_batch.traces)
        sequences = [inputs(trace) for trace in micro_batch.traces.values()]
        tokens = self._network.count_tokens(sequences)
        episodes = f"{count} episodes" if count > 1 else "one episode"
        failed = f"{'learning from' if learning else 'scoring'} {episodes} of {tokens:,} tokens"
        if (count == budget.logit_rows == 1 and micro_batch.recompute) or not budget.memory:
            self._budget = before  # Other batches need not crawl for this one's sake.
            raise hardware.exhausted(failed)
        self._budget = budget.halved(budget.of_pass(tokens, recompute=micro_batch.recompute))
        hardware.recover(failed)

    def _run(
        self, policy: Policy, micro_batch: _MicroBatch, loss: Loss | None
    ) -> dict[int, Logprobs]:
        """Each bundle's logits are gone before the next one's are made."""
        indices, traces = list(micro_batch.traces), list(micro_batch.traces.values())
        compute = partial(
            policy.hidden_states, [inputs(t) for t in traces], recompute=micro_batch.recompute
        )
        routes = [trace.routes for trace in traces]
        hidden_states, nodes = (
            compute() if all(r is None for r in routes) else compute(routes=routes)
        )
        # A token is predicted at the node before it.
        rows = [
            own[[position - 1 for position in scored_positions(trace)]]
            for trace, own in zip(traces, nodes, strict=True)
        ]
        hidden_states = hidden_states.index_select(0, torch.cat(rows))
        gradient = None if loss is None else _Gradient(hidden_states, micro_batch.owed)
        starts, chunk = offsets([len(own) for own in rows]), self._budget.logit_rows
        results = {}
        for bundle in logit_chunks(traces, chunk):
            part = slice(starts[bundle.start], starts[bundle.stop])
            leaf = hidden_states[part].detach().requires_grad_(loss is not None)
            found = score(policy, self._network.kernels, leaf, traces[bundle], chunk)
            scores = dict(zip(indices[bundle], found, strict=True))
            if loss is not None and gradient:
                losses = [loss(index, own) for index, own in scores.items()]
                gradient.add(torch.stack(losses).sum(), leaf, part)
            for index, own in scores.items():
                results[index] = Logprobs(own.logprobs.detach(), own.untruncated.detach())
        if gradient:
            gradient.deliver()
        return results


class _Gradient:
    """A micro-batch's gradient, which each parameter receives whole or not at all.

    So a second try after a failure needs no copy of what had accumulated before.
    """

    def __init__(self, hidden_states: Tensor, owed: dict[str, Tensor]) -> None:
        self._hidden_states = hidden_states
        self._owed = owed
        self._hidden_grad = torch.zeros_like(hidden_states)
        self._of_output_layer: dict[Tensor, Tensor] = {}

    def add(self, loss: Tensor, leaf: Tensor, part: slice) -> None:
        """Go back through the output layer, to `leaf`, which stands for `part` of the features."""
        if not loss.requires_grad:
            return
        parameters, held = list(self._owed.values()), self._of_output_layer
        of_leaf, *others = torch.autograd.grad(loss, [leaf, *parameters], allow_unused=True)
        if of_leaf is not None:
            self._hidden_grad[part] = of_leaf
        for parameter, own in zip(parameters, others, strict=True):
            if own is not None:
                held[parameter] = held[parameter].add_(own) if parameter in held else own

    def deliver(self) -> None:
        """Go back through the rest, and strike off each parameter as it gets its share."""
        roots, owed = self._of_output_layer, self._owed
        if self._hidden_states.requires_grad:
            roots[self._hidden_states] = self._hidden_grad
        if not (roots and owed):
            return
        with ExitStack() as hooks:
            for name, parameter in owed.items():
                paid = partial(_strike, owed, name)
                hooks.callback(parameter.register_post_accumulate_grad_hook(paid).remove)
            torch.autograd.backward(list(roots), list(roots.values()), inputs=list(owed.values()))


def _strike(owed: dict[str, Tensor], name: str, _parameter: Tensor) -> None:
    owed.pop(name, None)
