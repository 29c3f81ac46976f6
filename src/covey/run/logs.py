"""The run's JSON Lines logs: how they are written, read and rewound, and what their lines hold.

The logs are strict JSON, so a number that is not finite is written as null.
"""

import json
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from covey.errors import InputError
from covey.images import Image
from covey.replies import parts_of, split_reply, tool_calls_of
from covey.run import schema
from covey.run.image_store import ImageStore
from covey.runtime import files
from covey.types import Episode, Evaluation, Group

Line = dict[str, Any]


def encode(lines: Iterable[Mapping[str, Any]], link: Callable[[Image], str] = repr) -> bytes:
    """Lines as JSON Lines. What JSON cannot hold, such as an environment's object, becomes text.

    `link` gives the text for an image.
    """

    def as_text(value: Any) -> str:
        return link(value) if isinstance(value, Image) else str(value)

    texts = (json.dumps(plain(line), allow_nan=False, default=as_text) for line in lines)
    return "".join(f"{text}\n" for text in texts).encode()


def append(path: Path, lines: Iterable[Mapping[str, Any]], images: ImageStore) -> None:
    """Add lines to a log, and their images to the store."""
    content = encode(lines, partial(images.link, path))
    with files.naming(path), path.open("ab") as file:
        file.write(content)


def read(path: Path) -> list[Line]:
    """Read a log whose lines each have a `step`, ignoring what a crash left after the last one."""
    return [line for line, _ in _intact_lines(path)]


def parse(text: bytes) -> Line | None:
    """One line as a dict, or None if the line is damaged."""
    try:
        line = json.loads(text)
    except ValueError:
        return None
    return line if isinstance(line, dict) else None


def cut_after(path: Path, step: int, *, every_step: bool = False) -> None:
    """Truncate a log after this step. `every_step` means that the log must reach that step."""
    if not path.exists():
        return
    size = max((end for _, end in _intact_lines(path, step, step if every_step else 0)), default=0)
    with files.naming(path), path.open("r+b") as file:
        if size > file.seek(0, os.SEEK_END):
            file.write(b"\n")  # An editor has dropped it.
        file.truncate(size)


def _intact_lines(
    path: Path, until: float = math.inf, needed: int = 0
) -> Iterator[tuple[Line, int]]:
    """Yield each line up to step `until`, with the file offset of the line's end.

    A crash damages only a log's end. So damage is an error if an intact line follows it, or if the
    log does not reach the `needed` step.
    """
    end = damaged = reached = 0
    lines = path.read_bytes().split(b"\n") if path.exists() else []
    for number, text in enumerate(lines, 1):
        end += len(text) + 1
        if not text.strip():
            continue
        if (line := parse(text)) is None or not isinstance(line.get("step"), int):
            damaged = damaged or number
        elif line["step"] > until:
            break
        elif damaged:
            raise _damaged(path, damaged)
        else:
            reached = line["step"]
            yield line, end
    if damaged and reached < needed:
        raise _damaged(path, damaged)


def _damaged(path: Path, number: int) -> InputError:
    return InputError(f"{path}, line {number}: damaged. Mend or delete that line.")


def plain(value: Any) -> Any:
    """A value as JSON data: tensors and arrays become lists, and non-finite numbers None."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, Mapping):
        return {k if isinstance(k, str | int) else str(k): plain(v) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return [item if type(item) is int else plain(item) for item in value]
    return plain(value.tolist()) if hasattr(value, "tolist") else value


def step_file(folder: Path, step: int) -> Path:
    """A step's file in `rollouts/` or `evals/`."""
    return folder / f"step-{step:06d}.jsonl"


def step_files(folder: Path) -> dict[int, Path]:
    """The files in `rollouts/` or `evals/`, by step and in order."""
    return files.numbered(folder, "step", ".jsonl")


def comparison_key(evaluation: Line) -> str:
    """An evaluation's data and rewards as text. Only scores with the same key are comparable."""
    key = f"{evaluation.get('data')}: {', '.join(sorted(evaluation.get('rewards', ())))}"
    if scoring := evaluation.get("scoring"):
        key += f" ({scoring})"
    if version := evaluation.get("reward_version"):
        key += f" (version {version})"
    return key


def of_set(evaluation: Line, name: str) -> Line:
    """A line of evals.jsonl, as it would be if the named held-out set were the only one."""
    shared = {key: evaluation.get(key) for key in ("step", "scoring", "reward_version")}
    return {**shared, **evaluation["sets"][name]}


def rollout_lines(groups: Sequence[Group]) -> Iterator[Line]:
    """The lines of a step's file in `rollouts/`: one for each episode."""
    for index, group in enumerate(groups):
        # A prompt can be long, so only a group's first line has it.
        question = {"prompt": group.example.messages, "answer": group.example.answer}
        for member, episode in enumerate(group.episodes):
            spans = [schema.IMAGE_SPAN.dump(span) for span in episode.images]
            yield {
                "group": index,
                "example_id": group.example.id,
                **({} if member else question),
                "text": episode.text,
                **_reply_parts(episode),
                "finish": episode.finish,
                "reward": episode.reward,
                "rewards": episode.rewards,
                "advantage": episode.advantage,
                "version": episode.version,
                "injected": episode.injected,
                **_optional_fields(episode),
                "tokens": episode.tokens,
                "mask": episode.mask,
                **({"branch_starts": episode.branch_starts} if episode.branch_starts else {}),
                **({"image_spans": spans} if spans else {}),
                "logprobs": episode.logprobs,
                **_per_token_fields(episode),
            }


def save_completions(evaluation: Evaluation, file: Path, images: ImageStore | None = None) -> None:
    """Write an evaluation's completions, one to a line, in a form that `covey score` reads.

    Without a run's `images`, any images go in a folder beside the file.
    """
    images = images or ImageStore(file.with_name(f"{file.stem}-images"))
    lines = (
        {
            "id": group.example.id,
            **group.example.columns,
            **({"eval_set": name} if name else {}),
            "completion": episode.text,
            **_reply_parts(episode),
            "completion_ids": episode.completion_ids,
            "finish": episode.finish,
            "reward": episode.reward,
            "rewards": episode.rewards,
            **_optional_fields(episode),
            **_regrading_fields(episode),
        }
        for name, group in evaluation.all_groups()
        for episode in group.episodes
    )
    file.parent.mkdir(parents=True, exist_ok=True)
    content = encode(lines, partial(images.link, file))
    images.sync()
    files.write_file(file, content)


def _reply_parts(episode: Episode) -> Line:
    """The last reply's content, reasoning and tool calls, unless the reply is all content."""
    parts = parts_of(episode)
    # A reader would otherwise take text in the generic format for a call, though none was made.
    states_calls = bool(parts.tool_calls or split_reply(episode.text).tool_calls)
    if not (parts.reasoning or states_calls) and parts.content == episode.text:
        return {}
    return {
        "completion_content": parts.content,
        "completion_reasoning": parts.reasoning,
        "completion_reasoned_first": parts.reasoned_first,
        **({"completion_tool_calls": tool_calls_of(parts)} if states_calls else {}),
    }


def _optional_fields(episode: Episode) -> Line:
    """The fields that only an environment, an agent or a failure adds to a line."""
    fields = {
        "turns": [schema.TURN.dump(turn) for turn in episode.turns],
        "messages": episode.messages,
        "branch_messages": episode.branch_messages,
        "env_info": episode.env_info,
        "failure": episode.failure,
        "errors": episode.errors,
    }
    present = {name: value for name, value in fields.items() if value}
    return present | {"last_turn": episode.last_turn} if episode.branch_starts else present


def _regrading_fields(episode: Episode) -> Line:
    """What `covey score` needs besides, to show rewards a conversation as the run did."""
    fields = {"earlier_replies": episode.earlier_replies, "branch_order": episode.branch_order}
    return {name: value for name, value in fields.items() if value}


def _per_token_fields(episode: Episode) -> Line:
    fields = {
        "token_advantages": episode.token_advantages,
        "teacher_logprobs": episode.teacher_logprobs,
    }
    return {name: value for name, value in fields.items() if value is not None}
