import pickle

import pytest
import torch

from covey.config.algorithm import RULES
from covey.maths.loss import LossInputs, MinibatchLoss, PolicyLoss, loss_normalizers
from covey.types import Logprobs


@pytest.mark.parametrize("difference", [100, -100])
@pytest.mark.parametrize("corrected", [False, True])
def test_a_huge_distance_from_the_reference_stays_finite(difference, corrected):
    logprobs = torch.tensor([-101.0, -2.0], requires_grad=True)
    known = logprobs.detach()
    inputs = LossInputs(torch.ones(2), known, ref_logprobs=known + torch.tensor([difference, 0.1]))
    policy_loss = PolicyLoss(kl=0.04, kl_bias_correction=corrected)

    loss = MinibatchLoss(policy_loss, [inputs])(0, Logprobs(logprobs[:, None], logprobs))

    assert loss.isfinite() and torch.autograd.grad(loss, logprobs)[0].isfinite().all()


def test_an_episode_that_nobody_sampled_has_weight_1_and_no_centering():
    logprobs = torch.tensor([-1.0, -3.0], requires_grad=True)
    policy_loss = PolicyLoss(RULES["mis"], RULES["tis"], centering=True)
    inputs = LossInputs(
        torch.full([2], 0.5), inference_logprobs=None, old_logprobs=torch.tensor([-9.0, 0])
    )

    MinibatchLoss(policy_loss, [inputs])(0, Logprobs(logprobs[:, None], logprobs)).backward()

    assert logprobs.grad.tolist() == [-0.5, -0.5]


def test_it_survives_pickling():
    q, p = torch.tensor([-1.0, -2.0]), torch.tensor([-0.1, -2.5])
    objective = MinibatchLoss(
        PolicyLoss(RULES["tis"]), [LossInputs(torch.ones(2), q, q, normalizer=0.5)]
    )
    scores = Logprobs(p[:, None], p)
    assert pickle.loads(pickle.dumps(objective))(0, scores) == objective(0, scores)


@pytest.mark.parametrize(
    ("reduce", "expected"),
    [
        ("token", [1 / 5, 1 / 5]),
        ("sequence", [1 / 2, 1 / 8]),
        ("episode", [1 / 2, 1 / 2]),
        ("constant", [1 / 20, 1 / 20]),
        ("sum", [1, 1]),
    ],
)
def test_reductions(reduce, expected):
    assert loss_normalizers(reduce, [1, 4], max_tokens=10) == expected
