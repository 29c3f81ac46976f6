"""What every learner must do."""

import math
from contextlib import ExitStack
from dataclasses import replace

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from covey.errors import InputError
from covey.learning.logprobs import train_sequence
from covey.types import NO_TOKEN, Sampling, TrainSequence
from tests import branching
from tests.contracts.harness import REFUSABLE, Contract, Subject, plain_scores, trained
from tests.contracts.sampler import assert_plain, requests
from tests.engines import flat, trace


def batch(back_end):
    """Shared prompts, shared beginnings, a twin, a prefix, and a gap in the mask."""
    warm = back_end.heated(0.7)
    traces = [
        trace((0, 5, 6, 2), [7, 8, 9, 1], warm),
        trace((0, 5, 6, 2), [7, 8, 10, 11, 12, 13, 1], warm),
        trace((0, 5, 6, 2), [7, 8, 9, 1], warm),
        trace((0, 5, 6, 2), [7, 8], warm),
        trace((0, 5, 30, 31, 2), [1], warm),
        TrainSequence(
            [0, 9, 3, 4, 20, 21, 5], [0, 0, 1, 1, 0, 0, 1], torch.tensor([[3], [4], [5]]), warm
        ),
    ]
    return [replace(t, targets=torch.cat([t.targets, t.targets + 7], dim=1)) for t in traces]


def loss_from(first):
    """Not linear, and not a sum over tokens: a loss is any function of an episode's scores."""

    def loss(index, logprobs):
        weight = first + index - 2.5
        return weight * logprobs[:, 0].mean().exp() + logprobs[:, 1].square().mean() / 10

    return loss


def learn(learner, traces, first=0):
    loss = loss_from(first)
    return learner.backward(traces, lambda index, scores: loss(index, scores.logprobs))


def assert_scores(back_end, found, traces, model):
    for asked, scores in zip(traces, found, strict=True):
        expected = plain_scores(model, asked)
        back_end.assert_close(scores.logprobs, expected)
        back_end.assert_close(scores.untruncated, expected[:, 0])


def assert_step_follows_autograd(back_end, traces):
    """The learner has accumulated the gradient of these traces."""
    plain, loss = back_end.plain, loss_from(0)
    losses = [loss(index, plain_scores(plain, asked)) for index, asked in enumerate(traces)]
    assert_step_descends(back_end, sum(losses))


def assert_step_descends(back_end, plain_loss):
    """The learner has accumulated the gradient of this loss of the plain model."""
    plain = back_end.plain
    plain_loss.backward()
    gradient = flat(p.grad for p in plain.parameters() if p.requires_grad)
    norm = back_end.learner.step(lr=0.5)
    if "norm" not in back_end.lacks:
        assert norm == pytest.approx(float(gradient.norm()), rel=back_end.tolerance)
    expected = gradient / (gradient.abs() + 1) if "sgd" in back_end.lacks else gradient
    moved = (trained(plain) - trained(back_end.exported())) / 0.5
    assert (moved - expected).norm() < back_end.tolerance * expected.norm()


class LearnerContract(Contract):
    def test_logprobs_are_those_of_the_model_that_it_exports(self, back_end):
        traces = batch(back_end)
        assert_scores(back_end, back_end.learner.logprobs(traces), traces, back_end.plain)

    def test_the_reference_is_the_starting_model(self, back_end):
        start, traces = AutoModelForCausalLM.from_pretrained(back_end.folder), batch(back_end)
        assert_scores(back_end, back_end.learner.logprobs(traces, reference=True), traces, start)
        moved = plain_scores(start, traces[0]) - plain_scores(back_end.plain, traces[0])
        assert moved.abs().max() > 2 * back_end.tolerance

    def test_a_step_follows_autograd_and_backward_accumulates(self, back_end):
        traces = batch(back_end)
        found = learn(back_end.learner, traces[:1]) + learn(back_end.learner, traces[1:], first=1)
        assert_scores(back_end, found, traces, back_end.plain)
        assert_step_follows_autograd(back_end, traces)

    def test_a_step_on_one_episode_follows_autograd(self, back_end):
        traces = batch(back_end)[:1]
        learn(back_end.learner, traces)
        assert_step_follows_autograd(back_end, traces)

    @pytest.mark.parametrize("preset", ["covey", "gspo"])
    def test_a_step_on_branches_follows_autograd_over_each_request_alone(self, back_end, preset):
        sequences, loss, plain_loss = branching.lesson(back_end.plain, preset)
        back_end.learner.backward(sequences, loss)
        assert_step_descends(back_end, plain_loss)

    def test_a_branch_sees_no_other_under_the_policy_or_the_reference(self, back_end):
        start = AutoModelForCausalLM.from_pretrained(back_end.folder)
        sequences = [train_sequence(branching.episode_of(b), Sampling()) for b in branching.BATCH]
        for model in (back_end.plain, start):
            found = back_end.learner.logprobs(sequences, reference=model is start)
            for branches, asked, scores in zip(branching.BATCH, sequences, found, strict=True):
                expected = branching.each_request_alone(model, branches).gather(1, asked.targets)
                back_end.assert_close(scores.logprobs, expected)
                back_end.assert_close(scores.untruncated, expected[:, 0])

    def test_an_episode_does_not_see_the_one_packed_beside_it(self, back_end):
        second = trace((0, 5, 6, 2), [20, 21, 22])
        one, other = (trace((0, 5, 6, 2), [7, token, 9]) for token in (8, 15))
        beside_one = back_end.learner.logprobs([one, second])[1].logprobs
        beside_other = back_end.learner.logprobs([other, second])[1].logprobs
        assert torch.equal(beside_one, beside_other)
        back_end.assert_close(beside_one, plain_scores(back_end.plain, second))

    @pytest.mark.parametrize("top_logprobs", [0, 4, 64])
    @pytest.mark.parametrize(
        "sampling",
        [Sampling(), Sampling(top_k=5), Sampling(0.8, top_p=0.9), Sampling(repetition_penalty=1.4)],
        ids=["temperature", "top_k", "top_p", "penalty"],
    )
    def test_the_ratio_to_the_sampler_is_one(self, back_end, sampling, top_logprobs):
        back_end.require(sampling)
        sampling, prompt = sampling if sampling.reshapes else back_end.heated(0.7), (0, 5, 6, 2)
        asked = [
            back_end.request(prompt, n, 12, sampling, top_logprobs=top_logprobs) for n in range(6)
        ]
        for completion in back_end.sample(asked):
            sequence = alone = trace(prompt, completion.tokens, sampling)
            recorded = completion.logprobs[:, None]
            if head := completion.head:
                targets = torch.cat([sequence.targets, head.ids], dim=1)
                sequence = replace(sequence, targets=targets, complete=head.complete)
                recorded = torch.cat([recorded, head.logprobs], dim=1)
            [scores] = back_end.learner.logprobs([sequence])
            back_end.assert_close(scores.logprobs, recorded)
            back_end.assert_close(scores.untruncated, plain_scores(back_end.plain, alone)[:, 0])

    def test_an_empty_slot_scores_minus_infinity_and_leaves_the_gradient_finite(self, back_end):
        asked = TrainSequence([0, 5, 6], [0, 0, 1], torch.tensor([[6, NO_TOKEN]]))
        [scores] = back_end.learner.backward([asked], lambda _, scores: scores.logprobs[0, 0])
        assert scores.logprobs[0, 1] == -math.inf
        back_end.learner.step(lr=0.1)
        assert 0 < (trained(back_end.exported()) - trained(back_end.plain)).norm() < math.inf

    def test_a_gradient_that_is_not_finite_or_is_discarded_never_reaches_the_weights(
        self, back_end
    ):
        learner, traces = back_end.learner, batch(back_end)
        learner.backward(traces, lambda _, scores: scores.logprobs.sum() * math.inf)
        assert not math.isfinite(learner.step(lr=0.1))
        learn(learner, traces, first=7)
        learner.discard()
        assert torch.equal(trained(back_end.exported()), trained(back_end.plain))
        learn(learner, traces)
        assert_step_follows_autograd(back_end, traces)

    def test_load_goes_back_to_a_save(self, back_end, tmp_path):
        learner, traces = back_end.learner, batch(back_end)
        back_end.nudge(traces[0])
        learner.save(tmp_path)
        saved = trained(back_end.exported())
        back_end.nudge(traces[1])
        assert not torch.equal(trained(back_end.exported()), saved)
        learner.load(tmp_path)
        assert torch.equal(trained(back_end.exported()), saved)

    def test_it_sends_the_tensors_that_the_merged_model_saves(self, back_end, tmp_path):
        if "send" in back_end.lacks:
            pytest.skip("it is hosted")
        merged = back_end.exported()
        merged = merged.merge_and_unload() if isinstance(merged, PeftModel) else merged
        merged.save_pretrained(tmp_path)
        expected = load_file(tmp_path / "model.safetensors")
        torch.testing.assert_close(back_end.learner.send_weights(dict, torch.float32), expected)
        name, first = back_end.learner.send_weights(next, torch.bfloat16)  # It may stop early.
        torch.testing.assert_close(first, expected[name].bfloat16())
        back_end.learner.logprobs(batch(back_end))


class StartContract:
    """These start the back end themselves, so a class that inherits them must not hold one."""

    def test_what_it_lacks_is_refused_as_it_starts(self, offer, tmp_path):
        if not (refused := sorted(offer.lacks & REFUSABLE.keys())):
            pytest.skip("it refuses nothing")
        for name in refused:
            needs = offer.needs(out=str(tmp_path), **REFUSABLE[name])
            keys = [key for section in REFUSABLE[name].values() for key in section]
            with ExitStack() as resources, pytest.raises(InputError, match="|".join(keys)):
                offer.start(needs, resources)

    def test_a_merge_keeps_the_policy_and_makes_it_the_reference(self, offer, tmp_path_factory):
        if "merge" in offer.lacks or not offer.needs().settings.lora.rank:
            pytest.skip("it does not merge")
        with ExitStack() as resources:
            back_end = Subject(offer, resources, tmp_path_factory, **REFUSABLE["merge"])
            learner, traces = back_end.learner, batch(back_end)
            learner.merge(1)
            back_end.sync()
            for reference in (False, True):
                found = learner.logprobs(traces, reference=reference)
                assert_scores(back_end, found, traces, back_end.plain)
            [request] = requests(back_end, 1)
            assert_plain(back_end, request, back_end.sample([request])[0])
