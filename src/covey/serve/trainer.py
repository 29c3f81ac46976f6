"""One training client's adapter, gradient and optimizer. It is used on the engine's thread."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import torch
from pydantic import ValidationError
from tinker import types
from torch import Tensor

from covey.config.settings import OptimizerSettings
from covey.engine.learner import Optimizer
from covey.engine.microbatches import MicroBatchRunner
from covey.errors import InputError
from covey.serve.adapter import Adapter
from covey.serve.base import Base
from covey.serve.batches import Batch, Datum, write_output
from covey.types import Logprobs, TrainSequence


class Trainer:
    def __init__(self, base: Base, adapter: Adapter, moments: Mapping[str, Tensor]) -> None:
        self.adapter = adapter.to(base.engine.device)
        self._parameters = [tensor.requires_grad_() for tensor in self.adapter.parameters.values()]
        self._settings = OptimizerSettings()
        self.optimizer = Optimizer(self.adapter.parameters, self._settings)
        self.optimizer.restore(moments)
        self._network = base.network(adapter.shape)
        self._passes = MicroBatchRunner(self._network, base.engine.budget)

    def run(self, batch: Batch) -> bytes:
        """If it fails, the gradient is as it was."""
        data, repeated = batch.data, _repeated_rows(batch)
        traces = list(map(_trace, data, repeated))

        def loss(index: int, scores: Logprobs) -> Tensor:
            inputs = {name: each[repeated[index] :] for name, each in data[index].inputs.items()}
            shape = data[index].targets[repeated[index] :].shape
            return batch.loss(scores.logprobs.reshape(shape), inputs).sum()

        parameters = self.adapter.parameters
        if batch.forward_only:
            policy = self._network.bind({name: p.detach() for name, p in parameters.items()})
            parts = list(self._passes.forward(policy, traces))
        else:
            before = [None if p.grad is None else p.grad.clone() for p in self._parameters]
            try:
                parts = list(self._passes.backward(parameters, traces, loss))
            except BaseException:
                for parameter, gradient in zip(self._parameters, before, strict=True):
                    parameter.grad = gradient
                raise
        found = {index: scores for part in parts for index, scores in part.items()}
        logprobs: list[Tensor] = []
        for index, (datum, rows) in enumerate(zip(data, repeated, strict=True)):
            own = found[index].logprobs.reshape(datum.targets[rows:].shape)
            logprobs.append(torch.cat([logprobs[-1][:rows], own]) if rows else own)
        return write_output(batch, logprobs)

    def step(self, settings: OptimizerSettings) -> dict[str, Any]:
        """A gradient that is not finite is only cleared."""
        if settings.model_dump(exclude={"lr"}) != self._settings.model_dump(exclude={"lr"}):
            moments = self.optimizer.state()
            self._settings, self.optimizer = settings, Optimizer(self.adapter.parameters, settings)
            self.optimizer.restore(moments)
        return {"metrics": {"unclipped_grad_l2:mean": self.optimizer.step(settings.lr)}}


def adam_settings(given: Any) -> OptimizerSettings:
    if not isinstance(given, types.AdamParams):
        raise InputError(f"optim_step: this server has only Adam, not {given.type}.")
    try:
        return OptimizerSettings(
            lr=given.learning_rate,
            betas=(given.beta1, given.beta2),
            eps=given.eps,
            weight_decay=given.weight_decay,
            max_grad_norm=given.grad_clip_norm,
        )
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"optim_step: {first['loc'][0]}: {first['msg']}.") from None


def _repeated_rows(batch: Batch) -> list[int]:
    """For each datum, how many of its first rows can be copied from the datum before.

    The API scores every position, and so a group's prompt once for each member.
    """
    counts = [0]
    for before, datum in pairwise(batch.data):
        most = min(len(before.tokens), len(datum.tokens) - 1)
        if not most or before.targets.shape[1:] != datum.targets.shape[1:]:
            counts.append(0)
            continue
        differ = [torch.tensor(before.tokens[:most]) != torch.tensor(datum.tokens[:most])]
        differ += [before.targets[:most] != datum.targets[:most]]
        if not batch.forward_only:
            differ += [batch.loss.may_pull(datum.inputs)[:most]]
        needed = torch.cat([each.reshape(most, -1) for each in differ], dim=1).any(1)
        counts.append(int((needed.cumsum(0) == 0).sum()))
    return counts


def _trace(datum: Datum, skipped: int) -> TrainSequence:
    """The token after the input is never read: the targets say what to score there."""
    scored = len(datum.tokens) - skipped
    mask = [0] * (skipped + 1) + [1] * scored
    return TrainSequence([*datum.tokens, 0], mask, datum.targets[skipped:].reshape(scored, -1))
