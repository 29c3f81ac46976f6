"""Each weight rule against autograd on its paper's surrogate objective."""

import math

import pytest
import torch

from covey.config.algorithm import RULES
from covey.maths.importance import importance_weights
from covey.maths.loss import LossInputs, MinibatchLoss, PolicyLoss
from covey.maths.rules import ClipRange
from covey.types import Logprobs


def ppo(r, a, low=0.8, high=1.2):
    return torch.minimum(r * a, r.clamp(low, high) * a).sum()


def dual_clip_ppo(p, o, a):
    r = (p - o).exp()
    surrogate = torch.minimum(r * a, r.clamp(0.8, 1.2) * a)
    return (surrogate.clamp(min=3 * a) if a < 0 else surrogate).sum()


def mis(p, o, a):
    r = (p - o).exp()
    return ((r >= 0.5) * (r <= 5) * r * a).sum()


def topr(p, o, a):
    taper = (p.sum() - o.sum()).exp().clamp(0, 1).detach() if a < 0 else 1
    return taper * a * p.sum()


def dppo(p, o, a):
    r, moved = (p - o).exp(), (p.exp() - o.exp()).abs() > 0.2
    blocked = moved & (r > 1 if a > 0 else r < 1)
    return (~blocked * r * a).sum()


def sapo(p, o, a):
    tau = 1.0 if a > 0 else 1.05
    return (4 / tau * (tau * ((p - o).exp() - 1)).sigmoid() * a).sum()


PAPERS = {
    "none": lambda p, o, a: (a * p).sum(),
    "is": lambda p, o, a: ((p - o).exp() * a).sum(),
    "tis": lambda p, o, a: ((p - o).exp().clamp(max=2).detach() * a * p).sum(),
    "mis": mis,
    "ppo": lambda p, o, a: ppo((p - o).exp(), a),
    "dapo": lambda p, o, a: ppo((p - o).exp(), a, high=1.28),
    "cispo": lambda p, o, a: ((p - o).exp().clamp(max=5).detach() * a * p).sum(),
    "gspo": lambda p, o, a: len(p) * ppo((p - o).mean().exp(), a, 0.9997, 1.0004),
    "topr": topr,
    "dppo": dppo,
    "sapo": sapo,
}


def compare(policy_loss, paper):
    """The share of tokens that were clipped or dropped, having checked every gradient."""
    generator = torch.Generator().manual_seed(0)
    limited = []
    # The spreads straddle every band, from GSPO's to CISPO's.
    for spread in (1e-3, 0.3, 2.0):
        for advantage in (1.3, -0.7) * 6:
            old = torch.rand(9, generator=generator, dtype=torch.float64).log() * 2
            now = (old + spread * torch.randn(9, generator=generator)).clamp(max=0).requires_grad_()
            inputs = LossInputs(
                torch.full_like(old, advantage), inference_logprobs=old, old_logprobs=old
            )
            scores = Logprobs(now[:, None], now)
            (ours,) = torch.autograd.grad(MinibatchLoss(policy_loss, [inputs])(0, scores), now)
            (theirs,) = torch.autograd.grad(-paper(now, old, advantage), now)
            torch.testing.assert_close(ours, theirs)
            weight = policy_loss(inputs, scores).weight
            limited.append(weight.clipped | (weight.weights == 0))
    return torch.cat(limited).float().mean()


@pytest.mark.parametrize("name", RULES)
def test_the_gradient_is_the_papers(name):
    limited = compare(PolicyLoss(None if name == "none" else RULES[name]), PAPERS[name])
    assert limited == 0 if name in ("none", "is", "sapo") else 0 < limited < 1


def test_dual_clip_also_drops_large_ratios_of_negative_advantages():
    plain = compare(PolicyLoss(RULES["ppo"]), PAPERS["ppo"])
    assert compare(PolicyLoss(RULES["ppo"], dual_clip=3), dual_clip_ppo) > plain


def test_a_pessimistic_clamp_holds_only_the_side_that_the_advantage_pushes_to():
    band = ClipRange("ppo", "token", 0.5, 2, "clamp", "pessimistic")
    ratio, advantages = torch.tensor([0.1, 4, 0.1, 4]), torch.tensor([1, 1, -1, -1])
    weights, clipped = importance_weights(band, ratio.log(), torch.zeros(4), advantages)
    assert weights.tolist() == pytest.approx([0.1, 2, 0.5, 4])
    assert clipped.tolist() == [False, True, True, False]


@pytest.mark.parametrize(("advantage", "weight"), [(1.0, 0), (-1.0, math.exp(20))])
def test_a_long_sequences_product_is_finite_and_counts_as_limited(advantage, weight):
    band = ClipRange("ppo", "product", 0.8, 1.2, "drop", "pessimistic")
    old = torch.full([2000], -1.0)
    weights, clipped = importance_weights(band, old + 0.05, old, torch.full([2000], advantage))
    assert weights.tolist() == pytest.approx([weight] * 2000)
    assert (clipped | (weights == 0)).all()


@pytest.mark.parametrize("name", sorted(RULES.keys() - {"none"}))
def test_extreme_ratios_give_finite_weights(name):
    now, old = torch.tensor([0.0, -500, 0, -500]), torch.tensor([-500.0, 0, -500, 0])
    assert (
        importance_weights(RULES[name], now, old, torch.tensor([1, 1, -1, -1]))
        .weights.isfinite()
        .all()
    )
