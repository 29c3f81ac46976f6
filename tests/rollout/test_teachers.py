"""Each kind of teacher through the whole loop, against plain `transformers`."""

import asyncio
import json
import re
import shutil
from collections import defaultdict
from pathlib import Path
from statistics import fmean

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

import covey
from covey import training
from covey.contracts import Progress
from covey.errors import InputError
from covey.rollout.teachers import Teacher, TeacherModel, Teachers
from covey.run.load_settings import for_inference
from tests import branching, engines, runs, tiny
from tests.backends.vllm.stand_in import StandIn
from tests.engines import flat, plain_logprobs
from tests.learning import steps

LR = 0.5
ROWS = [
    {"id": str(n), "prompt": f"{n} + {n} =", "dataset": "even" if n % 2 == 0 else "odd"}
    for n in range(4)
]
HINTED = [row | {"teacher_prompt": f"say {2 * int(row['id'])} now"} for row in ROWS]


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder)


def own_logprobs(model, tokens, mask, temperature):
    sampled = torch.tensor(tokens)[torch.tensor(mask).bool()]
    return plain_logprobs(model, tokens, mask, temperature).gather(1, sampled[:, None])[:, 0]


def k3(policy, teacher):
    difference = (teacher - policy).clamp(-20, 20)
    return difference.exp() - difference - 1


def hinted(line, rows=HINTED):
    """The episode as a teacher sees it, by the tiny model's chat template."""
    hint = rows[int(line["example_id"])].get("teacher_prompt")
    if not hint:
        return line["tokens"], line["mask"]
    prompt = tiny.tokenizer()(f"{hint}<turn>").input_ids
    start = line["mask"].index(1)
    return prompt + line["tokens"][start:], [0] * len(prompt) + line["mask"][start:]


class Step:
    """A run's second step under plain SGD. In the first, half of an adapter has no gradient."""

    def __init__(self, folder, out, rows=ROWS, temperature=1.0, rollout=None, **given):
        given |= {
            "data": {"train": rows},
            "rollout": {"prompts": 4, "group_size": 2, "max_tokens": 6, "temperature": temperature}
            | (rollout or {}),
            "optimizer": {"name": "sgd", "lr": LR, "max_grad_norm": 0},
        }
        given.setdefault("rewards", [])
        first = runs.train(folder, out / "run", steps=1, **given)
        start = shutil.copytree(first.path / "model", out / "start")
        run = runs.train(folder, out / "run", steps=2, **given)
        self.before, self._after = (
            PeftModel.from_pretrained(load(folder), path, is_trainable=True).eval()
            for path in (start, run.path / "model")
        )
        self.lines, self.metrics = runs.rollouts(run, 2), run.metrics[1]
        self.temperature = temperature

    def assert_gradient(self, teacher, coef=1.0, policy=None):
        """`teacher(line)` is its [n] log-probabilities: NaN, or None, where it has no opinion."""
        rewards, distances, loss, tokens = defaultdict(list), [], 0, 0
        for line in self.lines:
            rewards[line["group"]] += [line["reward"]] * (line["reward"] is not None)
        for line in self.lines:
            with torch.no_grad():
                theirs = teacher(line)
            if theirs is None and line["reward"] is None:
                continue
            ours = own_logprobs(self.before, line["tokens"], line["mask"], self.temperature)
            advantage = (
                0 if line["reward"] is None else line["reward"] - fmean(rewards[line["group"]])
            )
            if theirs is not None:
                advantage += coef * (theirs - ours.detach()).clamp(-20, 20).nan_to_num()
                distances.append(k3(ours.detach(), theirs))
            loss -= (advantage * (policy(line) if policy else ours)).sum()
            tokens += len(ours)
        (loss / tokens).backward()
        old, new = (
            [p for p in m.parameters() if p.requires_grad] for m in (self.before, self._after)
        )
        expected = -LR * flat(p.grad for p in old)
        assert expected.norm() > 1e-2
        assert (flat(new) - flat(old) - expected).norm() < 1e-3 * expected.norm()
        distances = torch.cat(distances)
        assert distances.nanmean() > 1e-3
        assert self.metrics["teacher_kl"] == pytest.approx(float(distances.nanmean()), rel=1e-2)
        assert self.metrics["teacher_unread"] == pytest.approx(
            float(distances.isnan().float().mean())
        )


def scoring(model, temperature=1.0):
    return lambda line: own_logprobs(model, line["tokens"], line["mask"], temperature)


REWARDED = {"rewards": [{"name": runs.checksum, "in_process": True}]}


@pytest.mark.parametrize("family", ["qwen3", "gpt2"])
def test_a_local_model_with_no_reward_and_groups_of_one(tiny_model, tmp_path, family):
    folder = tiny_model(family, vocab_size=64)
    given = {"teachers": [{"model": folder}], "rollout": {"group_size": 1}}
    step = Step(tiny_model(), tmp_path, temperature=0.7, **given)
    step.assert_gradient(scoring(load(folder), 0.7))
    assert step.metrics["reward"] is None and step.metrics["adv_nonzero"] == 1


def test_the_base_with_a_reward_and_a_coefficient(tiny_model, tmp_path):
    given = {"teachers": [{"base": True}], "algorithm": {"teacher_coef": 0.3}}
    rewards = [REWARDED["rewards"][0] | {"weight": 20}]  # The first step must leave the base.
    step = Step(tiny_model(), tmp_path, temperature=1.3, rewards=rewards, **given)
    step.assert_gradient(scoring(load(tiny_model()), 1.3), coef=0.3)


def test_a_server_which_knows_no_temperature(tiny_model, tmp_path, caplog):
    bare = dict.fromkeys(["processed_logprobs", "enable_lora", "lora_updating", "development_mode"])
    with StandIn(tiny_model("qwen3"), **bare) as server:
        step = Step(tiny_model(), tmp_path, temperature=0.8, teachers=[{"url": server.url}])
    step.assert_gradient(scoring(load(tiny_model("qwen3"))))
    assert "scores only at temperature 1" in caplog.text


def test_the_policy_teaches_itself_where_a_row_has_a_teacher_prompt(tiny_model, tmp_path):
    rows = [*HINTED[:3], HINTED[3] | {"teacher_prompt": " "}]
    step = Step(tiny_model(), tmp_path, rows)
    step.assert_gradient(
        lambda line: (
            None if line["example_id"] == "3" else own_logprobs(step.before, *hinted(line), 1.0)
        )
    )


def test_teachers_are_routed_by_tag_and_see_the_teacher_prompt(tiny_model, tmp_path):
    folders, rows = [tiny_model("qwen3"), tiny_model("qwen2")], [*HINTED[:2], *ROWS[2:]]
    teachers = [
        {"model": folders[0], "tags": ["even", "x"]},
        {"model": folders[1], "tags": ["odd"]},
    ]
    models = list(map(load, folders))
    Step(tiny_model(), tmp_path, rows, teachers=teachers, **REWARDED).assert_gradient(
        lambda line: own_logprobs(models[int(line["example_id"]) % 2], *hinted(line, rows), 1.0)
    )


@pytest.mark.parametrize(
    "algorithm",
    [{"preset": "dr_grpo", "reduce": "token", "drop_flat": True}, {"dynamic_sampling": True}],
)
def test_flat_groups_still_train(tiny_model, tmp_path, algorithm, caplog):
    rewards = [{"name": lambda completion: 1.0, "in_process": True}]
    teachers = [{"model": tiny_model("qwen3")}]
    step = Step(tiny_model(), tmp_path, teachers=teachers, rewards=rewards, algorithm=algorithm)
    step.assert_gradient(scoring(load(tiny_model("qwen3"))))
    assert step.metrics["frac_reward_zero_std"] == 1 and len(step.lines) == 8
    assert "a teacher trains flat groups too" in caplog.text


def test_under_truncation_the_teacher_is_compared_with_the_whole_policy(tiny_model, tmp_path):
    step = Step(
        tiny_model(), tmp_path, teachers=[{"model": tiny_model("qwen3")}], rollout={"top_k": 5}
    )

    def truncated(line):
        whole = plain_logprobs(step.before, line["tokens"], line["mask"])
        sampled = own_logprobs(step.before, line["tokens"], line["mask"], 1.0)
        return sampled - whole.topk(5).values.logsumexp(1)

    step.assert_gradient(scoring(load(tiny_model("qwen3"))), policy=truncated)


class Quiz:
    def reset(self, example):
        self.broken = example.id == "3"
        return example.messages

    def step(self, reply):
        if self.broken:
            raise RuntimeError("broken")
        return covey.Step([{"role": "user", "content": "again"}], runs.checksum(reply))


def test_three_turns_with_a_teacher_prompt_and_an_environment_that_fails(tiny_model, tmp_path):
    teachers, rollout = [{"model": tiny_model("qwen3")}], {"max_turns": 3, "max_tokens": 4}
    step = Step(tiny_model(), tmp_path, HINTED, teachers=teachers, env=Quiz, rollout=rollout)
    model = load(tiny_model("qwen3"))
    assert sorted(len(line["turns"]) for line in step.lines if line["example_id"] != "3") == [3] * 6
    step.assert_gradient(lambda line: own_logprobs(model, *hinted(line), 1.0))


def test_an_evaluation_by_a_teacher_alone_measures_the_replies_of_failed_episodes(tiny_model):
    given = {"teachers": [{"base": True}], "env": Quiz, "rewards": [{"name": "env", "weight": 0}]}
    result = covey.evaluate(model=tiny_model(), dtype="float32", data={"eval": ROWS[3:]}, **given)
    assert (result["failed"], result["teacher_kl"]) == (1, pytest.approx(0, abs=1e-6))


@pytest.mark.parametrize("kind", ["model", "url"])
def test_a_teacher_with_less_padding_and_a_shorter_context(tiny_model, tmp_path, kind, caplog):
    folder = tiny_model("qwen3", vocab_size=52, max_position_embeddings=16)
    with StandIn(folder) as server:
        teachers = [{kind: folder if kind == "model" else server.url}]
        rollout = {"max_tokens": 12, "group_size": 4}
        step = Step(tiny_model(), tmp_path, teachers=teachers, rollout=rollout)
    model, context, lacking = load(folder), 16 - (kind == "url"), []

    def as_far_as_it_can(line):
        scores, start = [], line["mask"].index(1)
        for at, token in enumerate(line["tokens"][start:], start):
            history = line["tokens"][:at]
            if at >= context or max(history) >= 52:
                scores.append(torch.nan)
            elif token >= 52:
                scores.append(-torch.inf)
                lacking.append(token)
            else:
                scores.append(model(torch.tensor([history])).logits[0, -1].log_softmax(0)[token])
        return torch.tensor(scores)

    step.assert_gradient(as_far_as_it_can)
    assert lacking and f"reads only {context} tokens" in caplog.text


@pytest.mark.parametrize("kind", ["scorer", "base"])
def test_a_teacher_reads_each_branch_alone_as_far_as_its_context(tiny_model, kind):
    built, context = engines.build(tiny_model(), stir=kind == "base"), 15
    scorer = built.sampler if kind == "scorer" else "base"
    model = TeacherModel(scorer, built.engine.model.config.vocab_size, context)
    group = steps.group(*map(branching.episode_of, branching.BATCH))
    asyncio.run(Teachers([Teacher("t", None, model=model)]).score([group], built.learner))
    for episode, branches in zip(group.episodes, branching.BATCH, strict=True):
        table = branching.each_request_alone(load(tiny_model()), branches).detach()
        expected = table.gather(1, torch.tensor(episode.completion_ids)[:, None])[:, 0]
        positions = [
            len(prompt) + at
            for requests in branches
            for prompt, reply in requests
            for at in range(len(reply))
        ]
        expected[torch.tensor(positions) >= context] = torch.nan
        assert 0 < expected.isnan().sum() < len(expected) / 2
        found = episode.teacher_logprobs
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0, equal_nan=True)


@pytest.mark.parametrize("kind", ["model", "url"])
def test_a_teacher_with_other_token_ids_is_refused_at_the_start(tiny_model, tmp_path, kind):
    folder = shutil.copytree(tiny_model(), tmp_path / "teacher")
    saved = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = saved["model"]["vocab"]
    vocabulary["x"], vocabulary["y"] = vocabulary["y"], vocabulary["x"]
    (folder / "tokenizer.json").write_text(json.dumps(saved))
    refusal = pytest.raises(InputError, match=rf"teachers\[0\]\.{kind}: .* other token ids")
    with StandIn(str(folder)) as server, refusal:
        teachers = [{kind: str(folder) if kind == "model" else server.url}]
        runs.train(tiny_model(), tmp_path / "run", teachers=teachers)
    assert not (tmp_path / "run").exists()


def tagged(*tags, **more):
    return {"base": True, "tags": list(tags), **more}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"teachers": [tagged("even")]}, r"row 2: no teacher has this row's dataset, 'odd'"),
        ({"teachers": [tagged("even", "odd"), tagged("odd")]}, r"teachers\[0\] and teachers\[1\]"),
        ({"teachers": [tagged("even", tag_column="topic")]}, "the row has no 'topic'"),
        ({"teachers": [tagged("even"), {"base": True}]}, r"teachers\[1\]\.tags"),
        ({"teachers": [{}]}, "exactly one of"),
        ({"teachers": [{"base": True, "model": "x"}]}, "exactly one of"),
        ({"teachers": [{"model": "./missing"}]}, r"teachers\[0\].*is no folder"),
        ({"teachers": [{"base": True}], "lora": {"merge": True}}, "its own base"),
        ({"teachers": [{"base": True}], "algorithm": {"teacher_coef": 0}}, "none with a weight"),
        ({"data": {"train": [ROWS[0] | {"teacher_prompt": 7}]}}, "teacher_prompt must be text"),
        ({"data": {"train": [ROWS[0] | {"teacher_prompt": "7" * 300}]}}, "leaves no room"),
        ({"data": {"train": HINTED, "eval": ROWS}}, "data.eval has no teacher_prompt"),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(tiny_model, tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        runs.train(tiny_model(), tmp_path, **{"data": {"train": ROWS}, "rewards": []} | settings)


def test_held_out_kl_falls_with_no_reward_and_is_that_of_sampled_tokens(tiny_model, tmp_path):
    teacher, held_out = tiny_model("qwen3"), [{"prompt": f"{n} * 3 ="} for n in range(60)]
    run = runs.train(
        tiny_model(),
        tmp_path / "run",
        steps=15,
        rewards=[],
        teachers=[{"model": teacher}],
        data={"train": [{"prompt": f"{n} * 2 ="} for n in range(64)], "eval": held_out},
        rollout={"prompts": 32, "group_size": 1, "max_tokens": 6},
        lora={"rank": 0},
    )
    first, *_, last = runs.lines(Path(run.path, "evals.jsonl"))
    assert (first["reward"], first["unscored"]) == (None, 0)
    assert run.metrics[-1]["eval/teacher_kl"] == last["teacher_kl"] < 0.6 * first["teacher_kl"]

    given = {"data": {"eval": held_out}}
    again = training.evaluate(*for_inference(run.path, keywords=given, grades=True), Progress())
    assert again.teacher_kl == pytest.approx(last["teacher_kl"], rel=1e-3)
    models = run.load()[0], load(teacher)
    episodes = [episode for group in again.groups for episode in group.episodes]
    both = [[plain_logprobs(m, e.tokens, e.mask).detach() for e in episodes] for m in models]
    ours, theirs = map(torch.cat, both)
    exact = (ours.exp() * (ours - theirs)).sum(1).mean()
    assert again.teacher_kl == pytest.approx(float(exact), rel=0.35)


@pytest.mark.parametrize("teachers", [[], [{"base": True}]], ids=["itself", "the base"])
def test_evaluation_gives_reward_and_kl_alike_in_and_after_a_run(tiny_model, tmp_path, teachers):
    held_out = [row | {"prompt": "so " + row["prompt"]} for row in HINTED]
    given = {"teachers": teachers, "data": {"train": HINTED, "eval": held_out}}
    run = runs.train(tiny_model(), tmp_path, **given)
    again = covey.evaluate(run.path, data={"eval": held_out}, **REWARDED)
    assert again["reward"] == pytest.approx(run.metrics[-1]["eval/reward"])
    assert again["teacher_kl"] == pytest.approx(run.metrics[-1]["eval/teacher_kl"], rel=1e-3)


def test_the_example_in_the_docs_runs(tiny_model, tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "distillation.md").read_text()
    example = re.findall(r"```toml\n(.*?)```", page, re.S)[0]
    for size, folder in (("135M", tiny_model()), ("360M", tiny_model("qwen3"))):
        example = example.replace(f"HuggingFaceTB/SmolLM2-{size}-Instruct", folder)
    (tmp_path / "distil.toml").write_text(example)
    run = covey.train(tmp_path / "distil.toml", out=tmp_path / "run", steps=2, eval={"limit": 2})
    assert run.metrics[-1]["teacher_kl"] > 0 and run.metrics[-1]["eval/teacher_kl"] > 0
