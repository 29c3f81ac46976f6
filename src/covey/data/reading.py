"""From a setting to its examples."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from random import Random
from typing import Any

from covey.config.sections import ColumnSettings, DataSettings
from covey.data import choices, examples, prompts, sources
from covey.data.rows import ABSENT, Chosen, Row, lookup
from covey.data.sources import Part
from covey.errors import InputError, suggest
from covey.seeds import derive
from covey.types import Example


def training_rows(
    settings: DataSettings, seed: int, key: str = "data.train", *, needs_prompt: bool = True
) -> list[Example]:
    """`data.limit` takes a seeded sample, which keeps the rows' order."""
    found = _load(settings.train, key, settings, strict=True, needs_prompt=needs_prompt)
    if settings.limit is not None and settings.limit < len(found):
        sample = Random(derive(seed, "limit")).sample(range(len(found)), settings.limit)
        found = [found[index] for index in sorted(sample)]
    return _finished(found, key, settings, needs_prompt)


def held_out_rows(settings: DataSettings, *, needs_prompt: bool = True) -> list[Example]:
    if settings.eval is None:
        return []
    # `data.columns` may be meant for the training data alone.
    strict = settings.train is None
    found = _load(settings.eval, "data.eval", settings, strict=strict, needs_prompt=needs_prompt)
    return _finished(found, "data.eval", settings, needs_prompt)


def load(
    source: Any, key: str, columns: ColumnSettings | None = None, *, needs_prompt: bool = True
) -> list[Example]:
    """Every example of a source, or of a list of them. `key` is its setting, as `data.train`."""
    settings = DataSettings(columns=columns or ColumnSettings())
    found = _load(source, key, settings, strict=True, needs_prompt=needs_prompt)
    return _finished(found, key, settings, needs_prompt)


def scorable(source: Any, columns: ColumnSettings | None = None) -> list[tuple[Example, str]]:
    """Each row as an example, and its `completion`. With no prompt, `messages` is empty."""
    settings = DataSettings(columns=columns or ColumnSettings())
    found = _read(source, "FILE", settings, strict=True, needs_prompt=False)
    return [(example, examples.completion(example)) for example in found]


def _load(
    source: Any, key: str, settings: DataSettings, *, strict: bool, needs_prompt: bool
) -> list[Example]:
    prompts.check_template(settings)
    needs_prompt = needs_prompt and not prompts.writes_prompt(settings)
    if settings.revision:
        source = _at_revision(source, settings.revision, settings)
    with _under(key):
        found = _read(source, key, settings, strict=strict, needs_prompt=needs_prompt)
    examples.warn_of_shared_ids(found)
    return found


def _at_revision(source: Any, revision: str, settings: DataSettings) -> Any:
    chosen = settings.columns.by_key().values()
    named = [*sources.mixed(settings.train, chosen), *sources.mixed(settings.eval, chosen)]
    if not any(map(sources.is_on_hub, named)):
        raise InputError(
            "data.revision: only a data set on the hub has revisions, and neither data.train nor "
            "data.eval names one. Unset it."
        )
    if not any(map(sources.is_on_hub, sources.mixed(source, chosen))):
        return source
    return sources.at_revision(source, revision, chosen)


def _finished(
    found: list[Example], key: str, settings: DataSettings, needs_prompt: bool
) -> list[Example]:
    """The examples as the model will see them. Refuses those that lack a part of the question."""
    fields = prompts.fields(settings)
    with _under(key):
        examples.refuse_unclear_system(found, settings.system, fields)
    if prompts.writes_prompt(settings):
        prompts.add_context_and_choices(prompts.apply_templates(found, settings), fields)
    else:
        prompts.add_context_and_choices(found, fields)
        prompts.apply_templates(found, settings)
    with _under(key):
        prompts.refuse_media(found)
        if needs_prompt:  # Otherwise an environment decides what the model sees.
            prompts.refuse_unseen(found, settings.columns, fields)
    return found


def _read(
    source: Any, key: str, settings: DataSettings, *, strict: bool, needs_prompt: bool
) -> list[Example]:
    """A chosen column that no row has is an error if `strict`, and else a warning."""
    chosen = settings.columns.by_key()
    found: list[Example] = []
    # A context or choices may be in only one of the training and the held-out data.
    both = settings.train is not None and settings.eval is not None
    optional = ("ignore", "context", "choices") if both else ("ignore",)
    unused = {role: name for role, name in chosen.items() if not role.startswith(optional)}
    alone = len(sources.mixed(source, chosen.values())) == 1
    for part in _parts(source, key, chosen):
        rows, present = _present(part, chosen)
        unused = {role: name for role, name in unused.items() if role not in present}
        try:
            found += _examples(part.name, rows, present, settings, needs_prompt)
        except InputError:
            if unused and strict and alone:  # A misspelt name is then the likelier cause.
                _report_unused(unused, next(iter(rows)).columns, key, strict)
            raise
    _report_unused(unused, found[0].columns, key, strict)
    return found


@contextmanager
def _under(key: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{key}: {error}") from None


def _parts(source: Any, key: str, chosen: Chosen) -> Iterator[Part]:
    """Each with a name of its own, so that ids differ."""
    names: Counter[str] = Counter()
    for one in sources.mixed(source, chosen.values()):
        empty = True
        for name, rows in sources.parts(one, key, chosen.values()):
            rows = iter(rows)
            if (first := next(rows, None)) is not None:
                empty = False
                names[name] += 1
                yield Part(
                    name if names[name] == 1 else f"{name}~{names[name]}", chain([first], rows)
                )
        if empty:
            raise InputError(f"{sources.describe(one)} is empty. It needs at least one row.")


def _present(part: Part, chosen: Chosen) -> tuple[Iterable[Row], Chosen]:
    """The chosen columns that a part has. In a mix, the others may go by the usual names."""
    if not chosen:
        return part.rows, chosen
    rows = [row._replace(columns=examples.named_columns(row)) for row in part.rows]
    return rows, {
        role: name
        for role, name in chosen.items()
        if any(lookup(row.columns, name) is not ABSENT for row in rows)
    }


def _examples(
    name: str, rows: Iterable[Row], chosen: Chosen, settings: DataSettings, needs_prompt: bool
) -> list[Example]:
    fields = prompts.fields(settings)
    found = []
    for number, row in enumerate(rows, 1):
        default_id = f"{name}-{number}"
        found.append(examples.from_row(row, default_id, chosen, fields, needs_prompt=needs_prompt))
    found = choices.with_letter_answers(found, settings.choice_answer)
    examples.refuse_ambiguous(found, from_table=row.from_table)
    return found


def _report_unused(unused: Chosen, columns: Iterable[str], key: str, strict: bool) -> None:
    for role, name in unused.items():
        cause = f"data.columns.{role} is {name!r}, and no row has that column."
        if strict:
            raise InputError(f"{cause} {suggest(name, columns)}")
        logging.getLogger("covey").warning("%s: %s The usual names apply.", key, cause)
