"""What `covey train`, `eval`, `sample` and `report` print on standard output."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from rich.text import Text

from covey.cli.stderr import TEACHER_KL, headline, score_name
from covey.images import images_in, text_of
from covey.monitor.diagnosis import RunHistory
from covey.monitor.symptoms import Finding
from covey.run import RunFolder, logs
from covey.runtime import terminal
from covey.runtime.terminal import figure, labelled, one_line, visible
from covey.types import Evaluation, Group

_SHOWN = 4
"""Examples to show: the first ones, so that they are not picked to flatter."""
_LONGEST = 160


def print_training(out: str, first: Evaluation | None, last: Evaluation | None) -> None:
    """Print a finished run's summary. `first` and `last` are this process's evaluations."""
    folder = RunFolder(out)
    start = first if first is not last and first and first.step == 0 else None
    if start and last and _questions(start) != _questions(last):
        start = None  # A later stage has others.
    history, report = folder.evaluations(), folder.report_path
    answers = {"before": start, "after": last}
    lines = [
        *_sample_replies({label: result for label, result in answers.items() if result}),
        *_diagnosis(RunHistory.read(folder)),
        *_held_out_changes(history, last),
        *([labelled("The report is in ", str(report), "")] if report.is_file() else []),
        labelled("The trained model is in ", str(folder.model_path), ""),
    ]
    print_lines([Text(), *lines])


def print_evaluation(evaluation: Evaluation) -> None:
    """Print some replies, and the figures of the whole and of each named set."""
    lines = [*_sample_replies({"reply": evaluation}), *_figures(evaluation)]
    for name, result in evaluation.sets.items():
        lines += _figures(result, name)
    print_lines(lines)


def _figures(evaluation: Evaluation, set_name: str = "") -> list[Text]:
    """Lines with the score, and the score by k, by reward and by `eval.by`."""
    result = headline(evaluation)
    result = f"{set_name}: {result}" if set_name else result[0].upper() + result[1:]
    total = f"{result} on {_examples(len(evaluation.groups))}{_interval(evaluation.interval)}"
    rows = {f"pass@{k}": figure(chance) for k, chance in evaluation.pass_at.items()}
    if len(evaluation.rewards) > 1:
        rows |= {name: figure(mean) for name, mean in evaluation.rewards.items()}
    table = list(rows.items())
    for value, part in evaluation.by.items():
        score = f"{figure(part['reward'])} on {_examples(part['examples'])}"
        table.append((one_line(value, 40), score + _interval(part["interval"])))
    width = max((len(name) for name, _ in table), default=0)
    return [Text(total, "bold"), *(labelled(f"  {name:<{width}}  ", text) for name, text in table)]


def print_evaluation_json(evaluation: Evaluation) -> None:
    print(logs.encode([evaluation.figures()]).decode(), end="")


def print_averages(report: dict[str, Any]) -> None:
    """Print the last held-out reward of each mean over seeds in a report, and its notes."""
    for average in report["averages"]:
        print_lines([Text(visible(f"{average['name']}: {len(average['members'])} seeds"), "bold")])
        last = {point["set"]: point for point in average["evaluations"]}
        for name, point in last.items():
            if point["reward"] is not None:
                label = (
                    f"  Held-out reward{f' on {name}' if name else ''} at step {point['step']}: "
                )
                score = f"{figure(point['reward'])} ± {figure(point['spreads']['reward'])}"
                print_lines([labelled(label, f"{score} (mean ± SD){_failed(point)}", "")])
    print_lines(Text(visible(note), "yellow") for note in report["notes"])


def print_completions(completions: Sequence[str]) -> None:
    for number, completion in enumerate(completions, 1):
        if len(completions) > 1:
            print_lines([Text(f"--- {number} of {len(completions)}", "dim")])
        print(visible(completion))


def finding_lines(finding: Finding, where: str = "") -> Iterator[Text]:
    yield Text(visible(f"{where}{finding.title}."), "yellow")
    yield labelled("  Evidence: ", finding.evidence)
    yield labelled("  Try: ", finding.fix)


def _diagnosis(history: RunHistory) -> Iterator[Text]:
    """The findings that still hold. Their warnings have scrolled away, or a short run gave none."""
    for occurrence in history.occurrences():
        if occurrence.holds:
            yield from finding_lines(occurrence.finding)
            yield Text()


def _questions(evaluation: Evaluation) -> list[object]:
    return [(group.example.id, group.example.messages) for group in evaluation.groups[:_SHOWN]]


def _held_out_changes(history: list[logs.Line], last: Evaluation | None) -> Iterator[Text]:
    """Lines with the held-out figures before and after training: the whole's, then each set's."""
    yield from _held_out_change(history, "reward", score_name(last) if last else "reward")
    yield from _held_out_change(history, "teacher_kl", TEACHER_KL)
    names = history[-1].get("sets", {}) if history else {}
    for name in names:
        lines = [logs.of_set(line, name) for line in history if name in line.get("sets", {})]
        score = score_name(last.sets[name]) if last and name in last.sets else "reward"
        yield from _held_out_change(lines, "reward", f"{name}: {score}")
        yield from _held_out_change(lines, "teacher_kl", f"{name}: {TEACHER_KL}")


def _held_out_change(history: list[dict[str, Any]], key: str, measure: str) -> Iterator[Text]:
    """A line with the last evaluation's `key`, and with the starting model's if comparable."""
    if not history or history[-1].get(key) is None:
        return
    start, end = history[0], history[-1]
    comparable = logs.comparison_key(start) == logs.comparison_key(end)
    change = f"{figure(end[key])}{_failed(end)} after step {end['step']}"
    if start["step"] == 0 and start is not end and comparable:
        change = f"{figure(start.get(key))}{_failed(start)} before, {change}"
    yield Text(f"Held-out {measure} on {_examples(end['examples'])}: {change}", "bold")


def _failed(evaluation: dict[str, Any]) -> str:
    return terminal.shortfall(evaluation.get("failed", 0), 0)


def _sample_replies(evaluations: dict[str, Evaluation]) -> Iterator[Text]:
    """The first few questions, each with its gold answer and its reply in each evaluation."""
    columns = (evaluation.groups[:_SHOWN] for evaluation in evaluations.values())
    for groups in zip(*columns, strict=False):
        example = groups[0].example
        # An environment or an agent may write the whole prompt itself.
        asked = example.messages or groups[0].episodes[0].opening
        question = asked[-1] if asked else {"content": f"Example {example.id}"}
        notes = "".join(f"{image!r} " for image in images_in([question])[:_SHOWN])
        text = one_line(text_of(question.get("content") or ""), _LONGEST)
        yield Text.assemble((notes, "dim"), (text, "bold"))
        if example.answer is not None:
            yield labelled(f"  {'answer':<14}", one_line(example.answer, _LONGEST))
        yield from map(_reply, evaluations, groups)
        yield Text()


def _reply(label: str, group: Group) -> Text:
    episode = group.episodes[0]
    score = "none" if episode.reward is None else f"{episode.reward:.2f}"
    colour = "dim" if episode.reward is None else "green" if episode.reward > 0 else "red"
    notes = " (cut off)" if episode.finish == "length" else ""
    if error := episode.failure or next(iter(episode.errors.values()), None):
        notes += f" (failed: {one_line(error, _LONGEST)})"
    text = one_line(episode.text, _LONGEST)
    return Text.assemble((f"  {label:<7}", "dim"), (f"{score:>5}  ", colour), text, (notes, "dim"))


def _interval(interval: Sequence[float] | None) -> str:
    return f" (95% interval {figure(interval[0])} to {figure(interval[1])})" if interval else ""


def _examples(count: int) -> str:
    return "1 example" if count == 1 else f"{count:,} examples"


def print_lines(lines: Iterable[Text]) -> None:
    console = terminal.console(stderr=False)
    for line in lines:
        console.print(line)
