"""Write `report.html`: one file with the page, its chart library and the runs' data.

The page's HTML, CSS and JavaScript are in `page/`.
"""

import base64
import json
import math
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict
from datetime import datetime
from hashlib import sha256
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean
from string import Template
from typing import Any, TypeVar

from covey.errors import InputError
from covey.monitor.diagnosis import RunHistory, read_groups, shareable_settings
from covey.monitor.symptoms import StepWindow
from covey.run import logs
from covey.run.logs import Line
from covey.runtime.credentials import masked, secrets_in
from covey.types import Metrics

T = TypeVar("T")

_MAX_POINTS = 500
_NOT_CURVES = {"step", "eval/reward", "eval/teacher_kl"}
_MAX_STEPS, _MAX_GROUPS = 12, 16
_MAX_TEXT, _MAX_STEP_TEXT = 4_000, 150_000
"""Characters of one text, and of a step's groups."""
_SCRIPTS = ("dom.js", "charts.js", "groups.js", "main.js")


def write(histories: Sequence[RunHistory], path: Path) -> None:
    """Write the report of one run, or the comparison of several."""
    content = render(histories).encode()
    # Not `files.write_file`: `covey report` and the run may both be writing at once.
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def render(histories: Sequence[RunHistory]) -> str:
    data = {
        "written": f"{datetime.now().astimezone():%Y-%m-%d %H:%M %Z}",
        "runs": [run_data(h, name) for h, name in zip(histories, _names(histories), strict=True)],
    }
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
        "curves": _curves(history.metrics),
        "evaluations": [
            {key: line.get(key) for key in ("step", "reward", "interval", "teacher_kl", "failed")}
            | {"comparison_key": logs.comparison_key(line)}
            for line in _evenly_spaced(history.evaluations, _MAX_POINTS)
        ],
        "seconds": {phase: everything.total(f"time/{phase}") for phase in phases},
        "tokens": {kind: everything.total(f"tokens/{kind}") for kind in ("sampled", "trained")},
        "rollouts": _rollouts(history),
    }


def _curves(metrics: Sequence[Metrics]) -> dict[str, Any]:
    """Each metric's points. In a long run a point is the mean, or maximum, of several steps."""
    size = math.ceil(len(metrics) / _MAX_POINTS) or 1
    windows = [StepWindow(metrics[start : start + size]) for start in range(0, len(metrics), size)]
    values = {}
    for key in sorted({key for line in metrics for key in line} - _NOT_CURVES):
        pool: Callable[[list[float]], float] = max if key.endswith("max") else fmean
        with suppress(TypeError, ValueError):  # It is no number.
            pooled = [pool(found) if (found := w.values(key)) else None for w in windows]
            if any(value is not None for value in pooled):
                values[key] = [value and float(f"{value:.5g}") for value in pooled]
    return {"per": size, "steps": [w.lines[-1]["step"] for w in windows], "values": values}


def _rollouts(history: RunHistory) -> list[dict[str, Any]]:
    """A sample of groups from evenly spaced steps."""
    shown = []
    secrets = secrets_in(history.record)  # An older run may have stored some.
    for step in _evenly_spaced(history.rollout_steps(), _MAX_STEPS):
        groups, size = [], 0
        for lines in read_groups(history.folder, step)[:_MAX_GROUPS]:
            groups.append(_group(lines, secrets))
            if (size := size + len(str(groups[-1]))) > _MAX_STEP_TEXT:
                break
        if groups:
            shown.append({"step": step, "groups": groups})
    return shown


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
    messages = line.get("messages") or []
    if isinstance(prompt, list) and messages[: len(prompt)] == prompt:
        messages = messages[len(prompt) :]
    errors = (f"{name}: {error}" for name, error in line.get("errors", {}).items())
    failure = line.get("failure") or "; ".join(errors)
    return {key: line.get(key) for key in ("reward", "rewards", "advantage", "finish")} | {
        "injected": line.get("injected", False),
        "failure": _clipped(masked(failure, secrets)) or None,
        "tokens": sum(line.get("mask", ())),
        "turns": _messages(messages or line.get("text")),
    }


def _messages(value: list[dict[str, Any]] | str | None) -> list[list[str]]:
    """The role and text of each message. Plain text counts as one message with no role."""
    if not isinstance(value, list):
        return [] if value is None else [["", _clipped(value)]]
    limit = max(2 * _MAX_TEXT // max(len(value), 2), 200)
    return [
        [str(each.get("role", "")), _clipped(each.get("content") or each.get("tool_calls"), limit)]
        for each in value
    ]


def _clipped(value: object, limit: int = _MAX_TEXT) -> str:
    text, half = "" if value is None else str(value), limit // 2
    if len(text) <= limit:
        return text
    return f"{text[:half]}\n[{len(text) - 2 * half:,} characters left out]\n{text[-half:]}"


def _evenly_spaced(items: Sequence[T], count: int) -> Sequence[T]:
    """At most `count` items, evenly spaced from the first to the last."""
    if len(items) <= count:
        return items
    return [items[round(index * (len(items) - 1) / (count - 1))] for index in range(count)]


def _names(histories: Sequence[RunHistory]) -> list[str]:
    """The folders' names, with as many of their parents as it takes to tell them apart."""
    paths = [history.folder.path.resolve() for history in histories]
    depth = 1
    while len({path.parts[-depth:] for path in paths}) < len(set(paths)):
        depth += 1
    return [
        "/".join(path.parts[-depth:]) + (f"@{history.step}" if paths.count(path) > 1 else "")
        for path, history in zip(paths, histories, strict=True)
    ]


def _asset(name: str) -> str:
    return (files("covey.monitor") / "page" / name).read_text(encoding="utf-8")


def _plotly() -> str:
    """Plotly's JavaScript, found without the slow import of its package."""
    if (spec := find_spec("plotly")) is None or spec.origin is None:
        raise InputError("The report needs plotly. Run: pip install plotly")
    return (Path(spec.origin).parent / "package_data" / "plotly.min.js").read_text(encoding="utf-8")


def _csp_hash(script: str) -> str:
    """The entry that allows this script in a Content-Security-Policy."""
    return f"'sha256-{base64.b64encode(sha256(script.encode()).digest()).decode()}'"
