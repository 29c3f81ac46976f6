"""Keep passwords and API keys out of run folders, which get shared, and out of messages.

A credential is recognised by its name, such as `api_key`, or by its place in a URL, a header or a
command line. `redact` removes credentials from settings before they are stored. `masked` removes
known ones from free text, such as an exception that quotes a key.
"""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

MARK = "NOT-STORED"

# Names. These patterns match lower-case words, as `_words` splits them.
_CREDENTIAL_WORD = re.compile(
    r"\w*(pass(word|wd|phrase|code)|pwd|secret|credential|cookie|authori[sz]ation)s?"
    r"|(api|access|auth|private|secret|license|session|bearer|refresh|hf)(key|token)s?|\w+apikey"
    r"|o?auth|authentication|bearer|creds?|dsn|jwt|pw|pat|sig|signature|headers"
    r"|conn(ection)?str(ing)?|sessionid|webhook"
)
_CLEAR_NAME = re.compile(
    r"token|(.* )?("
    r"\w*pass(word|wd|phrase)s?|pwd|credentials?|creds|cookies?|authori[sz]ation|o?auth|bearer"
    r"|dsn|jwt|conn(ection)?str(ing)?|\w*apikeys?|accesskey id|(client|api|app) ?secret"
    r"|(access|auth|private|secret|license|session|bearer|refresh|api|hf|hub|huggingface|openai"
    r"|open ai|anthropic|gemini|azure|aws|github|gitlab|slack|wandb|tinker|judge) ?(key|token)s?)"
)
"""Whole names, in lower-case words, that mean nothing but a credential."""
_AMBIGUOUS_WORD = re.compile(r"keys?|\w*token|pass")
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
"""Last words that make a name harmless, as in `token_budget` or `api_key_env`."""
_WORD = re.compile(r"[A-Z]+s?(?![a-z])|[A-Z]?[a-z]+")

# Credentials inside text, such as a command line or a URL.
_VALUE = r"""(?P<value>"[^"]*"|'[^']*'|[^\s&;"']+)"""
_ALWAYS_SECRET = (
    re.compile(rf"(?<!\S)(?:-H|--headers?)[ =]+{_VALUE}"),
    re.compile(rf"""(?<!\S)(?:-u|--user)[ =]+(?=\S+:){_VALUE}"""),
    re.compile(r"""--api-key +(?P<value>[\w.-]+(?: +\w[\w.-]*(?!\S))+)"""),  # vLLM takes several.
    re.compile(r"""(?i)\b(?:authorization|cookie|x-api-key): *(?P<value>[^\s"'][^\n"']*)"""),
    re.compile(r"\bBearer (?P<value>(?=[\w.~+/=-]*[\d_-])[\w.~+/=-]+)"),
)
_SECRET_IF_NAMED = (
    re.compile(rf"(?<![\w-])--(?P<name>[\w.-]+) +(?!--)(?={_VALUE})"),
    re.compile(rf"(?<![\w.-])(?P<name>[\w.-]+)=(?={_VALUE})"),
    re.compile(rf"""["'](?P<name>[\w.-]+)["']: *(?=["'])(?={_VALUE})"""),
)
_IN_PROSE = re.compile(
    rf"(?i)(?<![\w.-])(?P<name>[\w.-]*(?:pass(?:word|wd|phrase)|secret|api.?key|[_-]token))"
    rf": *(?={_VALUE})"
)
_AFTER_SCHEME = re.compile(r"://\S+")
_URL_USER = re.compile(r"(?<=://)(?:[^/?#]+|[^/?#:@\[]*:(?!\d+[/?#])[^@]+)@")
"""A password may hold a `/`, but digits before one are a port."""
_URL_QUERY = re.compile(
    r"""([?&;#][\w.-]*(?:key|token|secret|pass|pwd|sig|auth|credential)[\w.-]*=)[^&#"']+""", re.I
)
_FLAG = re.compile(r"--[\w-]+")
_EXEMPT_SETTINGS = re.compile(
    r"(stages\.)?(data\.(system|template|chat_template|columns|balance)|rollout)"
)
"""Settings that hold prompts, or the names and values of columns."""
_MIN_MASKED_LENGTH = 6

_remembered: set[str] = set()


def is_credential(name: object) -> bool:
    """Whether a value of this name could be a password, a key or the like."""
    words = _words(name)
    if not words or _HARMLESS_LAST.fullmatch(words[-1]):
        return False
    return is_clear_credential(name) or any(
        _CREDENTIAL_WORD.fullmatch(word)
        or (_AMBIGUOUS_WORD.fullmatch(word) and not _HARMLESS_BEFORE.fullmatch(before))
        for before, word in zip(["", *words], words, strict=False)
    )


def is_clear_credential(name: object) -> bool:
    """Whether a name can only mean a credential, so that its value may change on a resume."""
    return bool(_CLEAR_NAME.fullmatch(" ".join(_words(name))))


def redact(value: Any, is_secret: Callable[[object], bool] = is_credential, key: str = "") -> Any:
    """A copy of plain data, or of a text, with `MARK` in place of each credential.

    `is_secret` says which names mean a credential. `key` is the value's dotted key in the settings.
    """

    def redact_named(name: object, item: Any, item_key: str) -> Any:
        if is_secret(name):
            return _replace_secret(item, numbers_too=is_clear_credential(name))
        return redact(item, is_secret, item_key)

    if _EXEMPT_SETTINGS.fullmatch(key):
        return value
    if isinstance(value, dict):
        # In `{"name": "api_key", "value": "x"}`, one entry names the other.
        label = value.get("name", value.get("key"))
        names = {"value": label} if is_secret(label) else {}
        return {
            name: redact_named(names.get(name, name), item, f"{key}.{name}".removeprefix("."))
            for name, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [
            redact_named(_name_for_next(before, is_pair=len(value) == 2), item, key)
            for before, item in zip([None, *value], value, strict=False)
        ]
    return _redact_text(value, is_secret) if isinstance(value, str) else value


def secrets_in(value: Any) -> set[str]:
    """The texts that `redact` removes from the data, if long enough to be told from other text."""
    removed = {text.strip("\"'") for text in _removed(value, redact(value))}
    # A message may quote only the end of `Bearer abc` or `user:abc`.
    ends = {re.split(r"[ :]", text)[-1] for text in removed}
    return {text for text in removed | ends if len(text) >= _MIN_MASKED_LENGTH} - {MARK}


def remember_secrets(value: Any) -> None:
    """Have `masked` remove the credentials in this data, and the environment's, from now on."""
    _remembered.update(secrets_in([value, _environment()]))


def masked(message: str, secrets: Iterable[str] = ()) -> str:
    """A message with `MARK` in place of these secrets, the remembered ones, and any in URLs."""
    for secret in sorted({*secrets, *_remembered}, key=len, reverse=True):
        message = message.replace(secret, MARK)
    return without_url_credentials(message)


def without_url_credentials(text: str) -> str:
    """The text with `MARK` in place of each URL's user, password and secret query values."""
    return _AFTER_SCHEME.sub(
        lambda url: _URL_QUERY.sub(rf"\g<1>{MARK}", _URL_USER.sub(f"{MARK}@", url[0])), text
    )


def environment_credentials() -> set[str]:
    """The values of the environment variables whose names could mean a credential."""
    return {text for name, text in _environment().items() if is_credential(name)}


def _environment() -> dict[str, str]:
    """The environment without its paths, such as `PWD` and `SSH_AUTH_SOCK`, which are no secret."""
    return {name: text for name, text in os.environ.items() if not text.startswith(os.sep)}


def _words(name: object) -> list[str]:
    """The lower-case words of a name in any casing, with pairs such as `api key` joined."""
    if not isinstance(name, str) or ": " in name:
        return []
    return re.sub(
        r"\b(api|access|auth|conn|connection|session) (?=keys?\b|tokens?\b|str|id\b)",
        r"\1",
        " ".join(_WORD.findall(name)).lower(),
    ).split()


def _replace_secret(value: Any, *, numbers_too: bool) -> Any:
    """`MARK` in place of a secret value. Dict keys, booleans and empty values are kept."""
    if isinstance(value, dict):
        return {
            name: _replace_secret(item, numbers_too=numbers_too) for name, item in value.items()
        }
    if isinstance(value, list | tuple):
        is_kept = all(
            _replace_secret(item, numbers_too=numbers_too) == item != MARK for item in value
        )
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


def _redact_text(text: str, is_secret: Callable[[object], bool]) -> str:
    text = without_url_credentials(text)
    # `password: x` may be part of a rubric, so it is redacted but still compared.
    in_prose = [_IN_PROSE] if is_secret is is_credential else []
    for pattern in (*_ALWAYS_SECRET, *_SECRET_IF_NAMED, *in_prose):
        pieces, done = [], 0
        for match in pattern.finditer(text):
            if match.start() >= done and (pattern in _ALWAYS_SECRET or is_secret(match["name"])):
                pieces += [text[done : match.start("value")], MARK]
                done = match.end("value")
        text = "".join(pieces) + text[done:]
    return text


def _removed(value: Any, shown: Any) -> Iterator[str]:
    """Yield each part of `value` that is `MARK` in `shown`, its redacted copy."""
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
