"""Find, check and place the images of rows.

`ImageReader` replaces each image in a row's cells by an `Image`, before the row becomes an
example. `place_images` then puts those of the image columns into the finished prompt.
"""

import re
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from tempfile import SpooledTemporaryFile, gettempdir
from typing import Any

from covey.data.content import Content, image_part, image_value, is_image_part
from covey.data.messages import SYSTEM_ROLES, has_prompt
from covey.data.rows import (
    ABSENT,
    BadRow,
    Chosen,
    Row,
    candidate_names,
    columns_override,
    is_blank,
    lookup,
    normalize_name,
    parse_collection,
    role_columns,
    to_python,
)
from covey.data.saved_episodes import CONVERSATION
from covey.errors import BadImage, InputError
from covey.images import (
    Image,
    as_image,
    images_in,
    is_encoded_image,
    is_pil_image,
    is_web_url,
    joined,
)
from covey.runtime.credentials import masked
from covey.runtime.machine import usable_cpus
from covey.types import Example, Message

MARKER = "<image>"
"""The place of an image in a prompt's text, as LLaVA, verl and ms-swift write it."""
_USUAL_NAMES = ("images", "image")
_OTHER_NAME = re.compile(
    r"(pic(ture)?|photo|fig(ure)?|diagram|chart|screenshot|file_?name)s?(_(path|file|url)s?|_?\d+)?",
    re.IGNORECASE,
)
"""The names of other columns in which a text may stand for an image."""
_FILE_NAME = re.compile(r"\.(jpe?g|png|webp|avif|gif|bmp|tiff?|ppm)$", re.IGNORECASE)
_ROWS_AHEAD = 64
_BYTES_IN_MEMORY = 1 << 28

_Convert = Callable[[Any], Any]


class ImageReader:
    """Checks the images of one source's rows, on several threads.

    An image that is no file of its own, such as one in a Parquet file, is kept in a temporary file
    once there are many, so that a data set need not fit in memory.
    """

    def __init__(self, chosen: Chosen, *, fetch: bool, writes_prompt: bool) -> None:
        """`writes_prompt` says that a row without a prompt will get one, to show its images in."""
        self._chosen, self._fetch, self._writes_prompt = chosen, fetch, writes_prompt
        self._spool = SpooledTemporaryFile(_BYTES_IN_MEMORY)  # noqa: SIM115 (the images hold it)
        self._spooled: dict[str, Image] = {}
        self._lock = threading.Lock()

    def rows(self, rows: Iterable[Row], folder: Path | None) -> Iterator[Row]:
        """Yield the rows with an `Image` for each image. Relative paths start from `folder`."""
        pool = ThreadPoolExecutor(usable_cpus(), "covey-images")
        by_name: dict[str, Future[Image]] = {}

        def start(value: Any) -> Future[Image]:
            if isinstance(value, str) and len(value) < 1000:  # Many rows may name one file.
                if value not in by_name:
                    by_name[value] = pool.submit(self._read, value, folder)
                return by_name[value]
            future = pool.submit(self._read, value, folder)
            if is_pil_image(value):  # Its generator may close or redraw it for the next row.
                future.exception()
            return future

        pending: deque[Row] = deque()
        try:
            for row in rows:
                started = self._converted(row, start)
                if started is row and not pending:
                    yield row
                    continue
                pending.append(started if started is not row else _copy(row))
                if len(pending) > _ROWS_AHEAD:
                    yield self._converted(pending.popleft(), Future.result)
            yield from (self._converted(row, Future.result) for row in pending)
        finally:
            pool.shutdown(cancel_futures=True)

    def _read(self, value: Any, folder: Path | None) -> Image:
        if is_web_url(value):
            if not self._fetch:
                raise BadImage(
                    f"the image {masked(value)[:200]!r} is a URL. To let covey download the images "
                    "that rows name, add data.fetch_images=true"
                )
            from covey.data.downloads import download_image  # It imports httpx.

            value = download_image(value.strip())
        image = as_image(value, folder)
        return self._set_aside(image) if isinstance(image.source, bytes) else image

    def _set_aside(self, image: Image) -> Image:
        """The same image, with its bytes in the spool."""
        with self._lock:
            if image.digest not in self._spooled:
                start = self._spool.seek(0, 2)
                try:
                    length = self._spool.write(image.read())
                except OSError as error:
                    raise BadImage(
                        f"cannot keep the images in {gettempdir()}: {error.strerror}. Set TMPDIR "
                        "to a folder with room for them."
                    ) from None
                source = partial(self._read_spool, start, length)
                self._spooled[image.digest] = replace(image, source=source)
            return self._spooled[image.digest]

    def _read_spool(self, start: int, length: int) -> bytes:
        with self._lock:
            self._spool.seek(start)
            return self._spool.read(length)

    def __del__(self) -> None:
        self._spool.close()

    def _converted(self, row: Row, convert: _Convert) -> Row:
        """A copy of a row with `convert` applied to each image. The row itself if it has none."""
        columns = row.columns
        if not isinstance(columns, dict | Mapping):
            return row
        prompts, usual = _columns_to_search(tuple(columns), tuple(self._chosen.items()))
        if not usual and all(type(columns[name]) is str for name in prompts):
            return row
        changed: dict[str, Any] = {}
        listed: list[Any] = []
        where = ""
        try:
            for name in self._image_columns(columns, prompts):
                where = f"in {name!r}, "
                if cells := image_cells(lookup(columns, name)):
                    images = [*map(convert, cells)]
                    single = len(images) == 1 and not _is_list(lookup(columns, name))
                    cell = images[0] if single else images
                    changed |= _with_cell({**columns, **changed}, name, cell)
                    listed += images
            for name in prompts:
                where = f"in {name!r}, "
                if _has_image_part(value := changed.get(name, columns[name])):
                    changed[name] = _with_parts(to_python(value), listed, convert)
        except (BadImage, BadRow) as cause:
            raise InputError(f"{row.place}: {where}{cause}") from None
        return row._replace(columns={**columns, **changed}) if changed else row

    def _image_columns(self, columns: Mapping[str, Any], prompts: Sequence[str]) -> list[str]:
        named = [
            n for n in role_columns(self._chosen, "images") if lookup(columns, n) is not ABSENT
        ]
        # To an environment that writes the prompt, `image` may well be a container's name.
        asks = any(_asks(columns[name]) for name in prompts if name != CONVERSATION)
        if named or not (self._writes_prompt or asks):
            return named
        usual = [
            name for name in _usual_columns(columns, self._chosen) if image_cells(columns[name])
        ]
        if len(usual) > 1:
            fixes = (columns_override("images", name) for name in usual)
            raise BadRow(
                f"{usual[0]!r} and {usual[1]!r} could both hold the images. Choose with "
                f"{' or '.join(fixes)}"
            )
        return usual


def column_images(example: Example) -> list[Image]:
    """The images in an example's image columns, in order."""
    names = role_columns(example.chosen, "images") or _usual_columns(
        example.columns, example.chosen
    )
    cells = (lookup(example.columns, name) for name in names)
    values = (value for cell in cells for value in (cell if isinstance(cell, list) else [cell]))
    return [value for value in values if isinstance(value, Image)]


def stray_image_columns(example: Example) -> list[str]:
    """The columns that hold an image, under whatever name, if the example's prompt has none."""
    names = [name for name, cell in example.columns.items() if _holds_image(str(name), cell)]
    return [] if names and images_in(example.messages) else names


def _holds_image(name: str, cell: Any) -> bool:
    """Whether a cell that `ImageReader` has left alone is an image, or a list of them."""
    if isinstance(cell, list) and cell:
        cell = cell[0]
    if isinstance(cell, str):
        is_named = _OTHER_NAME.fullmatch(name) is not None
        return is_named and (_FILE_NAME.search(cell) is not None or is_encoded_image(cell))
    if isinstance(cell, dict) and "bytes" in cell:
        return is_encoded_image(cell["bytes"]) or bool(_FILE_NAME.search(str(cell.get("path"))))
    return is_pil_image(cell) or is_encoded_image(cell)


def place_images(examples: Sequence[Example]) -> None:
    """Put the images of each example's image columns into its prompt, in place.

    If any row has such images, a `MARKER` in a row with none means that its image is missing.
    """
    if not any(map(column_images, examples)):
        return
    for example in examples:
        try:
            if has_prompt(example.messages):
                example.messages[:] = _with_images(example.messages, column_images(example))
        except BadRow as cause:
            raise InputError(f"{example.source}: {cause}") from None


def _with_images(messages: Sequence[Message], images: Sequence[Image]) -> list[Message]:
    """The messages with an image at each `MARKER`, or else all before the first question."""
    if shown := images_in(messages):
        if not set(images) <= set(shown):
            raise BadRow(
                "the messages have images of their own, and no place for those of the image "
                'column. Add a part {"type": "image"} for each, or list the column in '
                "data.columns.ignore."
            )
        return list(messages)
    asked = [
        i for i, each in enumerate(messages) if each["role"] not in (*SYSTEM_ROLES, "assistant")
    ]
    markers = sum(messages[index]["content"].count(MARKER) for index in asked)
    if not (images or markers):
        return list(messages)
    if not asked or markers not in (0, len(images)):
        raise BadRow(_mismatch(markers, MARKER, len(images)))
    placed, remaining = list(messages), iter(images)
    for index in asked if markers else asked[:1]:
        text = messages[index]["content"]
        first, *later = (text if markers else MARKER * len(images) + text).split(MARKER)
        pieces: list[Content] = [first]
        for after in later:
            pieces += [[image_part(next(remaining))], after]
        placed[index] = messages[index] | {"content": joined(pieces)}
    return placed


def images_override(example: Example, *names: str) -> str:
    """The command-line argument that adds these to the example's image columns, for messages."""
    present = role_columns(example.chosen, "images")
    if not present and column_images(example):
        usual = _usual_columns(example.columns, example.chosen)
        present = [name for name in usual if image_cells(example.columns[name])]
    return columns_override("images", *present, *names)


def _mismatch(places: int, kind: str, images: int) -> str:
    return (
        f"the prompt has {places} of {kind}, and the row has {images} "
        f"image{'' if images == 1 else 's'} to put there. The numbers must be equal."
    )


def _copy(row: Row) -> Row:
    """A row that stays the same if its function yields the same dict again with other values."""
    return row._replace(columns=dict(row.columns)) if isinstance(row.columns, Mapping) else row


def _usual_columns(columns: Iterable[str], chosen: Chosen) -> list[str]:
    """The columns with a usual name for images and no other role."""
    return _columns_to_search(tuple(columns), tuple(chosen.items()))[1]


@lru_cache(maxsize=256)
def _columns_to_search(
    names: tuple[Any, ...], chosen: tuple[tuple[str, str], ...]
) -> tuple[list[str], list[str]]:
    """The columns that may hold the prompt or a saved conversation, and those for its images."""
    columns, roles = dict.fromkeys(name for name in names if isinstance(name, str)), dict(chosen)

    def holding(*wanted: str) -> list[str]:
        tops = {normalize_name(top) for name in wanted for top in (name, name.partition(".")[0])}
        return [name for name in columns if normalize_name(name) in tops]

    prompts = holding(roles.pop("prompt")) if "prompt" in roles else []
    taken = holding(*(name for _, name in chosen))
    usual = [name for name in holding(*_USUAL_NAMES) if name not in taken]
    images = holding(*role_columns(roles, "images")) or usual
    prompts = prompts or candidate_names(columns, "prompt", roles)
    return [*prompts, *holding(CONVERSATION)], images


def _asks(prompt: Any) -> bool:
    """Whether a prompt's cell holds more than a system message."""
    prompt = to_python(prompt)
    if not isinstance(prompt, list):
        return not is_blank(prompt)
    return not all(isinstance(m, Mapping) and m.get("role") in SYSTEM_ROLES for m in prompt)


def _is_list(cell: Any) -> bool:
    return isinstance(parse_collection(cell), list)


def image_cells(cell: Any) -> list[Any]:
    """The images in a cell that holds one or a list. A table writes a list as text."""
    cell = parse_collection(cell)
    values = cell if isinstance(cell, list) else [cell]
    values = [_unwrapped(value) if isinstance(value, Mapping) else value for value in values]
    return [value for value in values if not is_blank(value) and value is not False]


def _unwrapped(table: Mapping[str, Any]) -> Any:
    """The image in a table such as `{"bytes": ..., "path": ...}`. None if all of it is null."""
    value = image_value({"image": table}) or image_value(table)
    return table if value is None and any(table.values()) else value


def _with_cell(columns: Mapping[str, Any], name: str, value: Any) -> dict[str, Any]:
    """The one column that changes when the cell that `lookup` finds under `name` is replaced."""
    for key in (name, *columns):
        if key in columns and normalize_name(str(key)) == normalize_name(name):
            return {key: value}
    outer, _, inner = name.partition(".")
    table = lookup(columns, outer)
    return _with_cell(columns, outer, {**table, **_with_cell(table, inner, value)})


def _has_image_part(value: Any) -> bool:
    if isinstance(value, str):
        return False
    if isinstance(value, dict | Mapping):
        return _is_part(value) or any(map(_has_image_part, value.values()))
    is_sequence = isinstance(value, list | tuple) or getattr(value, "ndim", 0) == 1
    return is_sequence and any(map(_has_image_part, value))


def _is_part(table: Mapping[str, Any]) -> bool:
    return "role" not in table and "from" not in table and is_image_part(table)


def _with_parts(prompt: Any, listed: Sequence[Any], convert: _Convert) -> Any:
    """A prompt's cell with each part's image converted, and bare parts filled from `listed`."""
    bare: list[dict[str, Any]] = []

    def walk(value: Any, in_list: bool = False) -> Any:
        if isinstance(value, list):
            return [walk(item, in_list=True) for item in value]
        if not isinstance(value, Mapping):
            return value
        if not (in_list and _is_part(value)):
            return {key: item if key == "tool_calls" else walk(item) for key, item in value.items()}
        if (image := image_value(value)) is not None:
            return image_part(convert(image))
        bare.append({"type": "image"})
        return bare[-1]

    converted = walk(prompt)
    if bare and len(bare) != len(listed):
        raise BadRow(_mismatch(len(bare), '{"type": "image"}', len(listed)))
    for part, image in zip(bare, listed, strict=False):
        part["image"] = image
    return converted
