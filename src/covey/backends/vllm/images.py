"""Send a request that has images to vLLM, whose `/v1/completions` takes none.

`/inference/v1/generate` takes token ids with image files. It wants one marker token for each image,
and writes the placeholders itself, so its prompt is checked to be the one that the learner has.
Requests and replies are converted from and to `completions.py`'s form, which checks the rest.
"""

import json
import shlex
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from covey.backends.vllm import completions
from covey.backends.vllm.client import Body, VllmClient
from covey.errors import RunError
from covey.images import Image, ImageSpan
from covey.models.source import ModelSource
from covey.rollout.image_tokens import replacement_text

_PATH = "/inference/v1/generate"
_NOT_SAMPLING = (
    "model",
    "prompt",
    "cache_salt",
    "return_token_ids",
    "return_tokens_as_token_ids",
    "return_weight_versions",
)
"""The keys of a completion request that are no `SamplingParams` of vLLM's."""


class OtherTokens(RunError):
    """The server turns an image into other tokens than the run's processor does."""


async def complete(
    server: VllmClient, body: Body, images: Sequence[ImageSpan], source: ModelSource
) -> Any:
    """Post a completion request with any images in its prompt, and return the parsed reply."""
    # A request for scores ends at the last token that is scored.
    images = [span for span in images if span.start < len(body["prompt"])]
    if not images:
        return completions.decode(await server.complete(body), body)
    content = await server.complete(_generate_body(body, images, source), _PATH)
    with completions.parsing_reply():
        reply = _as_completion(json.loads(content), body)
        theirs = list(reply["prompt_token_ids"])
    if theirs != body["prompt"]:
        flag = processor_flag(source) or "no --mm-processor-kwargs"
        raise OtherTokens(
            f"{server.name} turns a prompt with images into other tokens than covey does "
            f"({len(theirs):,} of them, and covey {len(body['prompt']):,}). Start it with the "
            f"model's own processor and {flag}."
        )
    return reply


def processor_flag(source: ModelSource) -> str:
    """The flag that gives a server the run's `[processor]` options, or "" if it has none."""
    options = shlex.quote(json.dumps(dict(source.processor_options)))
    return f"--mm-processor-kwargs {options}" if source.processor_options else ""


def probe_prompt(
    image: Image, text: Sequence[int], source: ModelSource
) -> tuple[list[int], ImageSpan]:
    """The tokens of an image and then of a text, and the image's span in them."""
    tokens = _encode(replacement_text(source.processor, *image.size), source)
    places = [at for at, token in enumerate(tokens) if token == source.config.image_token_id]
    return [*tokens, *text], ImageSpan(image, places[0], places[-1] + 1)


def without_stray_markers(
    prompt: Sequence[int], images: Sequence[ImageSpan], source: ModelSource
) -> list[int]:
    """The prompt with a space for each marker that the policy has sampled before an image.

    vLLM would put that image in the marker's place. The sampler then sees one token that the
    learner does not, which is part of the gap that the objective corrects for.
    """
    tokens, end = list(prompt), 0
    for span in images:
        marker = _marker(source)
        # Gemma 3 has its marker just before an image's first placeholder.
        for at in range(end, span.start - (marker != source.config.image_token_id)):
            if tokens[at] == marker:
                tokens[at] = _encode(" ", source)[-1]
        end = span.end
    return tokens


def _generate_body(body: Body, images: Sequence[ImageSpan], source: ModelSource) -> Body:
    parameters = {key: value for key, value in body.items() if key not in _NOT_SAMPLING}
    if k := parameters.get("logprobs"):  # This route counts the sampled token as one of them.
        parameters["logprobs"] = min(k + 1, source.vocabulary)
    return {
        "model": body["model"],
        "token_ids": _with_markers(body["prompt"], images, source),
        "content_parts": [{"type": "image_url", "url": _data_url(span.image)} for span in images],
        "sampling_params": parameters,
        "cache_salt": body.get("cache_salt"),
        "return_token_ids": True,
    }


def _as_completion(reply: Any, body: Body) -> Any:
    """Rewrite a reply as `/v1/completions` would have written it."""
    [choice] = reply["choices"]
    choice |= {key: reply[key] for key in ("prompt_token_ids", "prompt_logprobs")}
    if "logprobs" in body:
        rows = choice["logprobs"]["content"]
        heads = (sorted(row["top_logprobs"], key=lambda each: -each["logprob"]) for row in rows)
        named = ([(f"token_id:{e['token_id']}", e["logprob"]) for e in head] for head in heads)
        choice["logprobs"] = {
            "tokens": [f"token_id:{row['token_id']}" for row in rows],
            "token_logprobs": [row["logprob"] for row in rows],
            "top_logprobs": [dict(head[: body["logprobs"]]) for head in named],
        }
    return reply


def _with_markers(
    prompt: Sequence[int], images: Sequence[ImageSpan], source: ModelSource
) -> list[int]:
    """The prompt with one marker in place of all that the processor writes for each image.

    That includes the tokens around a span which open and close the image.
    """
    placeholder = source.tokenizer.convert_ids_to_tokens(source.config.image_token_id)
    tokens: list[int] = []
    end, closing = 0, ""
    for span in images:
        text = replacement_text(source.processor, *span.image.size)
        between = _without_prefix(prompt[end : span.start], closing, source)
        opening = text.partition(placeholder)[0]
        tokens += [*_without_suffix(between, opening, source), _marker(source)]
        end, closing = span.end, text.rpartition(placeholder)[2]
    return tokens + _without_prefix(prompt[end:], closing, source)


def _without_prefix(tokens: Sequence[int], text: str, source: ModelSource) -> list[int]:
    """The tokens less a text at their start, which may end within a token, as newlines do."""
    for count in range(len(tokens) + 1):
        if len(found := source.tokenizer.decode(tokens[:count])) >= len(text):
            break
    return [*_encode(found.removeprefix(text), source), *tokens[count:]]


def _without_suffix(tokens: Sequence[int], text: str, source: ModelSource) -> list[int]:
    for start in range(len(tokens), -1, -1):
        if len(found := source.tokenizer.decode(tokens[start:])) >= len(text):
            break
    return [*tokens[:start], *_encode(found.removesuffix(text), source)]


def _encode(text: str, source: ModelSource) -> list[int]:
    return list(source.tokenizer.encode(text, add_special_tokens=False))


def _marker(source: ModelSource) -> int:
    return int(source.tokenizer.convert_tokens_to_ids(str(source.processor.image_token)))


@lru_cache(maxsize=16)  # A group's requests follow one another.
def _data_url(image: Image) -> str:
    """The image's own file if every reader decodes that alike, and else a PNG of how it looks."""
    from covey.image_decoding import data_url, encode, is_plain

    content = image.read()
    return data_url(content if is_plain(content) else encode(image.open())[0])
