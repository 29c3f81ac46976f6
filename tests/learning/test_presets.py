"""Each preset's gradient through the real learner, against autograd on its paper's objective.

The papers' forms run on stock `transformers` and share no code with covey's objective.
"""

from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM

from covey.config.algorithm import PRESETS
from covey.types import Sampling
from tests import engines
from tests.learning import steps
from tests.learning.steps import MAX_TOKENS, assert_same_gradient


def centred(rewards):
    return [r - r.mean() for r in rewards]


def standardised(rewards):
    return [(r - r.mean()) / (r.std() + 1e-4) for r in rewards]


def clipped(ratio, advantage, low=0.8, high=1.2):
    return torch.minimum(ratio * advantage, ratio.clamp(low, high) * advantage)


def kl(e):
    ratio = (e.ref - e.untruncated).exp()
    return ratio - ratio.log() - 1


def each(groups, advantages):
    return [
        pair
        for members, own in zip(groups, advantages, strict=True)
        for pair in zip(members, own, strict=True)
    ]


def rewards_of(groups, beta=0.0):
    return [
        torch.stack([e.reward - beta * (e.old_untruncated - e.ref).sum() for e in members])
        for members in groups
    ]


def token_mean(values):
    return torch.cat(values).mean()


def sequence_mean(values):
    return torch.stack([v.mean() for v in values]).mean()


def reinforce(groups):
    return token_mean([a * e.p for e, a in each(groups, centred(rewards_of(groups)))])


def importance_sampling(groups):
    return sum((a * (e.p - e.q).exp()).sum() for e, a in each(groups, centred(rewards_of(groups))))


def score_centering(groups):
    """The weighted score less its expectation under the sampler, summed over the vocabulary.

    Outside its 32 likeliest tokens, the sampler is taken to be proportional to the learner.
    """
    values = []
    for e, a in each(groups, centred(rewards_of(groups))):
        p, q = e.all_p.detach().exp(), e.all_q.exp()
        head = q >= q.topk(32).values[:, -1:]
        tail = p * ~head
        tail *= (q * ~head).sum(-1, keepdim=True) / tail.sum(-1, keepdim=True).clamp(min=1e-30)
        weighted = torch.minimum(p, 2 * torch.where(head, q, tail))  # q min(p / q, 2)
        expectation = (weighted * e.all_p.nan_to_num(neginf=0)).sum(-1)
        values.append(a * ((e.p - e.q).exp().clamp(max=2).detach() * e.p - expectation))
    return token_mean(values)


def grpo(groups, mean=sequence_mean):
    pairs = each(groups, standardised(rewards_of(groups)))
    return mean([clipped(e.ratio, a) - 0.04 * kl(e) for e, a in pairs])


def dr_grpo(groups):
    pairs = each(groups, centred(rewards_of(groups)))
    return sum(clipped(e.ratio, a).sum() for e, a in pairs) / (len(pairs) * MAX_TOKENS)


def dapo(groups):
    pairs = each(groups, standardised(rewards_of(groups)))
    assert any(e.truncated for e, _ in pairs)
    return token_mean([clipped(e.ratio, a, high=1.28) for e, a in pairs if not e.truncated])


def gspo(groups):
    pairs = each(groups, standardised(rewards_of(groups)))
    likelihoods = [(e.ratio.prod() ** (1 / len(e.ratio)), a) for e, a in pairs]
    return sequence_mean([clipped(s, a, 1 - 3e-4, 1 + 4e-4) for s, a in likelihoods])


def cispo(groups):
    pairs = each(groups, standardised(rewards_of(groups)))
    return token_mean([e.ratio.clamp(max=5).detach() * a * e.p for e, a in pairs])


def sapo(groups):
    pairs = each(groups, standardised(rewards_of(groups)))
    taus = [(e, a, 1.0 if a > 0 else 1.05) for e, a in pairs]
    return sequence_mean([4 / tau * (tau * (e.ratio - 1)).sigmoid() * a for e, a, tau in taus])


def rloo(groups):
    advantages = [r - (r.sum() - r) / (len(r) - 1) for r in rewards_of(groups, 0.05)]
    return sequence_mean([clipped(e.ratio.prod(), a) for e, a in each(groups, advantages)])


def reinforce_plus_plus(groups):
    advantages = centred(rewards_of(groups, 0.01))
    std = torch.cat(advantages).std() + 1e-4
    return token_mean([clipped(e.ratio, a / std) for e, a in each(groups, advantages)])


def sft(groups):
    return token_mean([e.untruncated for members in groups for e in members])


PAPERS = {
    "covey": score_centering,
    "reinforce": reinforce,
    "is": importance_sampling,
    "grpo": grpo,
    "bnpo": lambda groups: grpo(groups, token_mean),
    "dr_grpo": dr_grpo,
    "dapo": dapo,
    "gspo": gspo,
    "cispo": cispo,
    "sapo": sapo,
    "rloo": rloo,
    "reinforce++": reinforce_plus_plus,
    "sft": sft,
}
NEVER_CLIP = {"reinforce", "is", "sapo", "sft"}


def kept_set(logprobs, sampling):
    """[n, V] bool, by a full sort."""
    ranked, order = logprobs.exp().sort(descending=True)
    ranked[:, sampling.top_k or ranked.shape[1] :] = 0
    ranked /= ranked.sum(-1, keepdim=True)
    keep = (ranked > 0) & ((ranked.cumsum(-1) - ranked < sampling.top_p) | (sampling.top_p == 1))
    return torch.zeros_like(keep).scatter(1, order, keep)


def second_update(folder, paper, sampling, rank=4, **settings):
    """Reference, sampler, old and current weights all differ. Gives the two gradients."""
    built = engines.build(folder, rank=rank)
    model, trained = engines.plain_twin(folder, built)
    start = AutoModelForCausalLM.from_pretrained(folder)
    sampled_with = built.learner.weights(0).tensors
    chosen = steps.algorithm(**settings)
    groups = steps.sample_groups(
        built.sampler, steps.REWARDS, sampling, chosen.top_logprobs(sampling)
    )
    for episode in steps.episodes_of(groups) if not chosen.samples else ():
        episode.logprobs = episode.head = episode.reward = None
    steps.stir(built.parameters, 0.05, seed=2)
    learner = steps.Watched(built, drift=0.12)
    outcome = steps.run_step(steps.stage(sampling, epochs=2, **settings), groups, learner)

    def table(weights, episode):
        for name, parameter in trained.items():
            parameter.data.copy_(weights[name])
        return engines.plain_logprobs(model, episode.tokens, episode.mask, sampling.temperature)

    def view(episode):
        ids = torch.tensor(episode.completion_ids)[:, None]
        with torch.no_grad():
            q, o = table(sampled_with, episode), table(learner.updates[0].weights, episode)
            ref = engines.plain_logprobs(start, episode.tokens, episode.mask, sampling.temperature)
        p = table(learner.updates[1].weights, episode)
        outside = ~kept_set(q, sampling)
        all_q, all_o, all_p = (
            t.masked_fill(outside, -torch.inf).log_softmax(-1) for t in (q, o, p)
        )
        tables = {"q": all_q, "old": all_o, "p": all_p, "ref": ref}
        tables |= {"untruncated": p, "old_untruncated": o}
        e = SimpleNamespace(**{name: t.gather(1, ids)[:, 0] for name, t in tables.items()})
        e.all_q, e.all_p, e.ratio = all_q, all_p, (e.p - e.old).exp()
        e.reward, e.truncated = episode.reward, episode.finish == "length"
        return e

    (-paper([[view(episode) for episode in group.episodes] for group in groups])).backward()
    return learner.updates[1].gradient, engines.gradient(trained), steps.update_lines(outcome)[1]


def test_every_preset_has_a_paper():
    assert PAPERS.keys() == PRESETS.keys()


@pytest.mark.parametrize("preset", PAPERS)
def test_the_gradient_is_the_papers(tiny_model, preset):
    cool = Sampling(0.3)  # so that some ratios pass even CISPO's limit
    ours, theirs, line = second_update(tiny_model(), PAPERS[preset], cool, preset=preset)

    assert_same_gradient(ours, theirs)
    if preset not in NEVER_CLIP:
        assert 0 < line["weight/clipped"] + line["weight/dropped"] < 1


@pytest.mark.parametrize("preset", ["covey", "grpo", "rloo", "sft"])
@pytest.mark.parametrize(
    "sampling", [Sampling(0.7, top_k=5), Sampling(0.5, top_p=0.6), Sampling(top_k=9, top_p=0.8)]
)
def test_the_gradient_is_the_papers_under_truncation(tiny_model, preset, sampling):
    ours, theirs, line = second_update(tiny_model(), PAPERS[preset], sampling, preset=preset)

    assert_same_gradient(ours, theirs)
    if preset not in NEVER_CLIP:
        assert 0 < line["weight/clipped"] + line["weight/dropped"] < 1


def test_the_reference_is_a_copy_of_the_start_when_all_weights_train(tiny_model):
    ours, theirs, line = second_update(tiny_model(), grpo, Sampling(), rank=0, preset="grpo")
    assert_same_gradient(ours, theirs)
    assert line["kl"] > 0.01


def test_an_inexact_sampler_adds_a_truncated_weight_on_old_over_sampler(tiny_model):
    def paper(groups):
        pairs = each(groups, standardised(rewards_of(groups)))
        corrected = [((e.old - e.q).exp().clamp(max=2), e, a) for e, a in pairs]
        return sequence_mean([w * clipped(e.ratio, a) - 0.04 * kl(e) for w, e, a in corrected])

    ours, theirs, line = second_update(
        tiny_model(), paper, Sampling(0.5), preset="grpo", inexact=True
    )
    assert_same_gradient(ours, theirs)
    assert line["mismatch/clipped"] > 0


def test_the_kl_bias_correction_keeps_the_ratios_gradient(tiny_model):
    def paper(groups):
        pairs = each(groups, standardised(rewards_of(groups)))
        return sequence_mean([clipped(e.ratio, a) - 0.5 * e.ratio * kl(e) for e, a in pairs])

    settings = {"preset": "grpo", "kl": 0.5, "kl_bias_correction": True}
    assert_same_gradient(*second_update(tiny_model(), paper, Sampling(), **settings)[:2])
