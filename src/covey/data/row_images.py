"""Find and check the images of rows.

`ImageReader` replaces each image in a row's cells by an `Image`, before the row becomes an example.
In an image column or a message's part, a text or bytes is an image too. Elsewhere only a PIL image
or a `datasets` image is one.
"""

import threading
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from tempfile import SpooledTemporaryFile, gettempdir
from typing import Any

from covey.data.archives import Archives
from covey.data.content import image_part, image_value, is_image_part
from covey.data.image_columns import (
    has_image_suffix,
    image_cells,
    usual_columns,
)
from covey.data.image_places import bare_part_indices
from covey.data.messages import SYSTEM_ROLES, is_conversation
from covey.data.rows import (
    ABSENT,
    BadRow,
    Chosen,
    Row,
    candidate_names,
    chosen_columns,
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
from covey.images import Image, MissingImage, as_image, is_encoded_image, is_pil_image, is_web_url
from covey.runtime.credentials import masked
from covey.runtime.machine import usable_cpus

_ROWS_AHEAD = 64
_BYTES_IN_MEMORY = 1 << 28
_SCALARS = frozenset((str, int, float, bool, type(None)))

_Read = Callable[[Any, Path | None], Any]
_Start = Callable[[_Read, Any], Future[Any]]
"""Starts to read one image on another thread."""


class ImageReader:
    """Checks the images of one source's rows, on several threads.

    An image that is no file of its own, such as one in a Parquet file, is kept in a temporary file
    once there are many, so that a data set need not fit in memory.

    Args:
        fields: The columns that `data.template` and `data.system` place themselves.
        writes_prompt: Whether a row without a prompt will get one, to show its images in.
    """

    def __init__(
        self, chosen: Chosen, fields: Collection[str], *, fetch: bool, writes_prompt: bool
    ) -> None:
        self._chosen, self._fields = chosen, fields
        self._fetch, self._writes_prompt = fetch, writes_prompt
        self._named, self._ignored = role_columns(chosen, "images"), role_columns(chosen, "ignore")
        self._archives = Archives()
        self._spool = SpooledTemporaryFile(_BYTES_IN_MEMORY)  # noqa: SIM115 (the images hold it)
        self._spooled: dict[str, Callable[[], bytes]] = {}
        self._lock = threading.Lock()

    def rows(self, rows: Iterable[Row], folder: Path | None) -> Iterator[Row]:
        """Yield the rows with an `Image` for each image. Relative paths start from `folder`."""
        pool = ThreadPoolExecutor(usable_cpus(), "covey-images")
        by_name: dict[tuple[_Read, str], Future[Any]] = {}

        def start(read: _Read, value: Any) -> Future[Any]:
            if isinstance(value, str) and len(value) < 1000:  # Many rows may name one file.
                if (read, value) not in by_name:
                    by_name[read, value] = pool.submit(read, value, folder)
                return by_name[read, value]
            future = pool.submit(read, value, folder)
            if is_pil_image(value):  # Its generator may close or redraw it for the next row.
                future.exception()
            return future

        pending: deque[Row] = deque()
        try:
            for row in rows:
                started = self._started(row, start)
                if started is row and not pending:
                    yield row
                    continue
                pending.append(started if started is not row else _copy(row))
                if len(pending) > _ROWS_AHEAD:
                    yield self._finished(pending.popleft())
            yield from map(self._finished, pending)
        finally:
            pool.shutdown(cancel_futures=True)

    def _read(self, value: Any, folder: Path | None, *, keep_mode: bool = False) -> Image:
        if is_web_url(value):
            if not self._fetch:
                raise BadImage(
                    f"the image {masked(value)[:200]!r} is a URL. To let covey download the images "
                    "that rows name, add data.fetch_images=true"
                )
            from covey.data.downloads import download_image  # It imports httpx.

            value = download_image(value.strip())
        image = as_image(self._archives.unpacked(value, folder), folder, keep_mode=keep_mode)
        return self._set_aside(image) if isinstance(image.source, bytes) else image

    def _read_unshown(self, value: Any, folder: Path | None) -> Any:
        """Read a PIL or `datasets` image that is for users' code, such as a mask."""
        try:
            return self._read(image_cells(value)[0], folder, keep_mode=True)
        except MissingImage:  # A table with only a path may just describe a file, as in a listing.
            return value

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
                self._spooled[image.digest] = partial(self._read_spool, start, length)
            return replace(image, source=self._spooled[image.digest])

    def _read_spool(self, start: int, length: int) -> bytes:
        with self._lock:
            self._spool.seek(start)
            return self._spool.read(length)

    def __del__(self) -> None:
        self._spool.close()

    def _started(self, row: Row, start: _Start) -> Row:
        """A copy of a row with a future for each image. The row itself if it has none."""
        if not isinstance(row.columns, dict | Mapping):
            return row
        try:
            changed = self._shown_cells(row.columns, partial(start, self._read))
        except BadRow as cause:
            raise InputError(f"{row.place}: {cause}") from None
        for name, written in row.columns.items():
            cell = changed.get(name, written)
            if _holds(cell, _is_image_object) and not self._is_ignored(name):
                changed[name] = _replaced(
                    cell, _is_image_object, partial(start, self._read_unshown)
                )
        return row._replace(columns={**row.columns, **changed}) if changed else row

    def _finished(self, row: Row) -> Row:
        """A row from `_started`, once its images are read."""
        if not isinstance(row.columns, dict):
            return row
        for name, cell in row.columns.items():
            try:
                row.columns[name] = _replaced(cell, _is_future, Future.result)
            except BadImage as cause:
                fix = self._fix(row.columns, name) if isinstance(cause, MissingImage) else ""
                raise InputError(f"{row.place}: in {name!r}, {cause}{fix}") from None
        return row

    def _is_ignored(self, column: Any) -> bool:
        return normalize_name(str(column)) in map(normalize_name, self._ignored)

    def _fix(self, columns: Mapping[str, Any], name: str) -> str:
        """The settings that help if a column names a file that is not there."""
        if _has_image_part(columns[name]):
            return ""
        return (
            "\nIf another column holds the images, name it in data.columns.images.\n"
            f"If the questions do not need {name!r}, add "
            f"{columns_override('ignore', *self._ignored, name)}"
        )

    def _shown_cells(
        self, columns: Mapping[str, Any], convert: Callable[[Any], Any]
    ) -> dict[str, Any]:
        """The image columns and the conversations that change if each image is converted."""
        prompts, others, has_usual = _columns_to_search(tuple(columns), tuple(self._chosen.items()))
        are_texts = all(type(columns[name]) is str for name in prompts)
        if are_texts and not (others or has_usual or self._named):
            return {}
        changed: dict[str, Any] = {}
        listed: list[Any] = []
        in_fields: list[int] = []
        for name in self._image_columns(columns, prompts):
            if images := [*map(convert, image_cells(lookup(columns, name)))]:
                single = len(images) == 1 and not _is_list(lookup(columns, name))
                changed |= _with_cell({**columns, **changed}, name, images[0] if single else images)
                if normalize_name(name) in self._fields:
                    in_fields += range(len(listed), len(listed) + len(images))
                listed += images
        for name in prompts:
            if _has_image_part(value := changed.get(name, columns[name])):
                changed[name], bare = _with_converted_parts(to_python(value), convert)
                written = [part.pop("index") for part in bare]
                indices = bare_part_indices(written, len(listed), in_fields) if bare else []
                for part, index in zip(bare, indices, strict=True):
                    part["image"] = listed[index]
        for name in others:
            value = parse_collection(columns[name])
            is_read = name == CONVERSATION or (are_texts and is_conversation(value))
            if is_read and _has_image_part(value):
                changed[name], _ = _with_converted_parts(value, convert)
        return changed

    def _image_columns(self, columns: Mapping[str, Any], prompts: Sequence[str]) -> list[str]:
        named = [name for name in self._named if lookup(columns, name) is not ABSENT]
        # To an environment that writes the prompt, `image` may well be a container's name.
        if named or not (self._writes_prompt or any(_asks(columns[name]) for name in prompts)):
            return named
        usual = [
            name for name in usual_columns(columns, self._chosen) if image_cells(columns[name])
        ]
        if len(usual) > 1:
            fixes = (columns_override("images", name) for name in usual)
            raise BadRow(
                f"{usual[0]!r} and {usual[1]!r} could both hold the images. Choose with "
                f"{' or '.join(fixes)}"
            )
        return usual


def _is_image_object(value: Any) -> bool:
    """Whether a value is a PIL image, or a `datasets` image that has not been decoded."""
    if not isinstance(value, dict):
        return is_pil_image(value)
    if value.keys() != {"bytes", "path"}:
        return False
    if value["bytes"] is None:
        return has_image_suffix(str(value["path"]).partition("::")[0])
    return isinstance(value["bytes"], bytes) and is_encoded_image(value["bytes"])


def _is_future(value: Any) -> bool:
    return isinstance(value, Future)


def _holds(cell: Any, is_wanted: Callable[[Any], bool]) -> bool:
    """Whether a cell is a wanted value, or has one at any depth. No scalar is wanted."""
    if type(cell) in _SCALARS:
        return False
    if is_wanted(cell):
        return True
    if not isinstance(cell, dict | list | tuple):
        return False
    items = cell.values() if isinstance(cell, dict) else cell
    if _SCALARS.issuperset(map(type, items)):  # Quick for a long list, such as one of token ids.
        return False
    return any(_holds(item, is_wanted) for item in items)


def _replaced(cell: Any, is_wanted: Callable[[Any], bool], convert: Callable[[Any], Any]) -> Any:
    """A cell with each wanted value converted. What holds none is not copied."""
    if not _holds(cell, is_wanted):
        return cell
    if is_wanted(cell):
        return convert(cell)
    if isinstance(cell, dict):
        return {key: _replaced(item, is_wanted, convert) for key, item in cell.items()}
    return [_replaced(item, is_wanted, convert) for item in cell]


def _copy(row: Row) -> Row:
    """A row that stays the same if its function yields the same dict again with other values."""
    return row._replace(columns=dict(row.columns)) if isinstance(row.columns, Mapping) else row


@lru_cache(maxsize=256)
def _columns_to_search(
    names: tuple[Any, ...], chosen: tuple[tuple[str, str], ...]
) -> tuple[list[str], list[str], bool]:
    """The columns for the prompt, those for other conversations, and whether any is for images."""
    columns, roles = dict.fromkeys(name for name in names if isinstance(name, str)), dict(chosen)
    prompts = []
    if "prompt" in roles:
        wanted = roles.pop("prompt")
        tops = {normalize_name(wanted), normalize_name(wanted.partition(".")[0])}
        prompts = [name for name in columns if normalize_name(name) in tops]
    taken = chosen_columns(columns, dict(chosen))
    others = [name for name in columns if normalize_name(name) == "history" and name not in taken]
    if CONVERSATION in columns:
        others.append(CONVERSATION)
    has_usual = bool(usual_columns(columns, dict(chosen)))
    return prompts or candidate_names(columns, "prompt", roles), others, has_usual


def _asks(prompt: Any) -> bool:
    """Whether a prompt's cell holds more than a system message."""
    prompt = to_python(prompt)
    if not isinstance(prompt, list):
        return not is_blank(prompt)
    return not all(isinstance(m, Mapping) and m.get("role") in SYSTEM_ROLES for m in prompt)


def _is_list(cell: Any) -> bool:
    return isinstance(parse_collection(cell), list)


def _with_cell(columns: Mapping[str, Any], name: str, value: Any) -> dict[str, Any]:
    """The one column that changes when the cell that `lookup` finds under `name` is replaced."""
    for key in (name, *columns):
        if key in columns and normalize_name(str(key)) == normalize_name(name):
            return {key: value}
    outer, _, inner = name.partition(".")
    table = lookup(columns, outer)
    return _with_cell(columns, outer, {**table, **_with_cell(table, inner, value)})


def _has_image_part(cell: Any) -> bool:
    """Whether a cell with a prompt or a conversation has an image part, at any depth."""
    if isinstance(cell, str):
        return False
    if isinstance(cell, dict | Mapping):
        return _is_part_and_no_message(cell) or any(map(_has_image_part, cell.values()))
    is_sequence = isinstance(cell, list | tuple) or getattr(cell, "ndim", 0) == 1
    return is_sequence and any(map(_has_image_part, cell))


def _is_part_and_no_message(table: Mapping[str, Any]) -> bool:
    """Whether a table is an image part, and not a message that has an `image` key."""
    return "role" not in table and "from" not in table and is_image_part(table)


def _with_converted_parts(
    conversation: Any, convert: Callable[[Any], Any]
) -> tuple[Any, list[dict[str, Any]]]:
    """A copy of a cell with each part's image converted, and the bare parts within that copy."""
    bare: list[dict[str, Any]] = []

    def walk(value: Any, in_list: bool = False) -> Any:
        if isinstance(value, list):
            return [walk(item, in_list=True) for item in value]
        if not isinstance(value, Mapping):
            return value
        if not (in_list and _is_part_and_no_message(value)):
            return {key: item if key == "tool_calls" else walk(item) for key, item in value.items()}
        if (image := image_value(value)) is not None:
            return image_part(convert(image))
        index = value.get("index")
        bare.append({"type": "image", "index": None if is_blank(index) else index})
        return bare[-1]

    return walk(conversation), bare
