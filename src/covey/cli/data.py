"""The command that shows the training examples."""

from __future__ import annotations

import json
import logging
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from rich.text import Text

    from covey.config.settings import Settings
    from covey.types import Example

_SHOWN = 3
_LONGEST = 600
"""Characters of one message."""


def data(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="CONFIG KEY=VALUE",
            show_default=False,
            help="A config, a recipe or a run folder; then settings, such as data.train=rows.csv.",
        ),
    ] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print every example, as one line of JSON each.")
    ] = False,
) -> None:
    """Show the training examples as covey reads them. Loads no weights."""
    from covey.cli.failures import explained
    from covey.config.settings import resolve_stages
    from covey.runtime import terminal

    with explained() as errors:
        # What a function that yields rows prints must not get between the reader and the JSON.
        with redirect_stdout(sys.stderr):
            stages = resolve_stages(_settings(arguments or []))
            readings = [_read(stage.settings, held_out=not as_json) for stage in stages]
        console = errors if as_json else terminal.console(stderr=False)
        for number, reading in enumerate(readings, 1):
            if len(readings) > 1:
                console.print(f"Stage {number}", style="bold")
            for line in _summary(reading):
                console.print(line)
            if as_json:
                sys.stdout.writelines(map(_json_line, reading.examples))
                continue
            for example in reading.examples[:_SHOWN]:
                for line in _shown(example):
                    console.print(line)


def _settings(arguments: list[str]) -> Settings:
    from covey.cli.inputs import for_training
    from covey.errors import InputError

    try:
        return for_training(arguments)
    except InputError:  # A model is not needed. Any other mistake is met again.
        return for_training([*arguments, 'model=""'])


@dataclass
class _Reading:
    examples: list[Example]
    facts: dict[str, str]
    shares: list[str] = field(default_factory=list)


def _read(settings: Settings, *, held_out: bool) -> _Reading:
    from covey.data import Feed, describe, held_out_rows, overlap, training_rows

    own, needs_prompt = settings.data, settings.env is None
    rows = training_rows(own, settings.seed, needs_prompt=needs_prompt)
    examples, note = _fitted(settings, rows, "data.train")
    sampled = f", data.limit is {own.limit:,}" if own.limit else ""
    reading = _Reading(examples, {"train": f"{describe(own.train)}, {note}{sampled}"})
    answers = sum(example.answer is not None for example in examples)
    responses = sum(example.response is not None for example in examples)
    reading.facts["with"] = f"a gold answer: {answers:,}; a reference response: {responses:,}"
    columns = dict.fromkeys(name for example in examples for name in example.columns)
    reading.facts["columns"] = ", ".join(columns)
    if held_out and own.eval is not None:
        rows = held_out_rows(own, needs_prompt=needs_prompt)
        others, note = _fitted(settings, rows, "data.eval")
        shared = overlap(examples, others)
        reading.facts["held out"] = f"{describe(own.eval)}, {note}; {shared:,} also in training"
    reading.shares = Feed(examples, shuffle=False, seed=settings.seed, balance=own.balance).shares()
    return reading


def _fitted(settings: Settings, examples: list[Example], key: str) -> tuple[list[Example], str]:
    """Counting tokens needs the model's tokenizer, so it is done only where a limit is set."""
    note = ""
    if settings.data.max_prompt_tokens and not settings.model:
        logging.getLogger("covey").warning(
            "%s: data.max_prompt_tokens was not applied. Set model, for its tokenizer.", key
        )
    elif settings.data.max_prompt_tokens:
        from covey.rollout.tokenization import ChatTokenizer
        from covey.training.common import model_source

        fitted = ChatTokenizer(model_source(settings), settings.data).fit(examples, key)
        examples, note = fitted.examples, f" ({fitted.dropped:,} dropped, {fitted.cut:,} cut)"
    return examples, f"{len(examples):,} row{'s' * (len(examples) != 1)}{note}"


def _summary(reading: _Reading) -> Iterator[Text]:
    from covey.runtime.terminal import labelled

    for name, fact in reading.facts.items():
        yield labelled(f"{name:<10}", fact)
    for number, line in enumerate(reading.shares):
        yield labelled(f"{'' if number else 'balance':<10}", line)


def _shown(example: Example) -> Iterator[Text]:
    from covey.runtime.terminal import labelled

    yield labelled(f"\n{example.id}", f"  ({example.source})", "bold")
    entries = [(message["role"], message["content"]) for message in example.messages]
    if example.tools:
        entries.insert(0, ("tools", ", ".join(t["function"]["name"] for t in example.tools)))
    for name, text in [*entries, ("answer", example.answer), ("response", example.response)]:
        if text is not None:
            yield labelled(f"  {name:<10}", _shortened(text).replace("\n", "\n" + " " * 12))


def _shortened(text: str) -> str:
    half = _LONGEST // 2
    return text if len(text) <= _LONGEST else f"{text[:half]} ... {text[-half:]}"


def _json_line(example: Example) -> str:
    line: dict[str, object] = {
        "id": example.id,
        "messages": example.messages,
        "answer": example.answer,
    }
    extras = {"tools": example.tools, "response_message": example.response_message}
    line |= {"response": example.response} | {key: value for key, value in extras.items() if value}
    return json.dumps(line, default=str) + "\n"
