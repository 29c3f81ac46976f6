"""Turn a message's images into the placeholder tokens that the model's processor would write.

A chat template writes one marker for an image, which the processor replaces with as many
placeholders as the vision tower has outputs. That depends only on the image's size, so no image
is read here.
"""

import math
import sys
from collections.abc import Sequence
from functools import cached_property
from itertools import takewhile
from typing import Any

import numpy as np

from covey.errors import InputError
from covey.images import Image, ImageSpan
from covey.models.source import ModelSource
from covey.rollout.template import ASKED, CALLED, PROBE_TOOLS, RETURNED, ChatTemplate
from covey.types import Message

_BEFORE, _AFTER = "1618033988", "1414213562"
_PROBE_PARTS = [
    {"type": "text", "text": _BEFORE},
    {"type": "image"},
    {"type": "text", "text": _AFTER},
]


class ImageTokens:
    """Places images in one model's prompts. Raises `InputError` if the model takes none."""

    def __init__(self, source: ModelSource, template: ChatTemplate) -> None:
        self._source = source
        self._processor = processor = source.processor
        self._template = template
        self._marker = str(getattr(processor, "image_token", ""))
        placeholder = getattr(source.config, "image_token_id", None)
        if placeholder is None or not self._marker:
            raise InputError(
                f"model: {source.name} has no placeholder token for images, so covey cannot show "
                "it any."
            )
        self._placeholder: int = placeholder
        self.reserved = {placeholder, source.tokenizer.convert_tokens_to_ids(self._marker)}
        """The ids that stand for images, which no text may write."""
        self._placeholder_text = source.tokenizer.convert_ids_to_tokens(placeholder)
        self._texts: dict[tuple[int, int], str] = {}
        self._shown: dict[str, bool] = {}

    @cached_property
    def template(self) -> ChatTemplate:
        """The run's chat template, or the processor's if the tokenizer's is only for text."""
        if not self._template.in_use or self._template.is_given or self._shows("user"):
            return self._template
        return self._processor_template

    def for_template(self, messages: Sequence[Message], template: ChatTemplate) -> list[Message]:
        """The messages in a form from which the template writes a marker for each image.

        Many templates take parts only from the user. Other roles get the markup in their text.
        """
        converted = []
        for message in messages:
            role, content = message["role"], message["content"]
            if isinstance(content, str):
                pass
            elif role == "assistant":
                raise InputError("a message of the assistant's has an image. Give it to the user.")
            elif template is not self._template or self._shows(role):
                content = [part if "text" in part else {"type": "image"} for part in content]
            else:
                content = "".join(part.get("text", self._markup) for part in content)
            converted.append(message | {"content": content})
        return converted

    def split(self, text: str, images: Sequence[Image]) -> list[str]:
        """Split a template's text around the images' markers."""
        pieces = text.split(self._marker)
        if len(pieces) != len(images) + 1:
            raise InputError(
                f"the chat template writes {self._marker} {len(pieces) - 1} times for "
                f"{len(images)} images. Set data.chat_template to one that shows each image once."
            )
        return pieces

    def join(self, pieces: Sequence[str], images: Sequence[Image]) -> str:
        """Join what `split` gave, with each image's placeholders in its marker's place."""
        first, *rest = pieces
        pairs = zip(images, rest, strict=True)
        return first + "".join(self.text(image.size) + after for image, after in pairs)

    def spans(self, tokens: Sequence[int], images: Sequence[Image]) -> tuple[ImageSpan, ...]:
        """Each image's span, from its first placeholder to its last, in the tokens of `join`."""
        places = [index for index, token in enumerate(tokens) if token == self._placeholder]
        spans, used = [], 0
        for image in images:
            first, used = used, used + self.text(image.size).count(self._placeholder_text)
            spans.append(ImageSpan(image, places[first], places[used - 1] + 1))
        assert used == len(places), "text became a placeholder"
        return tuple(spans)

    def positions(self, tokens: Sequence[int], images: Sequence[Image]) -> set[int]:
        """The indices in the images' spans, and of the special tokens that open and close those."""
        added = self._source.tokenizer.added_tokens_decoder
        found: set[int] = set()
        for span in self.spans(tokens, images):
            found.update(range(span.start, span.end))
            for outward in (range(span.start - 1, -1, -1), range(span.end, len(tokens))):
                found.update(takewhile(lambda index: tokens[index] in added, outward))
        return found

    def text(self, size: tuple[int, int]) -> str:
        """What the processor writes in place of the marker of an image of this width and height."""
        if size not in self._texts:
            try:
                text = replacement_text(self._processor, *size)
            except (ValueError, TypeError, ZeroDivisionError) as error:
                raise InputError(
                    f"the processor of {self._source.name} fails on an image of "
                    f"{size[0]}x{size[1]} pixels: {error}"
                ) from None
            self._texts[size] = sys.intern(text)  # Many sizes share one long text.
        return self._texts[size]

    def _shows(self, role: str) -> bool:
        """Whether the run's template writes all the parts of a message of this role."""
        if role not in self._shown:
            text = _probed(self._template, role)
            self._shown[role] = all(each in text for each in (_BEFORE, self._marker, _AFTER))
        return self._shown[role]

    @cached_property
    def _processor_template(self) -> ChatTemplate:
        text = self._processor.chat_template
        return self._template.replaced_by(text) if isinstance(text, str) else self._template

    @cached_property
    def _markup(self) -> str:
        """The marker, with any tokens that the model's templates write around it."""
        texts = (_probed(each, "user") for each in (self._template, self._processor_template))
        found = (text.partition(_BEFORE)[2].rpartition(_AFTER)[0] for text in texts)
        return next((markup for markup in found if self._marker in markup), self._marker)


def _probed(template: ChatTemplate, role: str) -> str:
    """A conversation in which a message of this role has an image between two texts."""
    if not template.in_use:
        return ""
    message = {"role": role, "content": _PROBE_PARTS}
    if role == "tool":
        return template.probe([ASKED, CALLED, RETURNED | message], PROBE_TOOLS)
    return template.probe([message] if role == "user" else [message, ASKED])


def replacement_text(processor: Any, width: int, height: int) -> str:
    """The processor's text for one image: by arithmetic if its family is known, else by trying."""
    prepare = processor.image_processor
    family = type(prepare).__name__.partition("ImageProcessor")[0]
    facts: dict[str, Any]
    if family == "Qwen2VL" and prepare.do_resize:
        patches = prepare.get_number_of_image_patches(height, width)
        facts = {"image_grid_thw": np.array([[1, 1, patches]])}
    elif family == "Gemma3" and not processor.images_kwargs.get("do_pan_and_scan"):
        facts = {"num_crops": [0]}
    elif family in ("Idefics3", "SmolVLM") and prepare.do_resize and prepare.size.longest_edge:
        rows, columns = _tiles(prepare, width, height)
        facts = {"rows": [[rows]], "cols": [[columns]]}
    else:
        import PIL.Image

        blank = PIL.Image.new("RGB", (width, height))
        inputs = processor(
            text=[processor.image_token], images=[[blank]], return_text_replacement_offsets=True
        )
        return str(inputs["text_replacement_offsets"][0][0]["replacement"])
    return str(processor.replace_image_token(facts, 0))


def _tiles(prepare: Any, width: int, height: int) -> tuple[int, int]:
    """The rows and columns of tiles that SmolVLM splits an image into. (0, 0) if it stays whole.

    The image processor's `get_number_of_image_patches` rounds differently from its own resizing.
    """
    from transformers.models.idefics3.image_processing_pil_idefics3 import (
        get_resize_output_image_size,
    )

    if not prepare.do_image_splitting:
        return 0, 0
    shaped = np.broadcast_to(0, (height, width))
    height, width = get_resize_output_image_size(shaped, prepare.size.longest_edge)
    tile, ratio = prepare.max_image_size["longest_edge"], width / height
    if width >= height:
        columns = math.ceil(width / tile)
        rows = math.ceil(int(columns * tile / ratio) / tile)
    else:
        rows = math.ceil(height / tile)
        columns = math.ceil(int(rows * tile * ratio) / tile)
    return (rows, columns) if max(rows, columns) > 1 else (0, 0)
