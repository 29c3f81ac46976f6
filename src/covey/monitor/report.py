"""Write `report.html`: one file with the page, its chart library and the runs' data.

The page's HTML, CSS and JavaScript are in `page/`.
"""

import base64
import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from datetime import datetime
from functools import cache
from hashlib import sha256
from importlib.resources import files
from importlib.util import find_spec
from itertools import takewhile
from pathlib import Path
from string import Template
from typing import Any

from covey.errors import InputError
from covey.images import images_in, text_of
from covey.monitor.curves import curves, evaluations, evenly_spaced
from covey.monitor.diagnosis import RunHistory, read_groups, shareable_settings
from covey.monitor.replicates import Replicates, find_replicates
from covey.monitor.symptoms import StepWindow
from covey.monitor.thumbnails import thumbnails
from covey.replies import REASONING_KEYS
from covey.run import logs
from covey.run.logs import Line
from covey.runtime.credentials import masked, secrets_in
from covey.runtime.files import replace_unsynced
from covey.types import Message, branch_spans

_MAX_STEPS, _MAX_GROUPS = 12, 16
_MAX_TEXT, _MAX_STEP_TEXT = 4_000, 150_000
"""Characters of one text, and of a step's groups."""
_SCRIPTS = ("dom.js", "charts.js", "groups.js", "main.js")


def write(histories: Sequence[RunHistory], path: Path) -> dict[str, Any]:
    """Write the report of one run, or the comparison of several. Returns the page's data."""
    data = _page_data(histories)
    replace_unsynced(path, render(data).encode())  # `covey report` and the run may write at once.
    return data


def _page_data(histories: Sequence[RunHistory]) -> dict[str, Any]:
    runs = _by_name(histories)
    found = find_replicates(runs)
    return {
        "written": f"{datetime.now().astimezone():%Y-%m-%d %H:%M %Z}",
        "runs": [run_data(run, name) for each in found for name, run in each.runs.items()],
        "averages": [_average(each) for each in found if len(each.runs) > 1],
        "notes": [note for each in found for note in (*each.notes, *_caveats(each))],
    }


def render(data: dict[str, Any]) -> str:
    text = json.dumps(logs.plain(data), separators=(",", ":"), allow_nan=False)
    library, script = _plotly(), "\n".join(map(_asset, _SCRIPTS))
    return Template(_asset("page.html")).substitute(
        # The browser runs these two scripts and no other, whatever the data holds.
        allowed=" ".join(map(_csp_hash, (library, script))),
        style=_asset("style.css"),
        data=text.replace("<", "\\u003c"),
        library=library,
        script=script,
    )


def run_data(history: RunHistory, name: str) -> dict[str, Any]:
    """What the page shows of one run, as plain data whose size does not grow with the run."""
    everything = StepWindow(history.metrics)
    phases = ("step", "sample", "reward", "learn", "sync")
    return {
        "name": name,
        "step": history.step,
        "stages": [stage.first_step for stage in history.stages],
        "settings": shareable_settings(history.record),
        "engine": {key: history.record.get("engine", {}).get(key) for key in ("device", "dtype")},
        "findings": [
            asdict(occurrence.finding)
            | {"first": occurrence.first, "last": occurrence.last, "holds": occurrence.holds}
            for occurrence in history.occurrences()
        ],
        "curves": curves([history]),
        "evaluations": evaluations([history]),
        "seconds": {phase: everything.total(f"time/{phase}") for phase in phases},
        "tokens": {kind: everything.total(f"tokens/{kind}") for kind in ("sampled", "trained")},
        "rollouts": _rollouts(history),
    }


def _average(replicates: Replicates) -> dict[str, Any]:
    """What the page shows of the mean of several seeds, in the same form as of one run."""
    runs = list(replicates.runs.values())
    return {
        "name": replicates.name,
        "members": list(replicates.runs),
        "same_hardware": not replicates.hardware_differences,
        "step": min(run.step for run in runs),
        "stages": [stage.first_step for stage in runs[0].stages],
        "curves": curves(runs),
        "evaluations": evaluations(runs),
    }


def _caveats(replicates: Replicates) -> Iterator[str]:
    """What a reader must know of a mean that is not simply of whole, like runs."""
    name, runs = replicates.name, replicates.runs
    shortest = min(runs, key=lambda name: runs[name].step)
    if any(run.step > runs[shortest].step for run in runs.values()):
        yield f"The mean of {name} ends at step {runs[shortest].step:,}, where {shortest} does."
    evaluated = [{line["step"] for line in run.evaluations} for run in runs.values()]
    if left_out := set.union(*evaluated) - set.intersection(*evaluated):
        yield (
            f"The held-out mean of {name} leaves out steps that only some of its runs evaluated, "
            f"the last of them step {max(left_out):,}."
        )
    if keys := replicates.hardware_differences:
        yield f"The runs of {name} also differ in {', '.join(keys)}, so times are not averaged."
    if libraries := replicates.version_differences:
        yield f"The runs of {name} used different versions of {', '.join(libraries)}."


def _rollouts(history: RunHistory) -> list[dict[str, Any]]:
    """A sample of groups from evenly spaced steps."""
    shown = []
    secrets = secrets_in(history.record)  # An older run may have stored some.
    for step in evenly_spaced(history.rollout_steps(), _MAX_STEPS):
        groups, size = [], 0
        for lines in read_groups(history.folder, step)[:_MAX_GROUPS]:
            groups.append(_group(lines, secrets))
            if (size := size + len(str(groups[-1]))) > _MAX_STEP_TEXT:
                break
        if groups:
            images = thumbnails(_image_links(groups), history.folder.images)
            shown.append({"step": step, "groups": groups, "thumbnails": images})
    return shown


def _image_links(groups: Sequence[dict[str, Any]]) -> list[str]:
    """The images in the groups that are shown: first the prompts', then the episodes'."""
    episodes = (episode for group in groups for episode in group["episodes"])
    conversations = [group["prompt"] for group in groups]
    conversations += [branch["turns"] for episode in episodes for branch in episode["branches"]]
    return [link for messages in conversations for _, _, *links in messages for link in links]


def _group(lines: list[Line], secrets: set[str]) -> dict[str, Any]:
    first = lines[0]
    prompt = first.get("prompt")
    return {
        "id": first.get("example_id"),
        "prompt": _messages(prompt),
        "answer": first.get("answer") and _clipped(first["answer"]),
        "episodes": [_episode(line, prompt, secrets) for line in lines],
    }


def _episode(line: Line, prompt: Any, secrets: set[str]) -> dict[str, Any]:
    errors = (f"{name}: {error}" for name, error in line.get("errors", {}).items())
    failure = line.get("failure") or "; ".join(errors)
    return {key: line.get(key) for key in ("reward", "rewards", "advantage", "finish")} | {
        "injected": line.get("injected", False),
        "failure": _clipped(masked(failure, secrets)) or None,
        "branches": list(_branches(line, prompt)),
    }


def _branches(line: Line, prompt: Any) -> Iterator[dict[str, Any]]:
    """Each branch of an episode: its trained tokens, and the messages that are new in it.

    It leaves out the first `shared` messages, which are those of the branch at the index `parent`,
    or with no parent, the group's prompt.
    """
    conversations = line.get("branch_messages") or [line.get("messages") or []]
    mask = line.get("mask", [])
    spans = branch_spans(line.get("branch_starts", ()), len(mask))
    for index, (messages, span) in enumerate(zip(conversations, spans, strict=False)):
        has_prompt = isinstance(prompt, list) and messages[: len(prompt)] == prompt
        parent, shared = None, len(prompt) if has_prompt else 0
        for other, earlier in enumerate(conversations[:index]):
            # The last reply was sampled in this branch, even if another has the same words.
            if (common := _common_length(messages[:-1], earlier)) > shared:
                parent, shared = other, common
        turns = _messages(messages[shared:] or line.get("text"), len(conversations))
        yield {"tokens": sum(mask[span]), "parent": parent, "shared": shared, "turns": turns}


def _common_length(first: Sequence[Message], second: Sequence[Message]) -> int:
    return sum(takewhile(bool, (a == b for a, b in zip(first, second, strict=False))))


def _messages(value: list[Message] | str | None, branches: int = 1) -> list[list[str]]:
    """Each message as its role, its text and any images' paths. Plain text has no role.

    An episode's `branches` share the room of one conversation.
    """
    if not isinstance(value, list):
        return [] if value is None else [["", _clipped(value)]]
    limit = max(2 * _MAX_TEXT // max(len(value) * branches, 2), 200)
    return [
        [str(each.get("role", "")), _clipped(_message_text(each), limit), *_links(each)]
        for each in value
    ]


def _links(message: Message) -> list[str]:
    """In a log, an image is its path."""
    return [str(link) for link in images_in([message])]


def _message_text(message: Message) -> str:
    """A message's reasoning, content and tool calls. An agent's reply has them apart."""
    if _links(message):
        message = message | {"content": text_of(message["content"])}
    parts = (message.get(key) for key in (*REASONING_KEYS, "content", "tool_calls"))
    return "\n".join(
        part if isinstance(part, str) else json.dumps(part, ensure_ascii=False)
        for part in parts
        if part
    )


def _clipped(value: object, limit: int = _MAX_TEXT) -> str:
    text, half = "" if value is None else str(value), limit // 2
    if len(text) <= limit:
        return text
    return f"{text[:half]}\n[{len(text) - 2 * half:,} characters left out]\n{text[-half:]}"


def _by_name(histories: Sequence[RunHistory]) -> dict[str, RunHistory]:
    """Each run once, by its folder's name with as many parents as it takes to tell them apart."""
    runs = {(history.folder.path.resolve(), history.step): history for history in histories}
    paths = [path for path, _ in runs]
    depth = 1
    while len({path.parts[-depth:] for path in paths}) < len(set(paths)):
        depth += 1
    return {
        "/".join(path.parts[-depth:]) + (f"@{step}" if paths.count(path) > 1 else ""): history
        for (path, step), history in runs.items()
    }


def _asset(name: str) -> str:
    return (files("covey.monitor") / "page" / name).read_text(encoding="utf-8")


@cache
def _plotly() -> str:
    """Plotly's JavaScript, found without the slow import of its package."""
    if (spec := find_spec("plotly")) is None or spec.origin is None:
        raise InputError("The report needs plotly. Run: pip install plotly")
    return (Path(spec.origin).parent / "package_data" / "plotly.min.js").read_text(encoding="utf-8")


@cache
def _csp_hash(script: str) -> str:
    """The entry that allows this script in a Content-Security-Policy."""
    return f"'sha256-{base64.b64encode(sha256(script.encode()).digest()).decode()}'"
