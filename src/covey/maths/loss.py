"""The policy-gradient loss. One expression serves GRPO and every other preset.

For each trained token y:

    loss = -A (sg(w) log p_y - c) + kl * k3

    A    the token's advantage (learning/advantages.py)
    p    the learner's distribution. q is the sampler's, and o the old policy's
    w    the importance weight: a clipped p / o, times a clipped o / q if `mismatch` is set
         (importance.py). sg() stops its gradient
    c    the score-centering correction, explained at `centering_residuals`
    k3   an estimate of the KL divergence from the reference model

The gradient equals that of the preset's published loss (PPO's clipped surrogate, say). The value
does not, and means little. `loss_normalizers` says how the token losses become one number.

Everything here can be pickled, so that a learner in another process can compute the loss.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from covey.maths.importance import ImportanceWeights, Rule, importance_weights, k3, log_ratio
from covey.types import Logprobs

_MIN_TAIL_MASS = 1e-6


@dataclass(frozen=True)
class LossInputs:
    """The constants of the loss for one episode's n trained tokens. None has a gradient.

    There is no `loss_mask` here, since the tensors hold only the tokens where `Episode.mask` is 1.
    """

    advantages: Tensor
    """[n]."""
    inference_logprobs: Tensor | None
    """[n] log q, from the sampler. None for a reference response: then w = 1 and c = 0."""
    old_logprobs: Tensor | None = None
    """[n] log o. None while the learner has not moved, so that o is sg(p)."""
    ref_logprobs: Tensor | None = None
    """[n] from the frozen reference model, untruncated. None without a KL term."""
    top_k_logprobs: Tensor | None = None
    """[n, k] log q of the sampler's k likeliest tokens, for centering."""
    normalizer: float = 1.0
    """The factor on the sum of the token losses, from `loss_normalizers`."""


class LossOutputs(NamedTuple):
    """One episode's [n] token losses, and the two factors of w, which the metrics report."""

    losses: Tensor
    weight: ImportanceWeights | None = None
    mismatch: ImportanceWeights | None = None


@dataclass(frozen=True)
class PolicyLoss:
    """The loss of one episode. Its fields are the parts that differ between presets."""

    weight: Rule = None
    """How p / o is clipped."""
    mismatch: Rule = None
    """How o / q is clipped. None leaves that factor out."""
    dual_clip: float = 0.0
    centering: bool = False
    kl: float = 0.0
    kl_bias_correction: bool = False
    custom: Callable[..., Tensor] | None = None
    """The user's token losses, in place of the whole expression."""

    def __call__(self, inputs: LossInputs, trainer: Logprobs) -> LossOutputs:
        """`trainer.logprobs` is [n, 1 + k] log p: of the sampled token, then of the top k."""
        trainer_logprobs, advantages = trainer.logprobs[:, 0], inputs.advantages
        old = trainer_logprobs.detach() if inputs.old_logprobs is None else inputs.old_logprobs
        sampled = inputs.inference_logprobs
        if self.custom is not None:
            losses = self.custom(
                logprobs=trainer_logprobs,
                advantages=advantages,
                old_logprobs=old,
                sampler_logprobs=old if sampled is None else sampled,
                untruncated_logprobs=trainer.untruncated,
                reference_logprobs=inputs.ref_logprobs,
                kl=self.kl,
            )
            return LossOutputs(losses)

        score, weight, mismatch = trainer_logprobs, None, None
        if sampled is not None:
            weight = importance_weights(self.weight, score, old, advantages, self.dual_clip)
            score = weight.weights * score
            if self.mismatch is not None:
                mismatch = importance_weights(self.mismatch, old, sampled, advantages)
                score = mismatch.weights * score
            if self.centering:
                log_p, log_q = trainer.logprobs[:, 1:], inputs.top_k_logprobs
                assert log_q is not None
                residuals = centering_residuals(
                    self.weight, log_p, log_q, advantages, self.dual_clip
                )
                score = score - centering_correction(residuals, log_p)
        losses = -advantages * score

        if self.kl:
            assert inputs.ref_logprobs is not None
            penalty = k3(trainer.untruncated, inputs.ref_logprobs)
            if self.kl_bias_correction and sampled is not None:
                penalty = penalty * log_ratio(trainer_logprobs, old).exp()
            losses = losses + self.kl * penalty
        return LossOutputs(losses, weight, mismatch)


@dataclass(frozen=True)
class MinibatchLoss:
    """The `Loss` that `Learner.backward` is given: `inputs[i]` belongs to the i-th sequence."""

    policy_loss: PolicyLoss
    inputs: Sequence[LossInputs]

    def __call__(self, index: int, trainer: Logprobs) -> Tensor:
        inputs = self.inputs[index]
        return self.policy_loss(inputs, trainer).losses.sum() * inputs.normalizer


def loss_normalizers(reduce: str, lengths: Sequence[int], max_tokens: int) -> list[float]:
    """For each episode of one optimizer update, the factor on the sum of its token losses.

    The factors are fixed beforehand, so micro-batching and data parallelism cannot change the
    gradient.
    """
    episodes = len(lengths)
    if reduce == "sequence":
        return [1 / (episodes * length) for length in lengths]
    divisors = {
        "token": sum(lengths),
        "episode": episodes,
        "constant": episodes * max_tokens,
        "sum": 1,
    }
    return [1 / divisors[reduce] for _ in lengths]


@torch.no_grad()
def centering_residuals(
    rule: Rule, learner: Tensor, sampler: Tensor, advantages: Tensor, dual_clip: float = 0.0
) -> Tensor:
    """[n, k] the coefficients of score centering, q f(p / q) - α p, where f is the weight rule.

    When the sampler q is not the learner p, the expected weighted score under q is not zero, and it
    pulls the learner towards the sampler whatever the reward. The gradient of c is that
    expectation: exact over the sampler's top k, and with q taken to be proportional to p over the
    other tokens, the tail (Marek and Ryabinin, arXiv 2609.20807).

    learner, sampler: [n, k] log-probabilities of the top k. An empty slot is -inf, and gets 0.
    advantages: [n].
    """
    # The tail is weighed as one more token: α = ρ f(1 / ρ), where ρ = its q / its p.
    log_p, log_q = _with_tail(learner), _with_tail(sampler)
    empty = log_q.isneginf()
    finite_log_q = log_q.masked_fill(empty, 0)
    f = importance_weights(rule, log_p, finite_log_q, advantages[:, None], dual_clip).weights
    p, weighted_q = log_p.exp(), log_q.exp() * f
    alpha = weighted_q[:, -1:] / p[:, -1:]
    return (weighted_q - alpha * p).masked_fill(empty, 0)[:, :-1]


def centering_correction(residuals: Tensor, learner: Tensor) -> Tensor:
    """[n] c, from the [n, k] residuals and the learner's log-probabilities of the top k."""
    return (residuals * learner.masked_fill(learner.isneginf(), 0)).sum(-1)


def entropy_bound(top_k: Tensor) -> Tensor:
    """[n] the least entropy that a distribution with these [n, k] log-probabilities can have."""
    probabilities = top_k.exp()
    tail = (1 - probabilities.sum(-1)).clamp(min=0)
    return torch.special.entr(probabilities).sum(-1) + torch.special.entr(tail)


def _with_tail(top_k: Tensor) -> Tensor:
    """[n, k + 1]: append the log of the probability mass outside the top k."""
    tail = (1 - top_k.exp().sum(-1, keepdim=True)).clamp(min=_MIN_TAIL_MASS)
    return torch.cat([top_k, tail.log()], dim=-1)
