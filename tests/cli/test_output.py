from io import StringIO

import pytest
from rich.console import Console

from covey.cli import results
from covey.cli.stderr import LineDisplay, LiveDisplay, display, headline, sparkline
from covey.types import Episode, Evaluation, Example, Group

UNRULY = "[/red] :smile: \x1b]0;title\x07 \x9b2J \u202e \ud800"
AS_TEXT = r"[/red] :smile: \x1b]0;title\x07 \x9b2J \u202e \ud800"


def evaluation(scores, text="4", names=("number",)):
    episodes = [Episode([], [], None, None, None, text, "stop", 0, reward=s) for s in scores]
    example = Example("0", [{"role": "user", "content": text}], answer=text)
    return Evaluation(0, 0.5, dict.fromkeys(names, 0.5), [Group(example, episodes)])


def test_time_left_follows_the_recent_steps_of_this_process():
    console = Console(file=StringIO(), width=200)
    with display(console) as progress:
        assert type(progress) is LineDisplay
        progress.started({"model": "m"}, 8, 1000)
        progress.stepped({"step": 9, "reward": 0.25, "time/step": 2.0})
        progress.stepped({"step": 10, "reward": None, "time/step": 6.0})
    assert console.file.getvalue().splitlines()[-2:] == [
        "step    9/1000  reward 0.250  2.0 s/step  33:02 left",
        "step   10/1000  reward none  6.0 s/step  1:06:00 left",
    ]


@pytest.mark.parametrize("width", [50, 100])
def test_a_terminal_gets_a_live_display_and_its_cursor_back(width):
    console = Console(
        file=StringIO(), force_terminal=True, force_interactive=True, width=width, soft_wrap=True
    )
    with pytest.raises(KeyboardInterrupt), display(console) as progress:
        assert type(progress) is LiveDisplay
        progress.started({"model": UNRULY}, 0, 4)
        for step, reward in enumerate([0.0, None, 1.0], 1):
            progress.stepped({"step": step, "reward": reward, "time/step": 5.0})
        progress.working("sampling")
        raise KeyboardInterrupt
    shown = console.file.getvalue()
    for text in (AS_TEXT, "step 3/4", "0:05 left", "▁█", "1.000  5.0 s/step", "sampling"):
        assert text in shown
    assert shown.rfind("\x1b[?25h") > shown.rfind("\x1b[?25l")


@pytest.mark.parametrize("kind", [LineDisplay, LiveDisplay])
def test_failures_are_on_the_lines_of_steps_and_evaluations(kind):
    console = Console(file=StringIO(), width=200)
    progress, held_out = kind(console), evaluation([1.0, 0.0, 0.0])
    held_out.groups[0].episodes[1].errors = {"number": "ValueError"}
    progress.started({}, 0, 2)
    progress.evaluated(held_out)
    progress.stepped({"step": 1, "reward": 0.25, "failed": 7})
    progress.finished(None)
    shown = console.file.getvalue()
    assert "accuracy 0.500 (1 failed)" in shown and "0.250  7 failed" in shown


def test_a_long_series_is_averaged_into_the_sparkline():
    assert sparkline([0, 0, 0, 2, 7, 7], 3) == "▁▂█"
    assert sparkline([0.5, 0.5], 30) == "▁▁"
    assert sparkline([], 30) == ""


def test_only_a_single_reward_of_0_or_1_is_called_accuracy():
    assert headline(evaluation([0.0, 1.0])) == "accuracy 0.500"
    assert headline(evaluation([0.5, 0.5])) == "reward 0.500"
    assert headline(evaluation([0.0, 1.0], names=("a", "b"))) == "reward 0.500"


def test_what_a_model_writes_stays_text(capsys):
    results.print_evaluation(evaluation([1.0], UNRULY))
    results.print_completions([f"{UNRULY}\n\tnext\r"])
    shown = capsys.readouterr().out
    assert shown.count(AS_TEXT) == 4
    assert shown.endswith("\n\tnext\\r\n")


def test_without_a_reward_the_teachers_kl_or_the_loss_is_shown():
    console = Console(file=StringIO(), width=200)
    progress = LineDisplay(console)
    progress.started({}, 0, 3)
    progress.stepped({"step": 1, "reward": None, "teacher_kl": 0.25})
    progress.stepped({"step": 2, "reward": None, "tokens/sampled": 0, "loss": 2.0})
    progress.stepped({"step": 3, "reward": 1.0, "teacher_kl": 0.5, "turns/mean": 2.5})
    progress.evaluated(Evaluation(3, None, {}, [], teacher_kl=0.125))
    assert console.file.getvalue().splitlines()[1:] == [
        "step 1/3  teacher KL 0.250",
        "step 2/3  loss 2.000",
        "step 3/3  reward 1.000  teacher KL 0.500  turns 2.5",
        "step 3/3  held-out KL to the teacher 0.125",
    ]


def test_an_environments_own_opening_stands_for_a_missing_prompt(capsys):
    result = evaluation([1.0])
    result.groups[0].example.messages.clear()
    roles = {"Guess.": "user", "4": "assistant", "Higher.": "user"}
    result.groups[0].episodes[0].messages = [{"role": r, "content": t} for t, r in roles.items()]
    results.print_evaluation(result)
    assert capsys.readouterr().out.startswith("Guess.\n")
