"""Forward and backward passes over a batch, in micro-batches that fit in memory.

Logits are the largest tensors, so the output layer and the loss run on chunks of a micro-batch.

An episode's branches go in one micro-batch if they fit. Otherwise they are spread over several,
and since the loss needs the whole episode, those after the first are scored beforehand.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import groupby

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from covey.contracts import Loss
from covey.engine.branches import (
    BranchBatch,
    BranchKey,
    input_keys,
    input_tokens,
    scored_positions,
)
from covey.engine.memory import MemoryBudget
from covey.kernels import hardware
from covey.kernels.prefix_tree import offsets
from covey.kernels.reference import Kernels
from covey.kernels.transfers import upload
from covey.maths.truncation import reshape
from covey.models.fast.routes import keyed_by_routes
from covey.models.network import Network, Policy
from covey.types import Logprobs, TrainSequence

Branches = Mapping[BranchKey, TrainSequence]
ChunkLoss = Callable[[Mapping[BranchKey, Logprobs]], Tensor]
"""Gives the loss to differentiate, from the log-probabilities of some branches."""


@dataclass(frozen=True)
class MicroBatch:
    branches: Branches
    """In order, so that an episode's are adjacent."""
    recompute: bool
    """Whether to use activation checkpointing."""
    scores_only: bool = False
    """Whether this pass takes no gradient, and only finds scores that a later loss needs."""


class MicroBatchRunner:
    """Runs forward and backward passes over a batch, one micro-batch at a time.

    Running out of memory halves the budget, for this batch and all later ones. A forward pass then
    continues with the branches that are left. A backward pass restarts the batch, because the
    failed micro-batch may have added its gradient to only some of the parameters.
    """

    def __init__(self, network: Network, budget: MemoryBudget) -> None:
        self._network = network
        self._budget = budget

    def forward(
        self, policy: Policy, batch: Sequence[TrainSequence]
    ) -> Iterator[dict[int, Logprobs]]:
        """After each micro-batch, yield the log-probabilities of the sequences that it finished.

        They are keyed by index in the batch.
        """
        return self._run_batch(batch, policy, {}, None)

    def backward(
        self, parameters: Mapping[str, Tensor], batch: Sequence[TrainSequence], loss: Loss
    ) -> Iterator[dict[int, Logprobs]]:
        """Like `forward`, but also add the loss's gradient to each parameter's `grad`.

        After a restart, or if its branches are in several micro-batches, an index is yielded again.
        """
        return self._run_batch(batch, None, parameters, loss)

    def _run_batch(
        self,
        batch: Sequence[TrainSequence],
        policy: Policy | None,
        parameters: Mapping[str, Tensor],
        loss: Loss | None,
    ) -> Iterator[dict[int, Logprobs]]:
        hardware.reclaim()
        if any(seq.images for seq in batch):
            self._network.load_tower()
        initial_budget, trained = self._budget, list(parameters.values())
        episodes, learning = BranchBatch(batch), loss is not None
        chunk_loss = None if loss is None else partial(episodes.summed_loss, loss)
        pending = self._split(episodes.branches, learning=learning)
        # Training makes one backward call for each optimizer step, so it has none to copy.
        earlier_grads: dict[Tensor, Tensor] | None = None
        while pending:
            micro_batch = pending[0]
            try:
                with self._attempt(), torch.set_grad_enabled(learning):
                    if earlier_grads is None:
                        earlier_grads = {p: p.grad.clone() for p in trained if p.grad is not None}
                    policy = policy or self._network.bind(parameters)
                    if micro_batch.scores_only:
                        with torch.no_grad():
                            scores = self._run_micro_batch(policy, micro_batch, [], None)
                    else:
                        scores = self._run_micro_batch(policy, micro_batch, trained, chunk_loss)
            except Exception as error:
                if earlier_grads is not None:
                    _restore_grads(trained, earlier_grads)
                if not hardware.is_out_of_memory(error):
                    raise
            else:
                del pending[0]
                yield episodes.record(scores)
                continue
            self._shrink(micro_batch, initial_budget, learning=learning)
            left = episodes.branches if learning else episodes.unscored
            pending = self._split(left, learning=learning)

    def _attempt(self) -> AbstractContextManager[None]:
        """The block around one micro-batch, in which `ShardedRunner` keeps its ranks in step."""
        return nullcontext()

    def _largest(self, *values: int) -> Sequence[int]:
        """For each value, the largest among the ranks that share the model."""
        return values

    def _split(self, branches: Branches, *, learning: bool) -> list[MicroBatch]:
        budget, network = self._budget, self._network
        tokens = [input_keys(branch) for branch in branches.values()]
        [longest] = self._largest(max(map(len, tokens), default=0))
        recompute = longest > budget.token_limit(recompute=False)
        limit = budget.token_limit(recompute=recompute)
        # Tokens whose routes differ are computed apart, and so are counted apart.
        tokens, _ = keyed_by_routes(tokens, [branch.routes for branch in branches.values()])
        inputs = dict(zip(branches, tokens, strict=True))
        together: list[list[BranchKey]] = []
        for keys in _by_episode(branches):
            fits = network.count_tokens([inputs[key] for key in keys]) <= limit
            together += [keys] if fits else [[key] for key in keys]
        bundles = [[inputs[key] for key in keys] for keys in together]
        micro_batches = []
        for part in network.split(bundles, limit=limit, enough=budget.enough_tokens):
            keys = sorted(key for index in part for key in together[index])
            micro_batches.append(MicroBatch({key: branches[key] for key in keys}, recompute))
        return [*_scoring_passes(micro_batches), *micro_batches] if learning else micro_batches

    def _shrink(self, failed: MicroBatch, initial_budget: MemoryBudget, *, learning: bool) -> None:
        """Halve the budget after a micro-batch ran out of memory, or raise if that cannot help."""
        budget, branches = self._budget, failed.branches
        tokens = self._network.count_tokens(list(map(input_keys, branches.values())))
        count, episodes, tokens = self._largest(len(branches), len(_by_episode(branches)), tokens)
        what = f"{episodes} episodes" if episodes > 1 else "one episode"
        activity = f"{'learning from' if learning else 'scoring'} {what} of {tokens:,} tokens"
        if (count == budget.logit_rows == 1 and failed.recompute) or not budget.memory:
            self._budget = initial_budget  # One oversized batch should not slow all later ones.
            raise hardware.exhausted(activity)
        self._budget = budget.halved(budget.of_pass(tokens, recompute=failed.recompute))
        hardware.recover(activity)

    def _run_micro_batch(
        self, policy: Policy, micro_batch: MicroBatch, trained: list[Tensor], loss: ChunkLoss | None
    ) -> dict[BranchKey, Logprobs]:
        """Run the decoder layers once, then the output layer and the loss a chunk at a time."""
        keys, sequences = list(micro_batch.branches), list(micro_batch.branches.values())
        routes, images = [seq.routes for seq in sequences], [seq.images for seq in sequences]
        hidden_states, nodes = policy.hidden_states(
            [input_tokens(seq) for seq in sequences],
            recompute=micro_batch.recompute,
            routes=routes if any(r is not None for r in routes) else (),
            images=images if any(images) else (),
        )
        # A token is predicted from the hidden state of the token before it.
        predicts: list[int] = []
        for seq, seq_nodes in zip(sequences, nodes, strict=True):
            predicts += seq.mask[1 : len(seq_nodes) + 1]
        rows = torch.cat(nodes)[upload(torch.tensor(predicts).nonzero()[:, 0], nodes[0].device)]
        # A prompt's last row is used many times. On a GPU, only this lookup sums its gradients in
        # float32 and in a fixed order.
        hidden_states = functional.embedding(rows, hidden_states)
        backward = None if loss is None else _TwoStageBackward(hidden_states, trained)
        starts, max_rows = offsets([len(seq.targets) for seq in sequences]), self._budget.logit_rows
        results = {}
        for chunk in _logit_chunks(micro_batch.branches, max_rows):
            part = slice(starts[chunk.start], starts[chunk.stop])
            leaf = hidden_states[part].detach().requires_grad_(loss is not None)
            found = chunk_logprobs(policy, self._network.kernels, leaf, sequences[chunk], max_rows)
            by_key = dict(zip(keys[chunk], found, strict=True))
            if loss is not None and backward:
                backward.through_output_layer(loss(by_key), leaf, part)
            for key, scores in by_key.items():
                results[key] = Logprobs(scores.logprobs.detach(), scores.untruncated.detach())
        if backward:
            backward.through_decoder()
        return results


class _TwoStageBackward:
    """A backward pass cut at the hidden states, so that each chunk's logits are freed at once."""

    def __init__(self, hidden_states: Tensor, trained: list[Tensor]) -> None:
        self._hidden_states = hidden_states
        self._trained = trained
        self._hidden_grad = torch.zeros_like(hidden_states)
        self._output_grads: dict[Tensor, Tensor] = {}

    def through_output_layer(self, loss: Tensor, leaf: Tensor, part: slice) -> None:
        """Backpropagate one chunk's loss to `leaf`, a detached `part` of the hidden states."""
        if not loss.requires_grad:
            return
        leaf_grad, *grads = torch.autograd.grad(loss, [leaf, *self._trained], allow_unused=True)
        if leaf_grad is not None:
            self._hidden_grad[part] = leaf_grad
        sums = self._output_grads
        for parameter, grad in zip(self._trained, grads, strict=True):
            if grad is not None:  # FSDP2's gathered weights, and their gradients, may be 16-bit.
                sums[parameter] = sums[parameter].add_(grad) if parameter in sums else grad.float()

    def through_decoder(self) -> None:
        """Backpropagate all chunks through the decoder layers, into the parameters' `grad`."""
        roots = self._output_grads
        if self._hidden_states.requires_grad:
            roots[self._hidden_states] = self._hidden_grad
        if roots and self._trained:
            torch.autograd.backward(list(roots), list(roots.values()), inputs=self._trained)


def _restore_grads(parameters: list[Tensor], earlier: Mapping[Tensor, Tensor]) -> None:
    """Put back the earlier gradients without allocating. A parameter that had none gets None."""
    for parameter in parameters:
        if parameter in earlier and parameter.grad is not None:
            parameter.grad.copy_(earlier[parameter])
        else:
            parameter.grad = None


def _by_episode(branches: Branches) -> list[list[BranchKey]]:
    return [list(keys) for _, keys in groupby(branches, lambda key: key.episode)]


def _scoring_passes(micro_batches: Sequence[MicroBatch]) -> Iterator[MicroBatch]:
    """Passes that score the branches which come later than their episode's first micro-batch."""
    begun: set[int] = set()
    for each in micro_batches:
        if later := {key: branch for key, branch in each.branches.items() if key.episode in begun}:
            yield MicroBatch(later, each.recompute, scores_only=True)
        begun |= {key.episode for key in each.branches}


def _logit_chunks(branches: Branches, max_rows: int) -> Iterator[slice]:
    """Group episodes that share their sampling settings into at most `max_rows` rows of logits.

    Yields slices of the branches. An episode with more scored tokens is a chunk by itself.
    """
    start = end = used = 0
    previous = None
    for keys in _by_episode(branches):
        rows = sum(len(branches[key].targets) for key in keys)
        kind = branches[keys[0]].sampling, branches[keys[0]].targets.shape[1]
        if used and (kind != previous or used + rows > max_rows):
            yield slice(start, end)
            start, used = end, 0
        end, used, previous = end + len(keys), used + rows, kind
    yield slice(start, end)


def chunk_logprobs(
    policy: Policy,
    kernels: Kernels,
    hidden_states: Tensor,
    sequences: Sequence[TrainSequence],
    max_rows: int,
) -> list[Logprobs]:
    """One chunk's log-probabilities on the CPU, from its hidden states [scored tokens, hidden]."""
    sampling = sequences[0].sampling
    targets = upload(torch.cat([seq.targets for seq in sequences]), hidden_states.device)

    def compute(hidden_states: Tensor, part: slice) -> Tensor:
        """[rows, k + 1]: the k targets' log-probabilities, then the first target's untruncated."""
        logits = policy.logits(hidden_states)
        if not sampling.reshapes:
            logprobs = kernels.logprobs(logits, targets[part], sampling.temperature)
            return torch.cat([logprobs, logprobs[:, :1]], dim=1)
        seen = _seen_tokens(sequences, logits, part) if sampling.repetition_penalty != 1 else None
        complete = torch.cat(list(map(_complete_flags, sequences)))[part].to(logits.device)
        reshaped = reshape(logits, sampling, seen, targets[part], complete, kernels.find_cutoff)
        reference = Kernels()  # Unlike the fast kernels, it leaves the logits intact for reuse.
        logprobs = reference.logprobs(reshaped, targets[part], sampling.temperature)
        untruncated = reference.logprobs(logits, targets[part, :1], sampling.temperature)
        return torch.cat([logprobs, untruncated], dim=1)

    if len(hidden_states) <= max_rows:
        table = compute(hidden_states, slice(None))
    else:
        # The loss needs the whole episode first, so the backward pass recomputes the logits.
        parts = [slice(start, start + max_rows) for start in range(0, len(hidden_states), max_rows)]
        table = torch.cat(
            [checkpoint(compute, hidden_states[part], part, use_reentrant=False) for part in parts]
        )
    tables = table.cpu().split([len(seq.targets) for seq in sequences])
    return [Logprobs(rows[:, :-1], rows[:, -1]) for rows in tables]


def _complete_flags(seq: TrainSequence) -> Tensor:
    """[scored tokens] bool: whether the targets hold every token that truncation kept."""
    return torch.zeros(len(seq.targets), dtype=torch.bool) if seq.complete is None else seq.complete


def _seen_tokens(sequences: Sequence[TrainSequence], logits: Tensor, part: slice) -> Tensor:
    """[rows, vocabulary] bool: the tokens before each row's token, for the repetition penalty."""
    first_use = torch.full((len(sequences), logits.shape[1]), 2**30, dtype=torch.int32)
    cells = []
    for owner, seq in enumerate(sequences):
        positions = torch.arange(len(seq.tokens), dtype=torch.int32)
        first_use[owner].scatter_reduce_(0, torch.tensor(seq.tokens), positions, "amin")
        cells += [(owner, position) for position in scored_positions(seq)]
    owners, positions = torch.tensor(cells[part], device=logits.device).T
    return first_use.to(logits.device)[owners] < positions[:, None]
