"""Keep passwords and keys out of a run folder, which gets copied and shared."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from covey.config.settings import Settings
from covey.runtime import masking
from covey.runtime.masking import without_url_credentials

MARK = masking.MARK

_CREDENTIAL = re.compile(
    r"\w*(pass(word|wd|phrase|code)|pwd|secret|credential|cookie|authori[sz]ation)s?"
    r"|(api|access|auth|private|secret|license|session|bearer|refresh|hf)(key|token)s?|\w+apikey"
    r"|o?auth|authentication|bearer|creds?|dsn|jwt|pw|pat|sig|signature|headers"
    r"|conn(ection)?str(ing)?|sessionid|webhook"
)
_CLEAR = re.compile(
    r"token|(.* )?("
    r"\w*pass(word|wd|phrase)s?|pwd|credentials?|creds|cookies?|authori[sz]ation|o?auth|bearer"
    r"|dsn|jwt|conn(ection)?str(ing)?|\w*apikeys?|accesskey id|(client|api|app) ?secret"
    r"|(access|auth|private|secret|license|session|bearer|refresh|api|hf|hub|huggingface|openai"
    r"|open ai|anthropic|gemini|azure|aws|github|gitlab|slack|wandb|tinker|judge) ?(key|token)s?)"
)
"""Whole names, in lower-case words, that mean nothing but a credential."""
_AMBIGUOUS = re.compile(r"keys?|\w*token|pass")
"""Words that mean a credential unless the word before says otherwise, as in `answer_key`."""
_HARMLESS_BEFORE = re.compile(
    r"answers?|gold|label|target|solution|reference|prompt|question|response|completion|text|input"
    r"|output|result|column|field|row|json|dict|sort|group|cache|required|expected"
    r"|stop|eos|bos|eot|pad|unk|sep|cls|mask|special|start|end|think|open|close|yes|no|per|max|min"
    r"|first|second|last|next|single|must|all|on"
)
_HARMLESS_LAST = re.compile(
    r"limit|count|budget|penalty|bonus|cost|length|len|weights?|rate|ratio|threshold|score|reward"
    r"|level|k|ids|column|field|file|path|dir|env|var|name|type|words?|phrases|points|terms|facts"
    r"|advantages|timeout"
)
_WORD = re.compile(r"[A-Z]+s?(?![a-z])|[A-Z]?[a-z]+")

_VALUE = r"""(?P<value>"[^"]*"|'[^']*'|[^\s&;"']+)"""
_ALWAYS = (
    re.compile(rf"(?<!\S)(?:-H|--headers?)[ =]+{_VALUE}"),
    re.compile(rf"""(?<!\S)(?:-u|--user)[ =]+(?=\S+:){_VALUE}"""),
    re.compile(r"""--api-key +(?P<value>[\w.-]+(?: +\w[\w.-]*(?!\S))+)"""),  # vLLM takes several.
    re.compile(r"""(?i)\b(?:authorization|cookie|x-api-key): *(?P<value>[^\s"'][^\n"']*)"""),
    re.compile(r"\bBearer (?P<value>(?=[\w.~+/=-]*[\d_-])[\w.~+/=-]+)"),
)
_IF_NAMED = (
    re.compile(rf"(?<![\w-])--(?P<name>[\w.-]+) +(?!--)(?={_VALUE})"),
    re.compile(rf"(?<![\w.-])(?P<name>[\w.-]+)=(?={_VALUE})"),
    re.compile(rf"""["'](?P<name>[\w.-]+)["']: *(?=["'])(?={_VALUE})"""),
)
_IN_PROSE = re.compile(
    rf"(?i)(?<![\w.-])(?P<name>[\w.-]*(?:pass(?:word|wd|phrase)|secret|api.?key|[_-]token))"
    rf": *(?={_VALUE})"
)
_FLAG = re.compile(r"--[\w-]+")
_NO_CREDENTIALS = re.compile(
    r"(stages\.)?(data\.(system|template|chat_template|columns|balance)|rollout)"
)
"""Settings that hold prompts, or the names and values of columns."""
_SHORTEST_MASKED = 6


def is_credential(name: object) -> bool:
    """Whether a value of this name could be a password, a key or the like."""
    words = _words(name)
    if not words or _HARMLESS_LAST.fullmatch(words[-1]):
        return False
    return is_clear_credential(name) or any(
        _CREDENTIAL.fullmatch(word)
        or (_AMBIGUOUS.fullmatch(word) and not _HARMLESS_BEFORE.fullmatch(before))
        for before, word in zip(["", *words], words, strict=False)
    )


def is_clear_credential(name: object) -> bool:
    """Whether a name can only mean a credential, so that its value may change on a resume."""
    return bool(_CLEAR.fullmatch(" ".join(_words(name))))


def redact(value: Any, key: str = "") -> Any:
    """Plain data with `MARK` in place of each possible credential. `key` is its dotted setting."""
    return _hidden(value, key, is_credential)


def without_clear_credentials(value: Any) -> Any:
    """Plain data with `MARK` in place of only those credentials that a resume may change."""
    return _hidden(value, "", is_clear_credential)


def secrets_in(value: Any) -> set[str]:
    """The texts that `redact` takes out of the data, if long enough to be told from other text."""
    found = {part for text in _removed(value, redact(value)) for part in _parts(text)}
    return {text for text in found if len(text) >= _SHORTEST_MASKED} - {MARK}


def mask_in_messages(settings: Settings) -> None:
    """Keep the credentials of the settings and of the environment out of errors and warnings."""
    in_stages = [reward for stage in settings.stages for reward in stage.rewards or []]
    sections = [*settings.rewards, *in_stages, settings.env]
    options = [section.options for section in sections if section]
    # `PWD` and `SSH_AUTH_SOCK` hold paths, which tracebacks need.
    variables = {name: text for name, text in os.environ.items() if not text.startswith(os.sep)}
    masking.remember(secrets_in([options, settings.sampler.launch, variables]))


def _words(name: object) -> list[str]:
    if not isinstance(name, str) or ": " in name:
        return []
    return re.sub(
        r"\b(api|access|auth|conn|connection|session) (?=keys?\b|tokens?\b|str|id\b)",
        r"\1",
        " ".join(_WORD.findall(name)).lower(),
    ).split()


def _hidden(value: Any, key: str, is_secret: Callable[[object], bool]) -> Any:
    def named(name: object, item: Any, setting: str) -> Any:
        if is_secret(name):
            return _marked(item, numbers_too=is_clear_credential(name))
        return _hidden(item, setting, is_secret)

    if _NO_CREDENTIALS.fullmatch(key):
        return value
    if isinstance(value, dict):
        # In `{"name": "api_key", "value": "x"}`, one entry names the other.
        label = value.get("name", value.get("key"))
        names = {"value": label} if is_secret(label) else {}
        return {
            name: named(names.get(name, name), item, f"{key}.{name}".removeprefix("."))
            for name, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [
            named(_name_for_next(before, is_pair=len(value) == 2), item, key)
            for before, item in zip([None, *value], value, strict=False)
        ]
    return _hidden_in_text(value, is_secret) if isinstance(value, str) else value


def _marked(value: Any, *, numbers_too: bool) -> Any:
    """A table keeps its names, and a switch or an empty value is no secret."""
    if isinstance(value, dict):
        return {name: _marked(item, numbers_too=numbers_too) for name, item in value.items()}
    if isinstance(value, list | tuple):
        is_kept = all(_marked(item, numbers_too=numbers_too) == item != MARK for item in value)
        return list(value) if is_kept else MARK
    is_kept = isinstance(value, bool | None if numbers_too else int | float | None)
    return value if is_kept or (isinstance(value, str) and not value) else MARK


def _name_for_next(item: Any, *, is_pair: bool) -> str | None:
    """The name that a list's item gives the next, as in `["--password", "x"]`."""
    if not isinstance(item, str):
        return None
    if item in ("-H", "--header", "Authorization"):
        return "Authorization"
    # A pair of plain words, such as `["pass", "fail"]`, is no name and value.
    is_name = (
        is_pair and re.fullmatch(r"[\w-]+", item) and (is_clear_credential(item) or "-" in item)
    )
    return item if is_name or _FLAG.fullmatch(item) else None


def _hidden_in_text(text: str, is_secret: Callable[[object], bool]) -> str:
    text = without_url_credentials(text)
    # `password: x` may be part of a rubric, so it is hidden but still compared.
    in_prose = [_IN_PROSE] if is_secret is is_credential else []
    for pattern in (*_ALWAYS, *_IF_NAMED, *in_prose):
        pieces, done = [], 0
        for match in pattern.finditer(text):
            if match.start() >= done and (pattern in _ALWAYS or is_secret(match["name"])):
                pieces += [text[done : match.start("value")], MARK]
                done = match.end("value")
        text = "".join(pieces) + text[done:]
    return text


def _removed(value: Any, shown: Any) -> Iterator[str]:
    """Each piece of `value` where `shown` has `MARK`."""
    if isinstance(value, Mapping) and isinstance(shown, dict):
        for name, item in value.items():
            yield from _removed(item, shown[name])
    elif isinstance(value, list | tuple) and isinstance(shown, list | str):
        for index, item in enumerate(value):
            yield from _removed(item, shown[index] if isinstance(shown, list) else MARK)
    elif isinstance(value, str | int) and isinstance(shown, str) and MARK in shown:
        pattern = "(.*?)".join(map(re.escape, shown.split(MARK)))
        if match := re.fullmatch(pattern, str(value), re.S):
            yield from match.groups()


def _parts(secret: str) -> set[str]:
    """A message may quote only the end of `Bearer abc` or `user:abc`."""
    whole = secret.strip("\"'")
    return {whole, re.split(r"[ :]", whole)[-1]}
