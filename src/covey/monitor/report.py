"""`report.html`: the page, its chart library and the runs' data, in one file."""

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
from covey.monitor.diagnosis import History, Line, groups, settings_of
from covey.monitor.symptoms import Window
from covey.run import logs
from covey.run.credentials import secrets_in
from covey.runtime.masking import masked
from covey.types import Metrics

# What the report shows of one run, as plain data whose size does not grow with the run.


T = TypeVar("T")

_POINTS = 500
_DRAWN_APART = {"step", "eval/reward", "eval/teacher_kl"}
_STEPS, _GROUPS = 12, 16
_TEXT, _STEP_TEXT = 4_000, 150_000
"""Characters of one text, and of a step's groups."""


def digest(history: History, name: str) -> dict[str, Any]:
    everything = Window(history.metrics)
    phases = ("step", "sample", "reward", "learn", "sync")
    return {
        "name": name,
        "step": history.step,
        "stages": [setup.first_step for setup in history.setups],
        "settings": settings_of(history.record),
        "engine": {key: history.record.get("engine", {}).get(key) for key in ("device", "dtype")},
        "findings": [
            asdict(case.finding) | {"first": case.first, "last": case.last, "holds": case.holds}
            for case in history.cases()
        ],
        "curves": _curves(history.metrics),
        "evaluations": [
            {key: line.get(key) for key in ("step", "reward", "interval", "teacher_kl", "failed")}
            | {"yardstick": logs.comparison_key(line)}
            for line in _spread(history.evaluations, _POINTS)
        ],
        "seconds": {phase: everything.total(f"time/{phase}") for phase in phases},
        "tokens": {kind: everything.total(f"tokens/{kind}") for kind in ("sampled", "trained")},
        "rollouts": _rollouts(history),
    }


def _curves(metrics: Sequence[Metrics]) -> dict[str, Any]:
    """A long run's points are each the mean of several steps; or the largest, for a maximum."""
    size = math.ceil(len(metrics) / _POINTS) or 1
    windows = [Window(metrics[start : start + size]) for start in range(0, len(metrics), size)]
    values = {}
    for key in sorted({key for line in metrics for key in line} - _DRAWN_APART):
        pool: Callable[[list[float]], float] = max if key.endswith("max") else fmean
        with suppress(TypeError, ValueError):  # It is no number.
            pooled = [pool(own) if (own := window.values(key)) else None for window in windows]
            if any(value is not None for value in pooled):
                values[key] = [value and float(f"{value:.5g}") for value in pooled]
    return {"per": size, "steps": [w.lines[-1]["step"] for w in windows], "values": values}


def _rollouts(history: History) -> list[dict[str, Any]]:
    shown = []
    secrets = secrets_in(history.record)  # An older run may have stored some.
    for step in _spread(history.rollout_steps(), _STEPS):
        own, size = [], 0
        for lines in groups(history.folder, step)[:_GROUPS]:
            own.append(_group(lines, secrets))
            if (size := size + len(str(own[-1]))) > _STEP_TEXT:
                break
        shown += [{"step": step, "groups": own}] if own else []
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
    """Each one's role and text."""
    if not isinstance(value, list):
        return [] if value is None else [["", _clipped(value)]]
    limit = max(2 * _TEXT // max(len(value), 2), 200)
    return [
        [str(each.get("role", "")), _clipped(each.get("content") or each.get("tool_calls"), limit)]
        for each in value
    ]


def _clipped(value: object, limit: int = _TEXT) -> str:
    text, half = "" if value is None else str(value), limit // 2
    if len(text) <= limit:
        return text
    return f"{text[:half]}\n[{len(text) - 2 * half:,} characters left out]\n{text[-half:]}"


def _spread(items: Sequence[T], count: int) -> Sequence[T]:
    """At most `count` of them, evenly spaced from the first to the last."""
    if len(items) <= count:
        return items
    return [items[round(index * (len(items) - 1) / (count - 1))] for index in range(count)]


# `report.html`: the page, its chart library and the runs' data, in one file.


NAME = "report.html"

_SCRIPTS = ("dom.js", "charts.js", "groups.js", "main.js")


def write(histories: Sequence[History], path: Path) -> None:
    content = render(histories).encode()
    # Not `disk.write_file`: `covey report` and the run itself may both be at it.
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def render(histories: Sequence[History]) -> str:
    data = {
        "written": f"{datetime.now().astimezone():%Y-%m-%d %H:%M %Z}",
        "runs": [digest(h, name) for h, name in zip(histories, _names(histories), strict=True)],
    }
    text = json.dumps(logs.plain(data), separators=(",", ":"), allow_nan=False)
    library, script = _plotly(), "\n".join(map(_asset, _SCRIPTS))
    return Template(_asset("page.html")).substitute(
        # The browser runs these two scripts and no other, whatever the data holds.
        allowed=" ".join(map(_hash, (library, script))),
        style=_asset("style.css"),
        data=text.replace("<", "\\u003c"),
        library=library,
        script=script,
    )


def _names(histories: Sequence[History]) -> list[str]:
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
    """Only its JavaScript is needed, so the package is not imported."""
    if (spec := find_spec("plotly")) is None or spec.origin is None:
        raise InputError("The report needs plotly. Run: pip install plotly")
    return (Path(spec.origin).parent / "package_data" / "plotly.min.js").read_text(encoding="utf-8")


def _hash(script: str) -> str:
    return f"'sha256-{base64.b64encode(sha256(script.encode()).digest()).decode()}'"
