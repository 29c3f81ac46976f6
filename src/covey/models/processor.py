"""Load a vision-language model's processor, which prepares its images, under `[processor]`."""

import copy
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub.dataclasses import validate_typed_dict
from huggingface_hub.errors import StrictDataclassError
from transformers import PROCESSOR_MAPPING, AutoProcessor

from covey.errors import InputError, missing_extra, suggest
from covey.models import hub

FILES = ("processor_config.json", "preprocessor_config.json")

_NOT_OPTIONS = {
    "data_format",
    "device",
    "disable_grouping",
    "image_seq_length",
    "input_data_format",
    "return_row_col_info",
    "return_tensors",
}
"""An image processor's arguments that say how it is called, and not what the model sees."""


def saved_files(name: str) -> list[Path]:
    """The processor's files in a folder. A hub id has none."""
    return [path for file in FILES if (path := Path(name, file)).is_file()]


def load_processor(
    name: str,
    commit: str | None,
    config: Any,
    tokenizer: Any,
    options: Mapping[str, Any],
    *,
    trust_remote_code: bool,
) -> Any:
    """The processor that is saved with a model, with `options` in place of its saved ones."""
    try:
        import PIL  # noqa: F401
    except ImportError:
        raise missing_extra("A model's processor", "images") from None
    with hub.explained(name):
        if not any(hub.optional_file(name, commit, file) for file in FILES):
            raise InputError(
                f"model: {name} has no processor ({' or '.join(FILES)}), so it cannot take "
                "images. Save the model's processor there."
            )
        # Qwen's saved bounds would overrule a `size`.
        unset = {"min_pixels": None, "max_pixels": None} if "size" in options else {}
        arguments = {
            **unset,
            **options,
            "revision": commit or "main",
            "trust_remote_code": trust_remote_code,
            "tokenizer": copy.deepcopy(tokenizer),  # Some processors add tokens to theirs.
        }
        kind = PROCESSOR_MAPPING.get(type(config), None)
        if kind and "video_processor" in kind.get_attributes():
            processor = _load_without_video(kind, name, arguments)
        else:
            processor = AutoProcessor.from_pretrained(name, **arguments)
    if not hasattr(processor, "image_processor"):
        raise InputError(f"model: the processor of {name} does not take images.")
    _check_options(processor, options)
    # Gemma 3's processor has defaults of its own, which overrule its image processor's values.
    defaults = getattr(processor, "images_kwargs", {})
    processor.images_kwargs = {key: options.get(key, value) for key, value in defaults.items()}
    return processor


def _load_without_video(kind: Any, name: str, arguments: dict[str, Any]) -> Any:
    """Load a processor without its video part, which needs torchvision.

    That part's saved settings stay in its place, so that `save_pretrained` writes them again.
    """
    from transformers.video_processing_utils import BaseVideoProcessor

    parts = [part for part in kind.get_attributes() if part != "video_processor"]
    subclass: Any = type(kind.__name__, (kind,), {"get_attributes": classmethod(lambda _: parts)})
    processor = subclass.from_pretrained(name, video_processor=None, **arguments)
    with suppress(OSError):
        processor.video_processor, _ = BaseVideoProcessor.get_video_processor_dict(
            name, revision=arguments["revision"]
        )
    return processor


def _check_options(processor: Any, options: Mapping[str, Any]) -> None:
    """Refuse an unknown option, which `transformers` would ignore, or one of the wrong type."""
    schema = processor.image_processor.valid_kwargs
    known = sorted(schema.__annotations__.keys() - _NOT_OPTIONS)
    for key, value in options.items():
        if key not in known:
            raise InputError(
                f"processor.{key}: {type(processor).__name__} has no such option. "
                f"{suggest(key, known)}"
            )
        try:
            validate_typed_dict(schema, {key: value})
        except StrictDataclassError as error:
            cause = str(error).splitlines()[-1].strip().removeprefix("TypeError: ")
            raise InputError(f"processor.{key} cannot be {value!r}: {cause}") from None
