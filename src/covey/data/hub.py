"""Read a data set through `datasets`: from the Hugging Face hub, or from a folder in its layout."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from covey.data import python_sources
from covey.data.rows import Row, within_limits
from covey.errors import InputError, missing_extra
from covey.runtime import hub_commits


def rows(
    name: str, subset: str, split: str, key: str, revision: str | None = None
) -> Iterator[Row]:
    """Yield one split's rows. An empty `subset` or `split` means the usual one for the setting."""
    try:
        import datasets
    except ImportError:
        raise InputError(f"{missing_extra(repr(name), 'data')} Or set {key}=FILE.jsonl.") from None
    local = Path(name).is_dir()
    unavailable = commit = None
    if not local:
        unavailable = _unavailable_reason(name, datasets.config.HF_ENDPOINT)
        commit = hub_commits.resolve("dataset", name, revision, offline=bool(unavailable))
    try:
        with _configured(datasets, offline=bool(unavailable)):
            if unavailable:
                loaded = _cached_builder(datasets, name, subset, commit, revision).as_dataset(
                    split or None
                )
            else:
                loaded = _load(datasets, name, subset, split, commit or revision)
    except Exception as error:  # Its readers raise many kinds, and each is about the data.
        named = f"{name}@{revision}" if revision else name
        reason = unavailable or " ".join(str(error.__cause__ or error).split()).rstrip(".")
        raise InputError(
            f"cannot load {named!r} as a data set {'folder' if local else 'on the hub'}: {reason}. "
            f"The form is owner/name:subset:split. For a local file, set {key}=FILE.jsonl."
        ) from None
    if isinstance(loaded, dict):
        split = _usual_split(list(loaded), f"{name}:{subset}", key)
        loaded = loaded[split]
    for number, columns in enumerate(python_sources.records(loaded), 1):
        yield within_limits(f"{name}:{subset}:{split}, row {number}", columns)


def has_layout(folder: Path) -> bool:
    """Whether a folder is laid out for `datasets`, which alone knows each split's files."""
    card = folder / "README.md"
    header = card.read_text("utf-8-sig", "replace") if card.is_file() else ""
    return _is_saved(folder) or (header.startswith("---") and "\nconfigs:" in header)


def _is_saved(folder: Path) -> bool:
    """Whether `save_to_disk` wrote this folder."""
    one_split = (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()
    return one_split or (folder / "dataset_dict.json").is_file()


def _load(datasets: Any, name: str, subset: str, split: str, commit: str | None) -> Any:
    if not _is_saved(Path(name)):
        return datasets.load_dataset(name, subset or None, split=split or None, revision=commit)
    saved = datasets.load_from_disk(name)
    if subset or (split and not (isinstance(saved, dict) and split in saved)):
        splits = ", ".join(saved) if isinstance(saved, dict) else "none"
        raise ValueError(f"it has no subsets, and its splits are: {splits}")
    return saved[split] if split else saved


def _cached_builder(
    datasets: Any, name: str, subset: str, commit: str | None, revision: str | None
) -> Any:
    """The builder of a commit's cached copy. Offline, `datasets` itself would take the newest."""
    newest = datasets.load_dataset_builder(name, subset or None)
    if commit and Path(newest.cache_dir).with_name(commit).is_dir():
        return type(newest)(
            repo_id=name,
            dataset_name=newest.dataset_name,
            config_name=newest.config.name,
            version=str(newest.config.version),
            hash=commit,
        )
    if revision:
        raise FileNotFoundError(revision)
    return newest  # A resume still refuses it if its rows differ.


def _unavailable_reason(name: str, endpoint: str) -> str | None:
    """Why the hub cannot serve this data set now, or None if the hub can."""
    from huggingface_hub import HfApi
    from huggingface_hub.errors import HfHubHTTPError

    try:
        HfApi(endpoint=endpoint).dataset_info(name, timeout=hub_commits.PATIENCE)
    except HfHubHTTPError as error:
        if (status := error.response.status_code) in (401, 403, 404):
            return (
                f"no file has that name, and the hub answered {status}. Check the name, and run "
                "`hf auth login` if the data set is private"
            )
        return f"the hub answered {status}, and no copy is cached"
    except Exception as error:  # Which HTTP library raises this depends on the client's version.
        return f"the hub cannot be reached ({type(error).__name__}), and no copy is cached"
    return None


def _usual_split(splits: list[str], source: str, key: str) -> str:
    # Evaluation never falls back on the training split.
    for usual in ("test", "validation") if key.endswith("eval") else ("train",):
        if usual in splits:
            return usual
    raise InputError(f"name a split, as in {source}:{splits[0]}. It has: {', '.join(splits)}.")


@contextmanager
def _configured(datasets: Any, *, offline: bool) -> Iterator[None]:
    """Send `datasets` straight to its cache if offline, and keep its progress bars out of logs."""
    was_offline = datasets.config.HF_HUB_OFFLINE
    silence = not sys.stderr.isatty() and not datasets.are_progress_bars_disabled()
    datasets.config.HF_HUB_OFFLINE = was_offline or offline
    if silence:
        datasets.disable_progress_bars()
    try:
        yield
    finally:
        datasets.config.HF_HUB_OFFLINE = was_offline
        if silence:
            datasets.enable_progress_bars()
