"""Drift, by enumeration: the expected gradient under the sampler at a constant advantage."""

import math

import pytest
import torch

from covey.config.algorithm import RULES
from covey.maths.loss import (
    LossInputs,
    MinibatchLoss,
    PolicyLoss,
    centering_residuals,
    entropy_bound,
)
from covey.types import Logprobs

VOCABULARY = 12
CENTRABLE = {"none": None} | {n: RULES[n] for n in ("tis", "mis", "ppo", "dapo", "cispo", "sapo")}


def policies():
    generator = torch.Generator().manual_seed(3)
    logits, bias = 1.5 * torch.randn(2, VOCABULARY, generator=generator, dtype=torch.float64)
    return logits.requires_grad_(), (logits.detach() + bias).log_softmax(-1)


def drift(policy_loss, logits, sampler, top_logprobs=VOCABULARY, advantage=1.0):
    head, total = sampler.topk(top_logprobs), 0
    objective = [
        LossInputs(
            torch.tensor([advantage]),
            sampler[y, None],
            sampler[y, None],
            top_k_logprobs=head.values[None],
        )
        for y in range(VOCABULARY)
    ]
    for y in range(VOCABULARY):
        logprobs = logits.log_softmax(-1)[[y, *head.indices.tolist()]][None]
        loss = MinibatchLoss(policy_loss, objective)(y, Logprobs(logprobs, logprobs[:, 0]))
        total = total + sampler[y].exp() * loss
    return torch.autograd.grad(total, logits)[0].norm()


@pytest.mark.parametrize("name", CENTRABLE)
@pytest.mark.parametrize("advantage", [1.0, -1.0])
@pytest.mark.parametrize("dual_clip", [0, 1.5])
def test_centering_removes_the_drift(name, advantage, dual_clip):
    def measure(centering):
        policy_loss = PolicyLoss(CENTRABLE[name], dual_clip=dual_clip, centering=centering)
        return drift(policy_loss, *policies(), advantage=advantage)

    assert measure(centering=False) > 1e-3
    assert measure(centering=True) < 1e-12


@pytest.mark.parametrize("name", CENTRABLE)
def test_a_short_head_is_exact_when_the_tails_are_proportional(name):
    logits, _ = policies()
    bias = torch.zeros(VOCABULARY, dtype=torch.float64)
    bias[logits.topk(4).indices] = torch.tensor([0.5, 3, 1, 2], dtype=torch.float64)
    sampler = (logits.detach() + bias).log_softmax(-1)

    assert drift(PolicyLoss(CENTRABLE[name]), logits, sampler, 4) > 1e-3
    assert drift(PolicyLoss(CENTRABLE[name], centering=True), logits, sampler, 4) < 1e-12


def test_there_is_no_correction_under_plain_importance_sampling_or_equal_policies():
    logits, sampler = policies()
    head = sampler.topk(5)
    p, q, one = logits.log_softmax(-1)[head.indices][None], head.values[None], torch.ones(1)

    assert centering_residuals(RULES["tis"], p, q, one).abs().max() > 1e-3
    assert centering_residuals(RULES["is"], p, q, one).abs().max() < 1e-12
    assert centering_residuals(RULES["tis"], q, q, one).abs().max() < 1e-12


def test_empty_slots_count_for_nothing_in_the_loss_or_its_gradient():
    def loss_and_gradient(empty):
        learner = torch.tensor([[0.2, 0.2, 0.7] + [0] * empty]).log().requires_grad_()
        head = torch.tensor([[0.8, 0.1] + [0] * empty]).log()
        inputs = LossInputs(torch.ones(1), head[:, 0], head[:, 0], top_k_logprobs=head)
        policy_loss = PolicyLoss(RULES["tis"], centering=True)
        loss = MinibatchLoss(policy_loss, [inputs])(0, Logprobs(learner, learner[:, 0]))
        return loss.item(), torch.autograd.grad(loss, learner)[0][0].tolist()

    loss, gradient = loss_and_gradient(0)
    assert loss_and_gradient(2) == (pytest.approx(loss), pytest.approx([*gradient, 0, 0]))


def test_the_entropy_bound_takes_the_tail_as_one_token():
    head = torch.tensor([[0.5, 0.25, 0], [1, 0, 0]]).log()
    assert entropy_bound(head).tolist() == pytest.approx([1.5 * math.log(2), 0])
