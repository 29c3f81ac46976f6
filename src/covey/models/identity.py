"""Describe what decides a model's results, as tables that two runs can compare.

A table maps a label to a short text: the value itself where it is short, and else a digest.
"""

import inspect
import json
import os
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from hashlib import file_digest
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.dynamic_module_utils import get_relative_import_files
from xxhash import xxh3_64, xxh3_64_hexdigest

from covey.models import hub

Identity = dict[str, str]

_NO_EFFECT = {
    "transformers_version",
    "architectures",
    "dtype",
    "torch_dtype",
    "use_cache",
    "return_dict",
    "output_attentions",
    "output_hidden_states",
    "id2label",
    "label2id",
    "name_or_path",
    "base_model_name_or_path",
    "revision",
    "peft_version",
    "inference_mode",
    "auto_mapping",
}
"""Keys of a model's or an adapter's config that say how it was saved or is to be called."""
_PROBE = " Hello, wörld!\n\t12345 + 6 = 你好 🙂"
_LONGEST_TEXT = 60
_CACHED_FROM_BYTES = 2**24
_CLOCK_TICK = 2
"""Seconds. On the coarsest file systems, two writes this close get the same time stamp."""


def labelled(owner: str, table: Identity) -> Identity:
    """Prefix each label of a table with its owner, such as "model" or "tokenizer"."""
    return {f"{owner}: {label}": text for label, text in table.items()}


def short(value: Any) -> str:
    """A value as JSON, or a digest of that JSON if it is long."""
    text = json.dumps(value, sort_keys=True, default=_jsonable)
    return text if len(text) <= _LONGEST_TEXT else xxh3_64_hexdigest(text.encode())


def of_saved_model(name: str, commit: str | None, config: PreTrainedConfig) -> Identity:
    """The config, weights and code of a model in a folder or on the hub."""
    table = _config("config", config) | _saved_weights(name, commit)
    classes = getattr(config, "auto_map", {}).values()
    modules = [Path(name, f"{each.rpartition('.')[0]}.py") for each in classes if "." in each]
    if files := [file for file in modules if file.is_file()]:
        table["code"] = _code(files)
    return table


def of_loaded_model(model: Any) -> Identity:
    """The config and every parameter and buffer of a model in memory."""
    digest = xxh3_64()
    for name, tensor in chain(model.named_parameters(), model.named_buffers()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    table = _config("config", model.config) | {"weights": digest.hexdigest()}
    for name, config in getattr(model, "peft_config", {}).items():
        table |= _config(f"peft_config.{name}", config.to_dict())
    if not isinstance(model, PreTrainedModel):  # No config describes its layers.
        table["layers"] = short(re.sub(r" at 0x\w+", "", repr(model)))
    return table


def of_adapter(name: str, commit: str | None) -> Identity:
    """The config and weights of a PEFT adapter in a folder or on the hub."""
    from peft import PeftConfig

    with hub.explained(name, "adapters"):
        config = PeftConfig.from_pretrained(name, revision=commit)
    # PEFT fills in every key, and adds keys with each release, so their list is left out.
    table = _config("config", config.to_dict())
    del table["config"]
    return table | _saved_weights(name, commit)


def of_tokenizer(tokenizer: Any) -> Identity:
    """All that decides how a tokenizer encodes and decodes, except its chat template."""
    added = {number: repr(token) for number, token in tokenizer.added_tokens_decoder.items()}
    roles = [tokenizer.bos_token, tokenizer.eos_token, tokenizer.unk_token]
    table = {
        "vocabulary": short(tokenizer.get_vocab()),
        "special tokens": short([added, roles, tokenizer.split_special_tokens]),
        "response template": short(getattr(tokenizer, "response_template", None)),
        # Shows the post-processor's effect. Loading rewrites its description.
        "ids of a sample text": short(tokenizer(_PROBE, verbose=False)["input_ids"]),
    }
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        parts = json.loads(backend.to_str())
        table |= {part: short(parts[part]) for part in ("normalizer", "pre_tokenizer", "decoder")}
        table["merge rules"] = short(parts["model"])
    if type(tokenizer).__module__.startswith("transformers_modules."):
        table["code"] = _code([Path(inspect.getfile(type(tokenizer)))])
    return table


def _config(label: str, value: Any) -> Identity:
    """Flatten a config to one entry per value. A table also lists its keys, to show new ones."""
    if not isinstance(value, PreTrainedConfig | Mapping):
        return {label: short(value)}
    is_config = isinstance(value, PreTrainedConfig)
    values = value if isinstance(value, Mapping) else value.to_dict()
    table: Identity = {}
    keys = []
    for key, item in values.items():
        if key in _NO_EFFECT or str(key).startswith("_"):
            continue
        # Not `getattr`, which raises for a value that differs by layer, as in Gemma 4.
        nested = vars(value).get(key) if is_config else None
        table |= _config(f"{label}.{key}", nested if isinstance(nested, PreTrainedConfig) else item)
        # A key that the class declares always has an entry, and a new release may declare more.
        if item is not None and not (is_config and hasattr(type(value), key)):
            keys.append(str(key))
    return table | {label: f"further keys: {', '.join(sorted(keys)) or 'none'}"}


def _saved_weights(name: str, commit: str | None) -> Identity:
    if Path(name).is_dir():
        digests = "".join(map(_file_digest, hub.weight_files(name)))
        return {"weights": xxh3_64_hexdigest(digests.encode())}
    return {"commit": commit} if commit else {}


def _code(files: list[Path]) -> str:
    """A digest of Python files, and of the files beside them that they import."""
    imported = (Path(other) for file in files for other in get_relative_import_files(file))
    digests = sorted({_file_digest(file) for file in (*files, *imported)})
    return xxh3_64_hexdigest("".join(digests).encode())


def _file_digest(file: Path) -> str:
    """A digest of all of a file's bytes. A large file's is cached until the file changes."""
    status = file.stat()
    if status.st_size < _CACHED_FROM_BYTES or time.time() - status.st_ctime < _CLOCK_TICK:
        return _read_digest(file)
    state = (file.resolve(), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))  # noqa: PTH111
    entry = cache / "covey" / "digests" / xxh3_64_hexdigest(repr(state).encode())
    with suppress(OSError):
        if re.fullmatch(rb"[0-9a-f]{16}", cached := entry.read_bytes()):
            return cached.decode()
    digest = _read_digest(file)
    with suppress(OSError):
        entry.parent.mkdir(parents=True, exist_ok=True)
        entry.write_text(digest)
    return digest


def _read_digest(file: Path) -> str:
    with file.open("rb") as content:
        return file_digest(content, xxh3_64).hexdigest()


def _jsonable(value: Any) -> Any:
    return sorted(value) if isinstance(value, set | frozenset) else str(value)
