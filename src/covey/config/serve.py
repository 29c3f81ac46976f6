"""The settings of `covey serve`."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt, ValidationError

from covey.config.parsing import parse_value
from covey.config.schema import SettingType
from covey.config.sections import Section
from covey.errors import InputError, suggest


class ServeLimits(Section):
    clients: PositiveInt = 32
    """Training clients at once."""
    snapshots: PositiveInt = 8
    """For each training client, how many of its unnamed sampling clients keep their weights."""
    rank: PositiveInt = 256
    """The largest adapter."""
    tokens: PositiveInt | None = None
    """The longest sequence. By default the model's context."""
    request_mb: PositiveFloat = 128
    """The largest request, or reply to a sampling request."""
    queue_mb: PositiveFloat = 1024
    """Of requests that wait, and again of replies that are kept."""


class ServeLora(Section):
    alpha: PositiveFloat | None = None
    """New adapters are scaled by alpha / rank. By default it equals each one's rank."""


class ServeSampler(Section):
    precision: Literal["same", "int8"] = "same"
    """The sampler's matrix products."""


class ServeSettings(Section):
    model: str
    aliases: list[str] = Field(default_factory=list)
    """Other names by which clients may ask for the model."""
    out: str = "runs/serve"
    """The folder of saved weights."""
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    quantize: Literal["nf4"] | None = None
    trust_remote_code: bool = False
    lora: ServeLora = ServeLora()
    sampler: ServeSampler = ServeSampler()
    limits: ServeLimits = ServeLimits()


def read(model: str, overrides: Sequence[str]) -> ServeSettings:
    values: dict[str, Any] = {"model": model}
    known = {key: accepted for key, accepted in _keys(ServeSettings) if key != "model"}
    for override in overrides:
        key, _, text = override.partition("=")
        if not text or key.startswith("-"):
            raise InputError(f"{override}: expected key=value, such as out=runs/serve.")
        if key in ("host", "port"):
            raise InputError(f"{override}: write --{key} {text}.")
        if key not in known:
            raise InputError(f"{override}: covey serve has no such setting. {suggest(key, known)}")
        try:
            value = parse_value(text, known[key])
        except ValueError as error:
            raise InputError(f"{override}: {error}.") from None
        section, _, name = key.rpartition(".")
        table = values.setdefault(section, {}) if section else values
        table[name] = [value] if known[key].sequence and isinstance(value, str) else value
    try:
        return ServeSettings.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"]))
        raise InputError(f"{key}={first['input']}: {first['msg']}.") from None


def _keys(section: type[Section]) -> Iterator[tuple[str, SettingType]]:
    for name, field in section.model_fields.items():
        if isinstance(field.default, Section):
            yield from ((f"{name}.{key}", own) for key, own in _keys(type(field.default)))
        else:
            yield name, SettingType(field.annotation)
