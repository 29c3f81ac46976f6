"""Schedulers, Gymnasium's interface, and the built-in environments."""

import asyncio
from fractions import Fraction
from random import Random

import pytest

from covey import InputError, Step, data
from covey.envs.wrappers import row_seed
from covey.tasks.calculator import calculator
from tests.envs.playing import Script, examples, play, player, user


def said(episode):
    return [message["content"] for message in episode.messages]


def test_a_scheduler_gets_what_it_names():
    async def schedule(completion, answer, turn, messages, prompt, level, hint):
        if completion != answer:
            return f"{hint} {turn} {len(messages)} {prompt} {level}"

    env = {"name": schedule, "options": {"hint": "no"}}
    [episode] = play(Script("1", "2", "7"), {"prompt": "Q", "answer": 7, "level": 3}, env=env)
    assert said(episode) == ["Q", "1", "no 1 2 Q 3", "2", "no 2 4 Q 3", "7"]
    assert "return text, messages" in play("a", env=lambda completion: 0.5)[0].failure
    with pytest.raises(InputError, match="row 1: env needs 'level'"):
        player(env=env).environment.check(examples())


@pytest.mark.parametrize("seen", ["x", user("x"), [user("x")], (user("x"),), Step(user("x"))])
def test_a_scheduler_returns_messages_in_any_form_that_an_environment_may(seen):
    [episode] = play("a", env=lambda completion, turn: seen if turn == 1 else Step(None, 1, True))
    assert (said(episode), episode.failure) == (["Q", "a", "x", "a"], None)


class Countdown:
    def reset(self, *, seed=None, options=None):
        self.left = options["start"]
        return f"seed {seed}", {}

    def step(self, action):
        self.left -= len(action)
        return self.left, 0.5, self.left == 0, self.left < 0, {"left": self.left}


def check_countdown(env):
    rows = {"prompt": "Rules", "start": 4, "seed": 11}, {"start": 3}
    ended, _, cut, twin = play("aa", *rows, env=env, size=2)
    assert said(ended) == ["Rules\n\nseed 11", "aa", "2", "aa"]
    assert [(turn.reward, turn.done) for turn in ended.turns] == [(0.5, False), (0.5, True)]
    assert cut.env_info == {"left": -1} and cut.turns[-1].done
    assert said(cut) == said(twin) and said(cut)[0].removeprefix("seed ").isdigit()


def test_gymnasiums_interface_is_recognised():
    check_countdown(Countdown)

    class Old(Countdown):
        def step(self, action):
            return "", 0, True, {}

    assert "terminated, truncated" in play("a", {"start": 1}, env=Old)[0].failure


@pytest.mark.backends
def test_a_registered_gymnasium_environment():
    gymnasium = pytest.importorskip("gymnasium")

    class Registered(Countdown, gymnasium.Env):
        observation_space = action_space = gymnasium.spaces.Text(20)

    gymnasium.register("Countdown-v0", Registered, disable_env_checker=True)
    check_countdown({"name": "gymnasium", "options": {"id": "Countdown-v0"}})


@pytest.mark.parametrize(
    ("env", "cause"),
    [
        ("guesing", "Did you mean 'guessing'"),
        ("missing.py:Game", "there is no file missing.py"),
        ("fractions:Fraction", "the class Fraction has no reset"),
        ({"name": "guessing", "options": {"size": 3}}, "unexpected keyword argument 'size'"),
        (lambda text: None, "A turn scheduler names the reply `completion`"),
    ],
)
def test_a_bad_environment_is_refused(env, cause):
    with pytest.raises(InputError, match=cause):
        player(env=env)


def test_the_guessing_game_tells_which_way_to_go():
    [episode] = play(Script("3", "none", "It is 9.", "7"), env="guessing")
    assert said(episode)[2::2] == ["Higher", "Give a number", "Lower"]
    assert [turn.reward for turn in episode.turns] == [0, 0, 0, 1]


def test_the_calculator_environment_scores_the_last_reply():
    call = '{"name": "calculator", "arguments": {"expression": "14 / 2"}}'
    [right], [wrong] = play(Script(call, "7"), env="calculator"), play("8", env="calculator")
    assert said(right) == ["Q", call, "7", "7"]
    assert [turn.reward for turn in right.turns + wrong.turns] == [0, 1, 0]


@pytest.mark.parametrize(("name", "sizes"), [("guessing", (194, 74)), ("calculator", (2000, 200))])
def test_the_splits_share_no_prompt_and_their_references_win(name, sizes):
    train, test = data.load(name, "data.train"), data.load(name, "data.eval")
    assert (len(train), len(test)) == sizes and data.overlap(train, test) == 0
    generator = player(env=name, rollout={"max_turns": 3})
    for example in test[:70]:
        episode = asyncio.run(generator.reference(example, 0))
        assert episode.turns[-1].reward == 1
        assert name == "guessing" or said(episode)[2] == example.answer


def test_the_calculator_agrees_with_python_on_random_expressions():
    random = Random(0)

    def expression(depth):
        if not depth:
            return random.choice(["-", "", ""]) + f"F({random.randint(1, 99)})"
        form = random.choice(["{} + {}", "{}-{}", "{} * {}", "{}/{}", "({}) % {}", "({}+{})**2"])
        return form.format(expression(depth - 1), expression(random.randrange(depth)))

    for text in (expression(3) for _ in range(300)):
        exact = eval(text, {"F": Fraction})
        assert Fraction(calculator(text.replace("F", ""))) == pytest.approx(exact, rel=1e-11)


@pytest.mark.parametrize(
    ("text", "result"),
    [
        ("-2^2", "-4"),
        ("2^3^2", "512"),
        ("2^-2 + .5", "0.75"),
        ("0.1 + 0.2", "0.3"),
        ("999999999999 * 999999999999", str(999999999999**2)),
        ("1 ^ (9^99)", "1"),
        ("1/(2-2)", "Error: division by zero."),
        ("0^-1", "Error: division by zero."),
        ("9^9^9^9", "Error: the result has too many digits."),
        ("(1/9)^999", "Error: the result has too many digits."),
        ("2^0.5", "Error: a power must be a whole number."),
        ("(" * 200, "Error: "),
        ("1+" * 200, "Error: use at most 200 characters."),
        ("", "Error: unfinished."),
        ("1e999999999", "Error: unexpected 'e'."),
        ("__import__('os')", "Error: unexpected '_'."),
    ],
)
def test_the_calculators_edges(text, result):
    assert calculator(text) == result or (result == "Error: " and result in calculator(text))


@pytest.mark.parametrize("seed", [12, 12.0, "12", " 12 ", "12.0"])
def test_a_seed_is_read_as_any_file_saves_it(seed):
    assert row_seed(*examples({"prompt": "Q", "seed": seed})) == 12
