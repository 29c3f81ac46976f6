"""What every scorer and every sampler must do."""

import asyncio
from dataclasses import replace

import pytest
import torch
from transformers import (
    LogitsProcessorList,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from covey.errors import RunError
from covey.types import NO_TOKEN, Sampling, TrainSequence
from tests import tiny
from tests.contracts.harness import Contract, plain_scores
from tests.engines import plain_logprobs, trace

END = 1
PROMPTS = [(0, 5, 6, 7, 8, 2), (0, 5, 6, 9, 2), (0,), (0, 20, 21, 22, 23, 24, 25, 26, 2)]


def requests(back_end, count=12, max_tokens=20, **fields):
    return [back_end.request(PROMPTS[n // 3 % 4], n, max_tokens, **fields) for n in range(count)]


def assert_plain(back_end, request, completion, model=None):
    asked, temperature = trace(request.prompt, completion.tokens), request.sampling.temperature
    expected = plain_logprobs(model or back_end.plain, asked.tokens, asked.mask, temperature)
    assert completion.version == request.version
    back_end.assert_close(completion.logprobs, expected.gather(1, asked.targets)[:, 0])
    if "entropy" in back_end.lacks:
        assert completion.entropy is None
    else:
        back_end.assert_close(completion.entropy, -(expected.exp() * expected).sum(1))
    if request.top_logprobs:
        top = expected.topk(request.top_logprobs).values
        back_end.assert_close(completion.head.logprobs, top)
        back_end.assert_close(expected.gather(1, completion.head.ids), top)


def require_seeds(back_end):
    if "seeds" in back_end.lacks:
        pytest.skip("its tokens depend on what is batched")


class ScorerContract(Contract):
    def test_scores_are_plain_transformers(self, back_end):
        """Shared prompts, a twin, a prefix, two temperatures, and a gap in the mask."""
        warm = Sampling() if "heated scores" in back_end.lacks else back_end.heated(0.7)
        asked = [
            trace(PROMPTS[0], [7, 8, 9, 1], warm),
            trace(PROMPTS[0], [7, 8, 10, 11, 12, 1]),
            trace(PROMPTS[0], [7, 8, 9, 1], warm),
            trace(PROMPTS[0], [7, 8], warm),
            trace(PROMPTS[2], [1]),
            TrainSequence(
                [0, 9, 3, 4, 20, 21, 5, 6], [0, 0, 1, 1, 0, 0, 1, 0], torch.tensor([[3, 4, 5]]).T
            ),
        ]
        score = back_end.sampler.score
        found = back_end.together(score(t.tokens, t.mask, t.sampling.temperature) for t in asked)
        for sequence, scores in zip(asked, found, strict=True):
            back_end.assert_close(scores, plain_scores(back_end.plain, sequence)[:, 0])

    def test_a_mask_of_zeros_has_no_scores(self, back_end):
        scores = back_end.wait(back_end.sampler.score([0, 5, 6], [0, 0, 0], 1.0))
        back_end.assert_close(scores, torch.empty(0))


class SamplerContract(ScorerContract):
    def test_records_what_plain_transformers_gives(self, back_end):
        asked = requests(back_end, sampling=back_end.heated(0.7), top_logprobs=5)
        for request, completion in zip(asked, back_end.sample(asked), strict=True):
            assert_plain(back_end, request, completion)

    def test_greedy_is_the_librarys_greedy(self, back_end):
        asked = requests(back_end, sampling=Sampling(temperature=0))[::3]
        for request, completion in zip(asked, back_end.sample(asked), strict=True):
            ids = torch.tensor([request.prompt])
            expected = back_end.plain.generate(
                ids, attention_mask=torch.ones_like(ids), max_new_tokens=20, do_sample=False
            )
            assert completion.tokens == expected[0, len(request.prompt) :].tolist()

    draws = 4000
    """A back end whose requests are dear may lower it."""

    def test_tokens_are_drawn_with_their_probabilities(self, back_end):
        draws, sampling = self.draws, back_end.heated(0.5)
        asked = [back_end.request(PROMPTS[0], seed, 1, sampling) for seed in range(draws)]
        tokens = torch.tensor([completion.tokens[0] for completion in back_end.sample(asked)])
        first = trace(PROMPTS[0], [3])
        probs = plain_logprobs(back_end.plain, first.tokens, first.mask, sampling.temperature).exp()
        error = tokens.bincount(minlength=probs.shape[1]) - draws * probs
        assert (error.abs() <= 4.5 * (draws * probs).sqrt() + 1).all()

    @pytest.mark.parametrize("penalty", [1.0, 1.5])
    def test_truncation_and_penalty_are_the_librarys(self, back_end, penalty):
        sampling = Sampling(temperature=0.8, top_k=12, top_p=0.7, repetition_penalty=penalty)
        back_end.require(sampling)
        process = LogitsProcessorList(
            [
                RepetitionPenaltyLogitsProcessor(penalty),
                TemperatureLogitsWarper(0.8),
                TopKLogitsWarper(12),
                TopPLogitsWarper(0.7),
            ]
        )
        asked = requests(back_end, 6, 8, sampling=sampling, top_logprobs=7)
        for request, completion in zip(asked, back_end.sample(asked), strict=True):
            tokens = torch.tensor([[*request.prompt, *completion.tokens]])
            logits = back_end.plain(tokens).logits.detach()
            for at, token in enumerate(completion.tokens):
                end = len(request.prompt) + at
                expected = process(tokens[:, :end], logits[:, end - 1])[0].log_softmax(0)
                kept = int(expected.isfinite().sum())
                back_end.assert_close(completion.logprobs[at], expected[token])
                assert completion.head.complete[at] == (kept <= 7)
                assert (completion.head.ids[at] != NO_TOKEN).sum() == min(kept, 7)

    def test_a_completion_ends_at_the_end_token_or_the_limit(self, back_end):
        completions = back_end.sample(requests(back_end, 96, sampling=back_end.heated(2)))
        assert {completion.finish for completion in completions} == {"stop", "length"}
        for completion in completions:
            assert END not in completion.tokens[:-1]
            assert (completion.finish == "stop") == (completion.tokens[-1] == END)
            assert completion.finish == "stop" or len(completion.tokens) == 20

    def test_a_stop_string_ends_a_completion_even_across_tokens(self, back_end):
        decode = tiny.tokenizer().decode
        asked = requests(back_end)
        free = back_end.sample(asked)
        texts = [decode(completion.tokens, skip_special_tokens=True) for completion in free]
        longest = max(range(len(texts)), key=lambda index: len(texts[index]))
        stop = texts[longest][3:7]
        [stopped] = back_end.sample([replace(asked[longest], stop=("@@", stop))])
        assert stopped.finish == "stop"
        assert stopped.tokens == free[longest].tokens[: len(stopped.tokens)]
        assert stop in decode(stopped.tokens, skip_special_tokens=True)
        assert stop not in decode(stopped.tokens[:-1], skip_special_tokens=True)

    def test_rows_that_end_early_do_not_disturb_the_others(self, back_end):
        require_seeds(back_end)
        asked = [back_end.request(PROMPTS[0], seed, 16) for seed in range(8)]
        undisturbed = back_end.sample(asked)
        cut_short = asked[:5] + [replace(r, max_tokens=2 + i) for i, r in enumerate(asked[5:])]
        for before, after in zip(undisturbed[:5], back_end.sample(cut_short), strict=False):
            assert after.tokens == before.tokens
            back_end.assert_close(after.logprobs, before.logprobs)

    def test_a_request_gives_the_same_tokens_in_any_company(self, back_end):
        require_seeds(back_end)
        asked = requests(back_end)
        top_k = 0 if "truncation" in back_end.lacks else 3
        asked[4] = replace(
            asked[4], sampling=replace(back_end.heated(0.5), top_k=top_k), top_logprobs=3
        )
        together = back_end.sample(asked[::-1])[::-1]
        alone = [back_end.sample([request])[0] for request in asked]
        assert [c.tokens for c in together] == [c.tokens for c in alone]

    def test_a_request_that_comes_late_is_served(self, back_end):
        asked = (
            back_end.request(PROMPTS[2], 0, 10),
            back_end.request(PROMPTS[3], 1, 20, top_logprobs=2),
        )

        async def late():
            for _ in range(3):
                await asyncio.sleep(0)
            return await back_end.sampler.sample(asked[1])

        completions = back_end.together([back_end.sampler.sample(asked[0]), late()])
        for request, completion in zip(asked, completions, strict=True):
            assert_plain(back_end, request, completion)

    def test_later_turns_are_sampled_in_their_whole_history(self, back_end):
        async def episode(request):
            opening = len(request.prompt)
            for turn in range(3):
                completion = await back_end.sampler.sample(request)
                assert_plain(back_end, request, completion)
                prompt = (*request.prompt, *completion.tokens, *range(30, 30 + turn * 4))
                request = replace(
                    request, prompt=prompt, seed=request.seed + 100, shared_prefix_len=opening
                )

        back_end.together(map(episode, requests(back_end, 6, 6, max_episode_tokens=40)))

    def test_after_a_large_update_it_has_the_new_weights_and_no_old_cache(self, back_end):
        first = requests(back_end, max_episode_tokens=60)
        before = back_end.sample(first)
        traces = [trace(r.prompt, c.tokens) for r, c in zip(first, before, strict=True)]
        back_end.nudge(*traces)
        back_end.sync()
        updated, asked = back_end.exported(), requests(back_end, max_episode_tokens=60)
        asked += [
            back_end.request(
                (*sequence.tokens, 2),
                0,
                4,
                shared_prefix_len=len(request.prompt),
                max_episode_tokens=60,
            )
            for request, sequence in zip(first, traces, strict=True)
        ]
        moved = plain_scores(updated, traces[0]) - plain_scores(back_end.plain, traces[0])
        assert moved.abs().max() > 2 * back_end.tolerance
        for request, completion in zip(asked, back_end.sample(asked), strict=True):
            assert_plain(back_end, request, completion, updated)

    def test_it_keeps_its_weights_while_the_learner_moves_on(self, back_end):
        back_end.nudge(trace((0, 5), [6, 7]))
        [request] = requests(back_end, 1)
        assert_plain(back_end, request, back_end.sample([request])[0])

    def test_a_snapshot_is_unchanged_by_later_steps(self, back_end):
        weights = back_end.snapshot()
        back_end.nudge(trace((0, 5), [6, 7]))
        back_end.sync(weights)
        [request] = requests(back_end, 1)
        assert_plain(back_end, request, back_end.sample([request])[0])

    def test_a_request_for_other_weights_is_refused(self, back_end):
        [request] = requests(back_end, 1)
        with pytest.raises((ValueError, RunError), match="1000"):
            back_end.sample([replace(request, version=1000)])
