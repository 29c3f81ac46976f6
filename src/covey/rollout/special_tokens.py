"""Keep text from an environment or a tool from being tokenized as a special token.

An observation that spells `<|im_end|>` must stay text, or it could forge a turn. Before the chat
template sees a message, each character that could be part of a special token is escaped as a run of
digits, which any template passes on unchanged. So every special token in the rendered text is the
template's. The escapes are undone as the rest is tokenized as plain text.
"""

import re
from collections.abc import Callable, Container, Mapping
from typing import Any

from covey.images import Image
from covey.models.source import ModelSource

_ESCAPE_PREFIX = "9071835260418273605142"
"""Precedes an escaped character's code point. It has a single 9, so it cannot overlap itself."""
_BREAK = f"!{_ESCAPE_PREFIX}2"
"""Follows a word that is part of a token. It stands for nothing, and sorts before any word."""
_ESCAPED = re.compile(_ESCAPE_PREFIX + r"(0\d{6}|10\d{5})")
_TEMPLATE_KEYWORDS = frozenset(
    """
    role content name type text image id tool_calls tool_call_id arguments
    system developer user assistant tool function ipython
    description parameters properties required items enum default
    object array string integer number boolean null
    """.split()  # noqa: SIM905
)
"""Words that are never escaped: templates look for them, and build special tokens from them."""


class SpecialTokenEscaper:
    """Escapes a tokenizer's special tokens in messages, and encodes the rendered result.

    The tokenizer's other added tokens count as special too, unless they are only whitespace.
    Those in `allowed` are not escaped, so messages can write them.
    """

    def __init__(
        self,
        source: ModelSource,
        encode: Callable[[str], tuple[int, ...]],
        allowed: Container[int] = (),
    ) -> None:
        self._tokenizer = tokenizer = source.tokenizer
        self._encode = encode
        added = tokenizer.added_tokens_decoder.items()
        self._ids = {t.content: index for index, t in added if t.special or t.content.strip()}
        self._all_ids = set(self._ids.values())
        # Text may need the token for an unknown character, unless that has a second job.
        harmless = {tokenizer.unk_token_id} - {*source.end_tokens, tokenizer.bos_token_id}
        self._forbidden = self._all_ids - harmless
        texts = sorted(self._ids, key=len, reverse=True)
        self._token_pattern = re.compile(f"({_any_of(texts)})")
        texts = [text for text in texts if self._ids[text] not in allowed]
        self._occurrence = re.compile(f"(?={_any_of([*texts, _ESCAPE_PREFIX])})")
        self._prefixes = {text[:n] for text in texts for n in range(1, len(text))}
        self._suffixes = {text[n:] for text in texts for n in range(1, len(text))}
        self._joined_texts = "\0".join(texts)
        self._longest = max(map(len, texts), default=0)

    def escape(self, value: Any) -> Any:
        """Escape every string in a message or a tool schema, at any depth and including keys."""
        if value is None or isinstance(value, int | float | Image):
            return value
        if isinstance(value, Mapping):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(self.escape, value))
        return self._escape_text(str(value))

    def encode(self, rendered: str) -> tuple[int, ...]:
        """Tokenize a template's rendering of escaped messages. Only its tokens become special."""
        parts = self._token_pattern.split(rendered)
        texts = list(map(_unescaped, parts[::2]))
        template_ids = [self._ids[part] for part in parts[1::2]]
        usual = self._encode(_unescaped(rendered))
        if [token for token in usual if token in self._all_ids] == template_ids:
            return usual
        ids = self._encode_as_text(texts[0])
        for token, text in zip(template_ids, texts[1:], strict=True):
            ids += [token, *self._encode_as_text(text)]
        return tuple(ids)

    def _escape_text(self, text: str) -> str:
        if text in _TEMPLATE_KEYWORDS:
            return text
        risky = {found.start() for found in self._occurrence.finditer(text)}
        # A token could also begin in one message or in the template, and end in the next.
        if core := text.strip():
            start, sizes = len(text) - len(text.lstrip()), range(1, self._longest)
            if any(core[:n] in self._suffixes for n in sizes):
                risky.add(start)
            if any(core[-n:] in self._prefixes for n in sizes):
                risky.add(start + len(core) - 1)
            if not risky and core in self._joined_texts:
                # Only a token that goes on after the text is left. Templates sort keys such as
                # `end`, so these keep their letters.
                if core + _BREAK[0] not in self._joined_texts:
                    return text.replace(core, core + _BREAK, 1)
                risky.add(start)
        if not risky:
            return text
        return "".join(
            f"{_ESCAPE_PREFIX}{ord(c):07d}" if i in risky else c for i, c in enumerate(text)
        )

    def _encode_as_text(self, text: str) -> list[int]:
        """Tokenize text so that none of its tokens is special."""
        ids = []
        for token in self._pieces(text):
            if token not in self._forbidden:
                ids.append(token)
                continue
            # The vocabulary holds it as an ordinary piece too, so it is spelt out.
            for character in self._tokenizer.convert_ids_to_tokens(token):
                ids += [piece for piece in self._pieces(character) if piece not in self._forbidden]
        return ids

    def _pieces(self, text: str) -> list[int]:
        """Run the tokenizer's usual steps on the text, but not its search for added tokens."""
        if not text:
            return []
        if (core := getattr(self._tokenizer, "backend_tokenizer", None)) is None:
            plain = {"add_special_tokens": False, "split_special_tokens": True}
            return list(self._tokenizer.encode(text, **plain))
        if core.normalizer is not None:
            text = core.normalizer.normalize_str(text)
        splitter = core.pre_tokenizer
        words = [text] if splitter is None else [w for w, _ in splitter.pre_tokenize_str(text)]
        return [piece.id for word in words for piece in core.model.tokenize(word)]


def _any_of(texts: list[str]) -> str:
    """A regex for any of the texts. There may be thousands, so it starts with a quick test."""
    if not texts:
        return "(?!)"
    firsts = "".join(sorted({re.escape(text[0]) for text in texts}))
    return f"(?=[{firsts}])(?:{'|'.join(map(re.escape, texts))})"


def _unescaped(text: str) -> str:
    """Undo the escapes. A lone surrogate, which no tokenizer takes, becomes a question mark."""
    whole = _ESCAPED.sub(lambda found: chr(int(found[1])), text.replace(_BREAK, ""))
    return whole.encode(errors="replace").decode()
