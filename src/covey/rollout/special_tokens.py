"""Keep text from an environment from becoming a special token."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from covey.models.source import ModelSource

# Keep text from an environment from becoming a control token.
#
# Before the template sees a message, each character that could be part of a control token is
# swapped for a run of digits, which any template passes on unchanged. So every control token in
# what
# it renders is the template's own. The digits are swapped back as the rest is tokenized as text.


_MARK = "9071835260418273605142"
"""Only its first digit is a 9, so it cannot overlap itself."""
_SWAPPED = re.compile(_MARK + r"(0\d{6}|10\d{5})")
_STRUCTURE = {
    *("role", "content", "name", "type", "text", "id", "tool_calls", "tool_call_id", "arguments"),
    *("system", "developer", "user", "assistant", "tool", "function", "ipython"),
    *("description", "parameters", "properties", "required", "items", "enum", "default"),
    *("object", "array", "string", "integer", "number", "boolean", "null"),
}
"""Words that templates look for, and build their own control tokens from."""


class SpecialTokenEscaper:
    """A tokenizer's special tokens, and its other added ones but those that are only space."""

    def __init__(self, source: ModelSource, encode: Callable[[str], tuple[int, ...]]) -> None:
        self._tokenizer = tokenizer = source.tokenizer
        self._encode = encode
        added = tokenizer.added_tokens_decoder.items()
        self._ids = {t.content: index for index, t in added if t.special or t.content.strip()}
        self._all = set(self._ids.values())
        # Text may need the token for an unknown character, unless that has a second job.
        harmless = {tokenizer.unk_token_id} - {*source.end_tokens, tokenizer.bos_token_id}
        self._forbidden = self._all - harmless
        texts = sorted(self._ids, key=len, reverse=True)
        self._control = re.compile(f"({_any_of(texts)})")
        self._occurrence = re.compile(f"(?={_any_of([*texts, _MARK])})")
        self._beginnings = {text[:n] for text in texts for n in range(1, len(text))}
        self._endings = {text[n:] for text in texts for n in range(1, len(text))}
        self._insides = "\0".join(texts)
        self._longest = max(map(len, texts), default=0)

    def shield(self, value: Any) -> Any:
        """Messages, or anything else for a template, at every depth and with its keys."""
        if value is None or isinstance(value, int | float):
            return value
        if isinstance(value, Mapping):
            return {self.shield(key): self.shield(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(self.shield, value))
        return self._shield_text(str(value))

    def encode(self, rendered: str) -> tuple[int, ...]:
        """What a template made of shielded messages, as ids."""
        parts = self._control.split(rendered)
        texts, own = list(map(_restored, parts[::2])), [self._ids[part] for part in parts[1::2]]
        usual = self._encode(_restored(rendered))
        if [token for token in usual if token in self._all] == own:
            return usual
        ids = self._as_text(texts[0])
        for token, text in zip(own, texts[1:], strict=True):
            ids += [token, *self._as_text(text)]
        return tuple(ids)

    def _shield_text(self, text: str) -> str:
        if text in _STRUCTURE:
            return text
        risky = {found.start() for found in self._occurrence.finditer(text)}
        # A token could also begin in one message or in the template, and end in the next.
        if core := text.strip():
            start, sizes = len(text) - len(text.lstrip()), range(1, self._longest)
            if core in self._insides or any(core[:n] in self._endings for n in sizes):
                risky.add(start)
            if any(core[-n:] in self._beginnings for n in sizes):
                risky.add(start + len(core) - 1)
        if not risky:
            return text
        return "".join(f"{_MARK}{ord(c):07d}" if i in risky else c for i, c in enumerate(text))

    def _as_text(self, text: str) -> list[int]:
        ids = []
        for token in self._pieces(text) if text else ():
            if token not in self._forbidden:
                ids.append(token)
                continue
            # The vocabulary holds it as an ordinary piece too, so it is spelt out.
            for character in self._tokenizer.convert_ids_to_tokens(token):
                ids += [piece for piece in self._pieces(character) if piece not in self._forbidden]
        return ids

    def _pieces(self, text: str) -> list[int]:
        """The tokenizer's own steps, but for the search for added tokens."""
        if (core := getattr(self._tokenizer, "backend_tokenizer", None)) is None:
            plain = {"add_special_tokens": False, "split_special_tokens": True}
            return list(self._tokenizer.encode(text, **plain))
        if core.normalizer is not None:
            text = core.normalizer.normalize_str(text)
        splitter = core.pre_tokenizer
        words = [text] if splitter is None else [w for w, _ in splitter.pre_tokenize_str(text)]
        return [piece.id for word in words for piece in core.model.tokenize(word)]


def _any_of(texts: list[str]) -> str:
    """Some tokenizers have thousands, so the first character is tried first."""
    if not texts:
        return "(?!)"
    firsts = "".join(sorted({re.escape(text[0]) for text in texts}))
    return f"(?=[{firsts}])(?:{'|'.join(map(re.escape, texts))})"


def _restored(text: str) -> str:
    """Half of a character, which no tokenizer takes, becomes a question mark."""
    whole = _SWAPPED.sub(lambda found: chr(int(found[1])), text)
    return whole.encode(errors="replace").decode()
