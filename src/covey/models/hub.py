"""Find a model or an adapter, in a folder or on the Hugging Face hub."""

import json
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from hashlib import blake2b
from pathlib import Path

from torch import Tensor
from transformers.utils import cached_file, find_adapter_config_file

from covey.errors import InputError
from covey.runtime import hub_commits

_EMBEDDING_KEY = re.compile(
    r"\.(embed_tokens|embed_in|embed_out|embeddings|lm_head|word_embeddings|wte)"
    r"(\.base_layer)?\.weight$"
)


def resolve(
    model: str | None, adapters: Sequence[str], revision: str | None = None
) -> tuple[str, list[str], dict[str, str | None]]:
    """Return the base model, the adapters to merge into it in order, and each one's hub commit."""
    pins: dict[str, str | None] = _chain(model, "model", revision) if model else {"": None}
    base, *chain = pins
    for adapter in adapters:
        name = locate(adapter, "adapters")
        if _base_of(name, "adapters", commit_of(name, None)) is None:
            raise InputError(f"adapters: {adapter!r} has no adapter_config.json, so is no adapter.")
        # The adapter's base is not loaded, and may be a folder on another machine.
        adapter_pins = _chain(name, "adapters", None, strict=False)
        pins = adapter_pins | pins
        root, *links = adapter_pins
        links = links or [name]  # It names no base.
        if base and not chain and Path(root).name != Path(base).name:
            logging.getLogger("covey").warning(
                "adapters: %s was made for %s, and is being merged into %s.", adapter, root, base
            )
        chain += [link for link in links if link not in chain]
    return base, chain, pins


def commit_of(name: str, revision: str | None) -> str | None:
    """The commit to load a hub model at, or `revision` if that cannot be resolved."""
    if Path(name).is_dir():
        return None
    return hub_commits.resolve("model", name, revision) or revision


def refuse_revision(model: object, revision: str | None) -> None:
    """Refuse a revision of a model that is not on the hub."""
    if revision and not (isinstance(model, str) and not Path(model).is_dir()):
        what = (
            f"{model} is a local folder"
            if isinstance(model, str)
            else "this one is built in Python"
        )
        raise InputError(f"revision: only a model on the hub has revisions, and {what}. Unset it.")


def locate(name: str, key: str) -> str:
    """Return a hub id as it is, and a folder as an absolute path. `key` is the setting's name.

    With an absolute path, a saved adapter finds its base from any working directory.
    """
    path = Path(name).expanduser()
    if name and path.is_dir():
        return str(path.resolve())
    if _is_path(name):
        raise InputError(f"{key}: {name!r} is no folder. Name a folder or a hub id.")
    return name


def optional_file(name: str, commit: str | None, file: str) -> Path | None:
    """One file of a folder or a hub model. None if it has none, or offline if none is cached."""
    found = cached_file(
        name,
        file,
        revision=commit,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
    )
    return Path(found) if found else None


def adapter_vocabulary(adapter: str, commit: str | None) -> int | None:
    """How many tokens an adapter's own embeddings have, or None if it holds none."""
    from peft import load_peft_weights

    with explained(adapter, "adapters"):
        return embedding_rows(load_peft_weights(adapter, device="cpu", revision=commit))


def embedding_rows(tensors: Mapping[str, Tensor]) -> int | None:
    """The length of the token embeddings among an adapter's tensors, if it has any."""
    return next((len(t) for key, t in tensors.items() if _EMBEDDING_KEY.search(key)), None)


def weight_files(folder: str) -> list[Path]:
    return sorted(Path(folder).glob("*.safetensors")) or sorted(Path(folder).glob("*model*.bin"))


def fingerprint(name: str) -> str:
    """A digest of samples of a folder's weight files. A hub id is returned unchanged."""
    if not Path(name).is_dir():
        return name
    digest = blake2b(digest_size=8)
    for file in weight_files(name):
        size = file.stat().st_size
        with file.open("rb") as weights:
            for start in range(0, size, max(4096, size // 256)):
                weights.seek(start)
                digest.update(weights.read(4096))
    return digest.hexdigest()


@contextmanager
def explained(name: str, key: str = "model") -> Iterator[None]:
    """Turn the libraries' many errors in reading a model into one `InputError` with a fix."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        if "out of memory" in str(error).lower():
            raise
        if "trust_remote_code" in str(error):
            raise InputError(
                f"{key}: {name!r} comes with code of its own, which covey runs only if you set "
                "trust_remote_code = true. Read that code first."
            ) from error
        cause = " ".join(str(error).split("\n")[:2]).strip()[:300] or type(error).__name__
        fix = (
            "It should be a folder as `save_pretrained` writes it."
            if Path(name).is_dir()
            else "There is no such folder, so it was sought on the Hugging Face hub: check the "
            "name and the connection, and for a gated model run `hf auth login`."
        )
        raise InputError(f"{key}: cannot load {name!r}. {fix}\n  {cause}") from error


def _chain(
    name: str, key: str, revision: str | None, *, strict: bool = True
) -> dict[str, str | None]:
    """Follow an adapter's bases to the model, and return each one's commit, base model first."""
    name = locate(name, key)
    chain = {name: commit_of(name, revision)}
    while (found := _base_of(name, key, chain[name])) and found[0]:
        base, revision = found
        beside = [Path(base), Path(name).parent / base]
        base = next((str(path.resolve()) for path in beside if path.is_dir()), base)
        if base in chain:
            raise InputError(f"{key}: the adapter {base} is, through its bases, its own base.")
        if not strict and _is_path(base) and not Path(base).is_dir():
            return {base: None, **chain}
        name = locate(base, f"{key}: the base of {name}")
        chain = {name: commit_of(name, revision), **chain}
    return chain


def _base_of(name: str, key: str, commit: str | None) -> tuple[str, str | None] | None:
    """The name and revision of an adapter's base, or None if `name` is not an adapter."""
    with explained(name, key):
        if (file := find_adapter_config_file(name, revision=commit)) is None:
            return None
        config = json.loads(Path(file).read_text())
        return str(config["base_model_name_or_path"] or ""), config.get("revision")


def _is_path(name: str) -> bool:
    return (
        not name or Path(name).is_file() or name.startswith((".", "/", "~")) or name.count("/") > 1
    )
