"""Classes written for TRL's `environment_factory`, and the rewards that read their instances."""

import asyncio
import json
import sqlite3
from threading import Lock

import pytest
from transformers.utils import get_json_schema

from covey import InputError, Step
from covey.config.sections import RewardSettings
from covey.envs.trl import is_trl
from covey.rewards import Grader
from covey.types import Group
from tests import runs
from tests.envs.playing import AGENT, Script, examples, play, player


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def said(episode):
    return [message["content"] for message in episode.messages]


class Counter:
    def reset(self, target, **kwargs):
        self.count, self.target, self.others = 0, target, kwargs
        return kwargs.get("opening")

    def add(self, by: int) -> dict:
        """Add to the counter.

        Args:
            by: How much.
        """
        if by < 0:
            raise ValueError("Game over.")
        self.count += by
        return {"count": self.count}

    async def double(self) -> list:
        """Double the counter."""
        await asyncio.sleep(0)
        self.count *= 2
        return [{"type": "text", "text": str(10 // self.count)}]

    @property
    def secret(self):
        raise AssertionError("A property is no tool, and is never read.")

    def _helper(self): ...


class Scored(Counter):
    async def get_reward(self):
        return self.count / self.target


ROW = {"prompt": "Q", "target": 8}


def graded(episodes, *rewards):
    with Grader([RewardSettings(name=reward) for reward in rewards]) as grader:
        grader.check(rows := examples(ROW))
        asyncio.run(grader.grade([Group(rows[0], episodes)]))
    return [episode.rewards for episode in episodes]


def test_methods_are_tools_and_get_reward_scores_the_end():
    replies = call("double"), call("add", by=2) + call("double"), call("add", by=-1), "done"
    [episode] = play(Script(*replies), ROW, env=Scored, template=AGENT)
    assert episode.tools == [get_json_schema(Scored().add), get_json_schema(Scored().double)]
    results = [each["content"] for each in episode.messages if each["role"] == "tool"]
    assert "by zero" in results[0]
    assert results[1:] == ["{'count': 2}", "2", "{'error': 'Game over.'}"]
    assert (episode.env_reward, episode.turns[-1].done, episode.failure) == (0.5, True, None)


def test_an_episode_that_a_limit_ends_is_scored_too():
    [episode] = play(call("add", by=1), ROW, env=Scored, rollout={"max_turns": 2})
    assert (episode.env_reward, episode.unfinished) == (2 / 8, True)
    assert [each["role"] for each in episode.trl.completion] == ["assistant", "tool", "assistant"]


@pytest.mark.parametrize(
    ("row", "first"),
    [
        ({"prompt": "Q"}, "Q"),
        ({"prompt": "Q", "opening": "!"}, "Q!"),
        ({"opening": "!"}, "!"),
        ({"prompt": "Q", "opening": [{"type": "text", "text": "!"}]}, "Q!"),
    ],
)
def test_reset_gets_the_row_and_its_text_joins_the_prompt(row, first):
    [episode] = play("a", row | {"target": 8}, env=lambda: Counter())
    assert (said(episode), episode.trl.environment.others) == ([first, "a"], row)


def test_rewards_get_the_live_instances_and_the_whole_completion():
    class Locked(Counter):
        def __init__(self):
            self.lock = Lock()  # It cannot be pickled.

    script = Script(call("add", by=3), "done")
    episodes = play(script, ROW | {"opening": "!"}, env=Locked, size=2, template=AGENT)
    seen = {}

    def named(environments):
        return [each.count for each in environments]

    def unnamed(prompts, completions, **kwargs):
        seen.update(kwargs, prompt=prompts[0], completion=completions[0])
        return [0.0, 1.0]

    scores = graded(episodes, named, unnamed, "env")
    assert scores == [{"named": 3, "unnamed": n, "env": None} for n in (0, 1)]
    first, second = seen["environments"]
    assert first is episodes[0].trl.environment and first is not second
    assert seen["prompt"] == [{"role": "user", "content": "Q!"}]
    asked, result, last = seen["completion"]
    assert asked["tool_calls"][0]["function"] == {"name": "add", "arguments": {"by": 3}}
    assert (result["name"], result["content"], last["content"]) == ("add", "{'count': 3}", "done")
    assert len(seen["completion_ids"][0]) == len(episodes[0].tokens) - len(
        script.requests[0].prompt
    )


def test_a_malformed_call_stays_in_the_completions_content_as_in_trl():
    broken = '<tool_call>{"name": "add"</tool_call>'
    [episode] = play(Script(f"<think>hm</think>{broken}", "done"), ROW, env=Counter, template=AGENT)
    expected = {"role": "assistant", "content": broken, "reasoning_content": "hm"}
    assert episode.trl.completion[0] == expected


def test_with_no_get_reward_a_limit_costs_nothing():
    episodes = play(call("add", by=1), ROW, env=Counter, rollout={"max_turns": 2})
    assert graded(episodes, "env") == [{"env": None}]


def test_a_reward_that_needs_environments_names_the_cause_without_them():
    with pytest.raises(InputError, match="written for TRL"):
        graded(play("a", ROW), lambda environments: [0])


@pytest.mark.backends
def test_a_run_reuses_instances_on_their_own_threads_once_they_are_graded(tiny_model, tmp_path):
    built = []

    class Database:
        def __init__(self):
            self.db = sqlite3.connect(":memory:")  # It refuses any other thread.
            built.append(self)

        def reset(self, answer, **kwargs):
            self.answer = answer

        def get_reward(self):
            return self.db.execute("select ?", [int(self.answer)]).fetchone()[0]

    def kept(environments, answer, **kwargs):
        return [float(env.answer == gold) for env, gold in zip(environments, answer, strict=True)]

    settings = {"env": Database, "rewards": [kept], "data": {"eval": runs.ROWS[:2]}}
    run = runs.train(tiny_model(), tmp_path, steps=2, **settings)
    answers = {float(row["answer"]) for row in runs.ROWS}
    for line in runs.rollouts(run, 1) + runs.rollouts(run, 2):
        assert line["rewards"]["kept"] == 1 and line["rewards"]["env"] in answers
    assert len(built) == 12


@pytest.mark.backends
def test_a_run_with_nothing_to_score_it_is_refused(tiny_model, tmp_path):
    model = tiny_model(max_position_embeddings=2048)
    with pytest.raises(InputError, match="Give the class a get_reward"):
        runs.train(model, tmp_path, env=Counter, rewards=[], data={"train": [ROW] * 3})


def test_a_row_chooses_from_a_dict_of_factories(monkeypatch):
    monkeypatch.setattr(runs, "FACTORIES", {"plain": Counter, "scored": Scored}, raising=False)
    rows = [ROW | {"environment": name} for name in ("plain", "scored", "scord")]
    script = Script(call("add", by=2), "a")
    plain, scored, unknown = play(script, *rows, env="tests.runs:FACTORIES")
    assert (plain.env_reward, scored.env_reward) == (None, 0.25)
    assert scored.trl.environment.others == {"prompt": "Q"}
    assert "Did you mean 'scored'" in unknown.failure


@pytest.mark.parametrize(
    ("reward", "score", "failure"),
    [(None, None, ""), (float("nan"), None, ""), (True, 1, ""), ("1", 0, "bad reward")],
)
def test_what_get_reward_may_return(reward, score, failure):
    [episode] = play("a", ROW, env=type("Env", (Counter,), {"get_reward": lambda self: reward}))
    assert episode.env_reward == score and failure in (episode.failure or "")
    assert bool(episode.failure) == bool(failure)


def test_a_class_with_step_is_told_from_the_other_kinds():
    def tool(self, action: str) -> str: ...
    def gymnasium(self, action: str) -> tuple[str, float, bool, bool, dict]: ...
    def covey(self, action: str) -> Step: ...
    def bare(self, action): ...

    for step in (tool, gymnasium, covey):
        step.__doc__ = "Act.\n\nArgs:\n    action: The move."

    def kind(step, reset=lambda self, **kwargs: None):
        return is_trl(type("Env", (), {"reset": reset, "step": step}))

    assert list(map(kind, (tool, gymnasium, covey, bare))) == [True, False, False, False]
    assert not kind(tool, lambda self, example, **kwargs: None)
    assert not kind(tool, lambda self, seed=None, options=None: None)


def test_mistakes_are_named_before_any_episode():
    with pytest.raises(InputError, match=r"helper cannot be a tool.*underscore"):
        player(env=type("Env", (Counter,), {"helper": helper}))
    with pytest.raises(InputError, match="env needs 'target'"):
        player(env=Counter).environment.check(examples())
    with pytest.raises(InputError, match="has no step"):
        player(env=type("Env", (), {"reset": lambda self, example: "Q", "stpe": helper}))


def helper(self): ...
