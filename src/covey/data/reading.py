"""Read the training and the held-out examples that the `data` settings describe.

`sources` opens the rows, `examples` turns each row into an `Example`, and `prompts` adds templates,
context and choices.
"""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from random import Random
from typing import Any

from covey.config.sections import MAIN_SET, ColumnSettings, DataSettings
from covey.data import choices, examples, prompts, sources
from covey.data.fingerprints import split_off
from covey.data.image_places import place_images
from covey.data.row_images import ImageReader
from covey.data.rows import ABSENT, Chosen, Row, lookup
from covey.data.saved_episodes import set_conversation_aside
from covey.data.sources import Part
from covey.data.unseen_media import refuse_media
from covey.errors import InputError, suggest
from covey.seeds import derive
from covey.types import Example

_Folders = set[Path | None]
"""The `Part.folder` of each part of a source."""


def training_rows(
    settings: DataSettings, seed: int, key: str = "data.train", *, needs_prompt: bool = True
) -> list[Example]:
    """Read the examples of `data.train` that are trained on. See `split_rows`."""
    return split_rows(settings, seed, key, needs_prompt=needs_prompt)[0]


def split_rows(
    settings: DataSettings, seed: int, key: str = "data.train", *, needs_prompt: bool = True
) -> tuple[list[Example], list[Example]]:
    """Read `data.train`: the examples to train on, and those that `data.holdout` sets aside.

    Messages call it `key`. `needs_prompt` is false if an environment may write the prompts.
    """
    found, folders = _load(settings.train, key, settings, strict=True, needs_prompt=needs_prompt)
    if not settings.holdout:
        found = _limited(found, settings, seed)
        return _build_prompts(found, folders, key, settings, needs_prompt), []
    found = _build_prompts(found, folders, key, settings, needs_prompt)
    trained, held_out = split_off(found, settings.holdout, in_env=not needs_prompt)
    return _limited(trained, settings, seed), held_out


def _limited(found: list[Example], settings: DataSettings, seed: int) -> list[Example]:
    """A seeded sample of `data.limit` examples, in order."""
    if settings.limit is None or settings.limit >= len(found):
        return found
    sample = Random(derive(seed, "limit")).sample(range(len(found)), settings.limit)
    return [found[index] for index in sorted(sample)]


def held_out_rows(
    settings: DataSettings, name: str = MAIN_SET, *, needs_prompt: bool = True
) -> list[Example]:
    """Read `data.eval`, or the one of `data.eval_sets` with this name. Empty if that is unset."""
    if (source := settings.held_out.get(name)) is None:
        return []
    key = settings.held_out_key(name)
    if name == MAIN_SET and isinstance(source, Mapping) and "name" not in source:
        raise InputError(
            "data.eval: give one split, or a table with a function's `name` and its arguments. "
            "Several named sets go in data.eval_sets."
        )
    # `data.columns` may be meant for the training data alone, or for another set.
    strict = settings.train is None and len(settings.held_out) == 1
    found, folders = _load(source, key, settings, strict=strict, needs_prompt=needs_prompt)
    return _build_prompts(found, folders, key, settings, needs_prompt)


def describe_held_out(settings: DataSettings, name: str) -> str:
    """A short description of where a held-out set comes from."""
    source = settings.held_out[name]
    return "a part of data.train" if source is None else sources.describe(source)


def load(
    source: Any, key: str, columns: ColumnSettings | None = None, *, needs_prompt: bool = True
) -> list[Example]:
    """Read a source with the default settings. `key` is its setting, such as `data.train`."""
    settings = DataSettings(train=source, columns=columns or ColumnSettings())
    return training_rows(settings, 0, key, needs_prompt=needs_prompt)


def scorable(source: Any, columns: ColumnSettings | None = None) -> list[tuple[Example, str]]:
    """Read examples and their `completion` column, for `covey score`. Rows need no prompt."""
    settings = DataSettings(columns=columns or ColumnSettings())
    found, _ = _read(
        source, "FILE", settings, strict=True, needs_prompt=False, edit=set_conversation_aside
    )
    place_images(found)
    return [(example, examples.completion(example)) for example in found]


def _load(
    source: Any, key: str, settings: DataSettings, *, strict: bool, needs_prompt: bool
) -> tuple[list[Example], _Folders]:
    """Check the settings, and read a source's examples with their prompts still unfinished."""
    prompts.check_template(settings)
    if settings.revision:
        _check_revision(settings)
    needs_prompt = needs_prompt and not prompts.writes_prompt(settings)
    with _errors_about(key):
        found, folders = _read(source, key, settings, strict=strict, needs_prompt=needs_prompt)
    examples.warn_of_shared_ids(found)
    return found, folders


def _check_revision(settings: DataSettings) -> None:
    chosen = settings.columns.by_key().values()
    mixes = (settings.train, *settings.held_out.values())
    named = [source for mix in mixes for source in sources.as_list(mix, chosen)]
    if not any(map(sources.is_on_hub, named)):
        raise InputError(
            "data.revision: only a data set on the hub has revisions, and neither data.train nor "
            "data.eval names one. Unset it."
        )


def _build_prompts(
    found: list[Example], folders: _Folders, key: str, settings: DataSettings, needs_prompt: bool
) -> list[Example]:
    """Finish each prompt in place, and refuse prompts that lack a part of their question."""
    fields = prompts.template_fields(settings)
    with _errors_about(key):
        examples.refuse_unclear_system(found, settings.system, fields)
    if prompts.writes_prompt(settings):
        prompts.apply_templates(found, settings)
        prompts.add_context_and_choices(found, fields)
    else:
        prompts.add_context_and_choices(found, fields)
        prompts.apply_templates(found, settings)
    with _errors_about(key):
        place_images(found, fields)
        refuse_media(found, folders, in_env=not needs_prompt)
        if needs_prompt:  # Otherwise an environment decides what the model sees.
            prompts.refuse_unseen(found, settings.columns, fields)
    return found


def _read(
    source: Any,
    key: str,
    settings: DataSettings,
    *,
    strict: bool,
    needs_prompt: bool,
    edit: Callable[[Row], Row] = lambda row: row,
) -> tuple[list[Example], _Folders]:
    """Read every part of a source. A chosen column that no row has is an error if `strict`.

    Otherwise such a column gets a warning. `edit` changes each row before it is read.
    """
    chosen = settings.columns.by_key()
    found: list[Example] = []
    # A context, choices or images may be in only one of the training and the held-out data.
    several = sum(each is not None for each in (settings.train, *settings.held_out.values())) > 1
    optional = ("ignore", "context", "choices", "images") if several else ("ignore",)
    unused = {role: name for role, name in chosen.items() if not role.startswith(optional)}
    mix = sources.as_list(source, chosen.values())
    if settings.revision:
        mix = [sources.at_revision(one, settings.revision) for one in mix]
    images = ImageReader(
        chosen,
        prompts.template_fields(settings),
        fetch=settings.fetch_images,
        writes_prompt=settings.template is not None,
    )
    folders: _Folders = set()
    for part in _parts(mix, key, chosen):
        folders.add(part.folder)
        checked = images.rows(map(edit, part.rows), part.folder)
        rows, present = _chosen_in(part._replace(rows=checked), chosen)
        unused = {role: name for role, name in unused.items() if role not in present}
        try:
            found += _part_examples(part.name, rows, present, settings, needs_prompt)
        except InputError:
            if unused and strict and len(mix) == 1:  # A misspelt name is then the likelier cause.
                _report_unused(unused, next(iter(rows)).columns, key, strict)
            raise
    _report_unused(unused, found[0].columns, key, strict)
    return found, folders


@contextmanager
def _errors_about(key: str) -> Iterator[None]:
    """Start the message of any `InputError` with a setting's key."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{key}: {error}") from None


def _parts(mix: list[Any], key: str, chosen: Chosen) -> Iterator[Part]:
    """Yield the parts of several sources, under distinct names so that their rows' ids differ."""
    names: Counter[str] = Counter()
    if key.startswith("data.eval_sets."):
        key = "data.eval"  # The key chooses a source's default split.
    for one in mix:
        empty = True
        for name, rows, folder in sources.parts(one, key, chosen.values()):
            rows = iter(rows)
            if (first := next(rows, None)) is not None:
                empty = False
                names[name] += 1
                unique = name if names[name] == 1 else f"{name}~{names[name]}"
                yield Part(unique, chain([first], rows), folder)
        if empty:
            raise InputError(f"{sources.describe(one)} is empty. It needs at least one row.")


def _chosen_in(part: Part, chosen: Chosen) -> tuple[Iterable[Row], Chosen]:
    """A part's rows, and the chosen columns that they have. Other roles go by the usual names."""
    if not chosen:
        return part.rows, chosen
    rows = [row._replace(columns=examples.named_columns(row)) for row in part.rows]
    return rows, {
        role: name
        for role, name in chosen.items()
        if any(lookup(row.columns, name) is not ABSENT for row in rows)
    }


def _part_examples(
    name: str, rows: Iterable[Row], chosen: Chosen, settings: DataSettings, needs_prompt: bool
) -> list[Example]:
    """Turn one part's rows into examples, and check their gold answers against each other."""
    fields = prompts.template_fields(settings)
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
