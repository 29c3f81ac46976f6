"""`covey data`: show the training examples as covey reads them, without loading any weights."""

import json
import logging
import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console
from rich.text import Text

from covey.cli.inputs import for_training
from covey.config.settings import Settings, resolve_stages
from covey.data import Feed, describe, describe_held_out, held_out_rows, overlap, split_rows
from covey.data.content import Content
from covey.errors import InputError
from covey.images import Image, images_in
from covey.runtime import terminal
from covey.runtime.terminal import labelled
from covey.types import Example

_SHOWN = 3
_LONGEST = 600
"""Characters of one message."""


def show(arguments: Sequence[str], as_json: bool, stderr: Console) -> None:
    """Print each stage's summary and first examples or, `as_json`, all its examples."""
    # What a function that yields rows prints must not get between the reader and the JSON.
    with redirect_stdout(sys.stderr):
        stages = resolve_stages(_settings(arguments))
        loaded = [_read(stage.settings, held_out=not as_json) for stage in stages]
    console = stderr if as_json else terminal.console(stderr=False)
    for number, data in enumerate(loaded, 1):
        if len(loaded) > 1:
            console.print(f"Stage {number}", style="bold")
        console.print(*_summary(data), sep="\n")
        if as_json:
            sys.stdout.writelines(map(_json_line, data.examples))
        else:
            for example in data.examples[:_SHOWN]:
                console.print(*_example_lines(example), sep="\n")


def _settings(arguments: Sequence[str]) -> Settings:
    try:
        return for_training(arguments)
    except InputError:  # A model is not needed. Any other mistake is met again.
        return for_training([*arguments, 'model=""'])


@dataclass
class _StageData:
    """One stage's training examples, with the summary's `facts` and `data.balance` shares."""

    examples: list[Example]
    facts: dict[str, str]
    shares: list[str]


def _read(settings: Settings, *, held_out: bool) -> _StageData:
    section, needs_prompt = settings.data, settings.needs_prompt
    rows, set_aside = split_rows(section, settings.seed, needs_prompt=needs_prompt)
    examples, note = _fit_prompts(settings, rows, "data.train")
    sampled = f", data.limit is {section.limit:,}" if section.limit else ""
    facts = {"train": f"{describe(section.train)}, {note}{sampled}"}
    answers = sum(example.answer is not None for example in examples)
    responses = sum(example.response is not None for example in examples)
    facts["with"] = f"a gold answer: {answers:,}; a reference response: {responses:,}"
    if images := [image for example in examples for image in images_in(example.messages)]:
        width, height = max((image.size for image in images), key=math.prod)
        distinct = len(set(images))
        facts["images"] = f"{len(images):,}, of which {distinct:,} differ; largest {width}x{height}"
    columns = dict.fromkeys(name for example in examples for name in example.columns)
    facts["columns"] = ", ".join(columns)
    if held_out:
        described = []
        for name, source in section.held_out.items():
            rows = set_aside
            if source is not None:
                rows = held_out_rows(section, name, needs_prompt=needs_prompt)
            others, note = _fit_prompts(settings, rows, section.held_out_key(name))
            shared, origin = overlap(examples, others), describe_held_out(section, name)
            label = f"{name}: " if name else ""
            described.append(f"{label}{origin}, {note}; {shared:,} also in training")
        if described:
            facts["held out"] = f"\n{'':<10}".join(described)
    feed = Feed(examples, shuffle=False, seed=settings.seed, balance=section.balance)
    return _StageData(examples, facts, feed.shares())


def _fit_prompts(
    settings: Settings, examples: list[Example], key: str
) -> tuple[list[Example], str]:
    """Apply `data.max_prompt_tokens`, and describe the result. Only that needs a tokenizer."""
    note = ""
    if settings.data.max_prompt_tokens and not settings.model:
        logging.getLogger("covey").warning(
            "%s: data.max_prompt_tokens was not applied. Set model, for its tokenizer.", key
        )
    elif settings.data.max_prompt_tokens:
        from covey.rollout.tokenization import ChatTokenizer
        from covey.training.components import model_source

        fitted = ChatTokenizer(model_source(settings), settings.data).fit(examples, key)
        examples, note = fitted.examples, f" ({fitted.dropped:,} dropped, {fitted.cut:,} cut)"
    return examples, f"{len(examples):,} row{'' if len(examples) == 1 else 's'}{note}"


def _summary(data: _StageData) -> Iterator[Text]:
    for name, fact in data.facts.items():
        yield labelled(f"{name:<10}", fact)
    for number, line in enumerate(data.shares):
        yield labelled(f"{'' if number else 'balance':<10}", line)


def _example_lines(example: Example) -> Iterator[Text]:
    yield labelled(f"\n{example.id}", f"  ({example.source})", "bold")
    entries = [(message["role"], _as_text(message["content"])) for message in example.messages]
    if example.tools:
        entries.insert(0, ("tools", ", ".join(t["function"]["name"] for t in example.tools)))
    for name, text in [*entries, ("answer", example.answer), ("response", example.response)]:
        if text is not None:
            yield labelled(f"  {name:<10}", _shortened(text).replace("\n", "\n" + " " * 12))


def _as_text(content: Content) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(part.get("text") or _described(part["image"]) for part in content)


def _described(image: Image) -> str:
    file = f" {image.source}" if isinstance(image.source, Path) else ""
    return f"[image{file}, {image.size[0]}x{image.size[1]}]"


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
    return json.dumps(line, default=_json_value) + "\n"


def _json_value(value: object) -> str:
    """An image as covey reads it back: its path, or else its file in base64."""
    if not isinstance(value, Image):
        return str(value)
    if isinstance(value.source, Path):
        return str(value.source)
    return value.data_url()
