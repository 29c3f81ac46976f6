"""The settings of one teacher."""

from typing import Self

from pydantic import Field, model_validator

from covey.config.section import Section


class TeacherSettings(Section):
    """One entry of `teachers`, with exactly one of `model`, `base` and `url`."""

    model: str | None = None
    """A hub id or a folder. It must have the student's token ids."""
    revision: str | None = None
    """A branch, tag or commit of a `model` on the hub."""
    base: bool = False
    """The policy with its adapter off: the starting model."""
    url: str | list[str] | None = None
    """A vLLM server, or a list of servers of one model."""
    tags: list[str] = Field(default_factory=list)
    """With several teachers, the values of the tag column whose rows this one scores."""
    tag_column: str = "dataset"
    """The column that holds a row's tag."""

    @property
    def urls(self) -> list[str]:
        return [self.url] if isinstance(self.url, str) and self.url else list(self.url or ())

    @model_validator(mode="after")
    def _is_one_kind(self) -> Self:
        if sum(map(bool, (self.model, self.base, self.url))) != 1:
            raise ValueError("a teacher needs exactly one of `model`, `base = true` and `url`.")
        if self.revision and not self.model:
            raise ValueError("a teacher's `revision` needs a `model` on the hub.")
        return self
