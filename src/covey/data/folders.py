"""Choose the files of a folder or of a glob."""

import glob
import logging
import os
import re
from pathlib import Path

from covey.data import files
from covey.errors import InputError

_SPLITS = {
    "train": {"train", "training"},
    "test": {"test", "testing", "eval", "evaluation"},
    "validation": {"validation", "valid", "val", "dev"},
}
_NEVER_DATA = re.compile(r"(^|/)(\.|_|~\$|LICEN[CS]E)|\.(md|py)$|(^|/)dataset_infos?\.json$")
_UNREAD_FORMATS = (".xls", ".xlsm", ".xlsb", ".ods", ".arrow", ".feather", ".xz", ".bz2", ".zip")
_ABOUT_THE_DATA = re.compile(
    r"(meta|metadata|stats|statistics|config|info|manifest|schema)\.", re.I
)


def matches(pattern: str) -> list[Path]:
    found = glob.glob(os.path.expanduser(pattern), recursive=True)  # noqa: PTH111, PTH207
    # Excel keeps ~$name.xlsx beside a workbook that is open.
    if paths := sorted(p for p in map(Path, found) if p.is_file() and not p.name.startswith("~$")):
        return paths
    raise InputError(f"no file matches {pattern}. Paths start at {Path.cwd()}.")


def contents(folder: Path, key: str) -> list[Path]:
    """Where the files' names tell splits apart, only those of the split that `key` means."""
    inside = (path.relative_to(folder) for path in sorted(folder.rglob("*")) if path.is_file())
    present = [path for path in inside if not _NEVER_DATA.search(path.as_posix())]
    readable = [p for p in present if files.unpacked_name(p).suffix.lower() in files.SUFFIXES]
    if not readable:
        raise InputError(f"{folder} holds no file that ends in {', '.join(files.SUFFIXES)}.")
    splits = {path: _split(path) for path in readable}
    wanted = ("test", "validation", None) if key.endswith("eval") else ("train", None)
    split = next((split for split in wanted if split in splits.values()), "")
    taken = [path for path in readable if splits[path] == split]
    advice = f"To choose the files yourself, use a glob such as '{folder / '*.jsonl'}'."
    if not taken:
        raise InputError(f"the files in {folder} are named for another split. {advice}")
    _refuse_lost_rows(folder, present, taken, key, advice)
    if left := sorted(set(present) - set(taken)):
        names = ", ".join([*map(str, left[:3]), *["..."] * (len(left) > 3)])
        logging.getLogger("covey").warning(
            "%s: left out %d of the %d files in %s (%s). %s",
            *(key, len(left), len(present), folder, names, advice),
        )
    return [folder / path for path in taken]


def _refuse_lost_rows(
    folder: Path, present: list[Path], taken: list[Path], key: str, advice: str
) -> None:
    """Refuse to leave out a data file that may belong to the split that is being read."""
    split = _split(taken[0])
    splits = (split,) if key.endswith("eval") else (split, None)
    for path in sorted(set(present) - set(taken)):
        suffix = files.unpacked_name(path).suffix.lower()
        if _split(path) not in splits or _ABOUT_THE_DATA.match(path.name):
            continue
        if suffix in _UNREAD_FORMATS:
            raise InputError(f"covey cannot read {folder / path}. Convert or move it. {advice}")
        if suffix in files.SUFFIXES:
            raise InputError(
                f"the name of {folder / path} marks no split, while {taken[0]} is for training. "
                f"Put train or test in its name. {advice}"
            )


def _split(path: Path) -> str | None:
    """The innermost name decides: `train/test.jsonl` is held out."""
    for part in reversed(path.parts):
        words = set(re.findall("[a-z]+", part.lower()))
        if splits := [split for split, names in _SPLITS.items() if words & names]:
            return splits[-1]
    return None
