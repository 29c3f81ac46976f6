"""The `judge` reward: a model on an OpenAI-compatible server grades episodes by a rubric.

`judge_calls` runs in the training process, and turns a group into calls. `Judge` makes those calls
in a reward worker. `judge_prompt.py` has what the model reads, and how its verdict is read.
"""

import asyncio
import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from hashlib import sha256
from reprlib import repr as brief
from statistics import fmean
from typing import Any

import httpx
import tenacity

from covey.errors import InputError
from covey.images import Image, images_in
from covey.rewards.failures import Member
from covey.rewards.function import RewardCall
from covey.rewards.judge_prompt import (
    JudgePrompt,
    UnreadableVerdict,
    data_url,
    image_label,
    render_attempt,
    render_task,
)
from covey.runtime.credentials import masked
from covey.runtime.hosts import is_loopback

_TIED = 0.5
"""The rank score of an attempt that ties with all the others."""
_PASSING_STATUSES = (408, 409, 429)
_SECONDS_TO_CONNECT = 10
_LONGEST_WAIT = 30
_BACKOFF = tenacity.wait_exponential(multiplier=0.5, max=8) + tenacity.wait_random(0, 0.5)


class JudgeRefused(Exception):
    """The judge's server refused a request, and would refuse it again."""


class JudgeUnavailable(Exception):
    """The judge's server cannot be reached, is overloaded or has failed. That may pass."""

    def __init__(self, message: str, retry_after: float = 0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class Judge:
    """Asks the judge for verdicts. Its options are those that `check_options` has accepted."""

    def __init__(
        self,
        url: str,
        model: str,
        rubric: str,
        mode: str = "score",
        show_reasoning: bool = False,
        api_key_env: str | None = None,
        retries: int = 3,
        request: Mapping[str, Any] | None = None,
        show_images: bool = True,
    ) -> None:
        """`mode`, `show_reasoning` and `show_images` take effect in `judge_calls`."""
        base = httpx.URL(url)
        path = base.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
        self._url = base.copy_with(path=f"{path}/chat/completions", userinfo=b"")  # httpx logs it.
        self._auth = (base.username, base.password) if base.userinfo else None
        self._use_proxy = not is_loopback(base.host)  # A proxy's localhost is another machine.
        self._body = {**(request or {}), "model": model}
        self._rubric, self._retries = rubric, retries
        self._key = _api_key(api_key_env) if api_key_env else None
        self._tls = httpx.create_ssl_context()  # Slow to make, so the clients share it.

    async def __call__(
        self,
        completions: list[str],
        task: str = "",
        ranked: bool = False,
        labelled_images: Mapping[str, Any] | None = None,
    ) -> list[float]:
        """Score the rendered attempts. Unless they are `ranked`, they are copies of one attempt."""
        # Equal attempts are shown once, so they always tie. The order is arbitrary but repeatable.
        distinct = sorted(set(completions), key=lambda text: sha256(text.encode()).digest())
        pictures = (labelled_images or {}).items()
        urls = {label: await asyncio.to_thread(data_url, picture) for label, picture in pictures}
        prompt = JudgePrompt(self._rubric, task, distinct, urls)
        if not ranked:
            scores = await self._ask(prompt)
        elif len(distinct) == 1:
            scores = [_TIED]
        else:
            scores = await self._rank(prompt)
        return [scores[distinct.index(attempt)] for attempt in completions]

    async def _rank(self, prompt: JudgePrompt) -> list[float]:
        """Average the rankings of two opposite orders, to offset the judge's position bias."""
        orders = (prompt, replace(prompt, attempts=prompt.attempts[::-1]))
        requests = [asyncio.create_task(self._ask(order)) for order in orders]
        try:
            forward, backward = await asyncio.gather(*requests)
        finally:
            for request in requests:
                request.cancel()
        # Rounded, since a tie that is off in the last digit would be scaled up to an advantage.
        return [round(fmean(pair), 12) for pair in zip(forward, reversed(backward), strict=True)]

    async def _ask(self, prompt: JudgePrompt) -> list[float]:
        async def once() -> list[float]:
            return prompt.scores(await self._complete(prompt))

        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type((JudgeUnavailable, UnreadableVerdict)),
            stop=tenacity.stop_after_attempt(self._retries + 1),
            wait=_seconds_before_retry,
            reraise=True,
        )
        try:
            return await retrying(once)
        except UnreadableVerdict as error:  # It quotes the reply.
            raise UnreadableVerdict(self._masked(str(error))) from None
        except (JudgeRefused, JudgeUnavailable) as error:
            # The traceback would show only covey's and tenacity's frames.
            raise error.with_traceback(None) from None

    async def _complete(self, prompt: JudgePrompt) -> str:
        """The text of the judge's reply to one request."""
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        # The reward's own time limit ends a slow reply.
        timeout = httpx.Timeout(None, connect=_SECONDS_TO_CONNECT)
        try:
            # A client belongs to one event loop, and a reward in process may be called on several.
            async with httpx.AsyncClient(
                auth=self._auth, verify=self._tls, timeout=timeout, trust_env=self._use_proxy
            ) as client:
                body = self._body | {"messages": prompt.messages()}
                response = await client.post(self._url, json=body, headers=headers)
        except httpx.TransportError as error:
            cause = str(error).rstrip(".") or type(error).__name__
            raise JudgeUnavailable(masked(f"{self._url} did not answer: {cause}.")) from None
        if not response.is_success:
            raise self._error(response, has_images=bool(prompt.images))
        try:
            choice = response.json()["choices"][0]
            content, finish = choice["message"].get("content") or "", choice.get("finish_reason")
        except (ValueError, LookupError, TypeError, AttributeError):
            raise JudgeUnavailable(f"no chat completion: {self._quoted(response)}") from None
        if finish == "length":  # A score of 10 may have been cut to 1.
            raise UnreadableVerdict(
                "the judge's reply was cut off. Raise its limit in the option `request`, as in "
                "request = { max_completion_tokens = 8192 }."
            )
        if isinstance(content, list):  # Some servers send reasoning and text as parts.
            return "".join(part.get("text", "") for part in content if part.get("type") == "text")
        return str(content)

    def _error(self, response: httpx.Response, *, has_images: bool) -> Exception:
        message = self._quoted(response)
        if response.is_server_error or response.status_code in _PASSING_STATUSES:
            wait = response.headers.get("Retry-After", "")
            return JudgeUnavailable(message, float(wait) if wait.isdecimal() else 0)
        if response.status_code in (401, 403):
            return JudgeRefused(f"{message} Name the key's variable in the option `api_key_env`.")
        if has_images:
            message += " If the judge cannot take images, set the option show_images = false."
        return JudgeRefused(message)

    def _quoted(self, response: httpx.Response) -> str:
        """A response on one line."""
        text = f"{self._url} answered {response.status_code}: {' '.join(response.text.split())}"
        return self._masked(text)[:400]

    def _masked(self, text: str) -> str:
        """The text without the key, which some servers repeat."""
        return masked(text, [self._key] if self._key else [])


def _seconds_before_retry(state: tenacity.RetryCallState) -> float:
    error = state.outcome.exception() if state.outcome else None
    if not isinstance(error, JudgeUnavailable):
        return 0
    return min(error.retry_after, _LONGEST_WAIT) + _BACKOFF(state)


def judge_calls(
    options: Mapping[str, Any], members: Sequence[Member], held_out: bool
) -> list[tuple[list[Member], RewardCall]]:
    """The calls that grade one group: one to rank it, or else one for each distinct attempt.

    Ranks have a mean of 0.5 however good the policy is, so an evaluation scores each attempt alone.
    """
    example, first = members[0]
    task = render_task(example, first.tools or example.tools)
    ranked = options.get("mode") == "rank" and len(members) > 1 and not held_out
    calls: dict[str, list[tuple[Member, str]]] = defaultdict(list)
    for member in members:
        attempt = render_attempt(*member, show_reasoning=options.get("show_reasoning", False))
        calls["" if ranked else attempt].append((member, attempt))
    made = []
    for graded in calls.values():
        some = [member for member, _ in graded]
        values = {"completions": [attempt for _, attempt in graded], "task": task, "ranked": ranked}
        if options.get("show_images", True):
            values["labelled_images"] = _labelled_images(some)
        made.append((some, RewardCall(values, len(some))))
    return made


def _labelled_images(members: Sequence[Member]) -> dict[str, Image]:
    """Each image in these episodes' prompts and conversations, once."""
    return {
        image_label(image): image
        for example, episode in members
        for messages in (example.messages, episode.messages, *episode.branch_messages)
        for image in images_in(messages)
    }


def check_options(options: Mapping[str, Any]) -> None:
    """Refuse options that are missing or have a bad value, and a key that is not set."""
    if missing := [name for name in ("url", "model", "rubric") if name not in options]:
        raise InputError(
            f"rewards: 'judge' needs the option {missing[0]!r}, as in {{ name = \"judge\", options "
            '= { url = "http://localhost:8000/v1", model = "NAME", rubric = "Is it polite?" } }. '
            "For a function of your own, write file.py:judge."
        )
    for name, value in options.items():
        if need := _requirement(name, value):
            # The value of `api_key_env` may be the key itself, by mistake.
            given = "" if name in ("api_key_env", "url") else f", not {brief(value)}"
            raise InputError(f"rewards: {name!r} of 'judge' must be {need}{given}.")
    if variable := options.get("api_key_env"):
        _api_key(variable)


def _requirement(name: str, value: Any) -> str | None:
    """What an option must be, if its value is not that."""
    is_text = isinstance(value, str) and bool(value.strip())
    if name == "url" and not (is_text and _is_http(value)):
        return "an address such as http://localhost:8000/v1"
    if name in ("model", "rubric") and not is_text:
        return "text that is not empty"
    if name == "mode" and value not in ("score", "rank"):
        return "'score' or 'rank'"
    if name in ("show_reasoning", "show_images") and not isinstance(value, bool):
        return "true or false"
    if name == "api_key_env" and not (value is None or is_text):
        return "the name of an environment variable"
    if name == "retries" and not (type(value) is int and 0 <= value <= 10):
        return "a whole number from 0 to 10"
    if name == "request" and not (
        isinstance(value, Mapping) and value.keys().isdisjoint({"model", "messages", "stream", "n"})
    ):
        return "a table of the request's fields besides model, messages, stream and n"
    return None


def _is_http(url: str) -> bool:
    try:
        parsed = httpx.URL(url)
    except httpx.InvalidURL:
        return False
    return parsed.scheme in ("http", "https") and bool(parsed.host)


def _api_key(variable: str) -> str:
    key = os.environ.get(variable, "").strip()
    if not re.fullmatch(r"[!-~]+", key):
        raise InputError(
            "rewards: the environment variable that 'api_key_env' of 'judge' names is not set, or "
            'holds no key. Export it, and give its name, as in api_key_env = "JUDGE_API_KEY".'
        )
    return key
