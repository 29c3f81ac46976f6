"""Episodes as the lines of `rollouts/` and `evals/`."""

import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from covey.errors import InputError
from covey.replies import parts_of
from covey.run import schema
from covey.runtime import files
from covey.types import Episode, Evaluation, Group

# The run's JSON Lines files. They are strict JSON: a number that is not finite is null.


Line = dict[str, Any]


def encode(lines: Iterable[Mapping[str, Any]]) -> bytes:
    """What JSON cannot hold, such as an object from an environment, becomes text."""
    texts = (json.dumps(plain(line), allow_nan=False, default=str) for line in lines)
    return "".join(f"{text}\n" for text in texts).encode()


def append(path: Path, lines: Iterable[Mapping[str, Any]]) -> None:
    with files.naming(path), path.open("ab") as file:
        file.write(encode(lines))


def read(path: Path) -> list[Line]:
    """A log with a line for each step. A crash may have left anything after the last sound one."""
    return [line for line, _ in _sound(path)]


def parse(text: bytes) -> Line | None:
    """None if the line is damaged."""
    try:
        line = json.loads(text)
    except ValueError:
        return None
    return line if isinstance(line, dict) else None


def cut_after(path: Path, step: int, *, every_step: bool = False) -> None:
    """Keep the lines up to and including this step. A log of `every_step` had one for it."""
    if not path.exists():
        return
    size = max((end for _, end in _sound(path, step, step * every_step)), default=0)
    with files.naming(path), path.open("r+b") as file:
        if size > file.seek(0, os.SEEK_END):
            file.write(b"\n")  # An editor has dropped it.
        file.truncate(size)


def _sound(path: Path, until: float = math.inf, needed: int = 0) -> Iterator[tuple[Line, int]]:
    """Each line up to that step, and the offset after it.

    Damage before one of them, or before the `needed` step, is not from a crash, and is refused.
    """
    end = damaged = reached = 0
    for number, text in enumerate(path.read_bytes().split(b"\n") if path.exists() else [], 1):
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
    """Tensors and arrays become lists, and numbers that are not finite become None."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, Mapping):
        return {_key(name): plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [item if type(item) is int else plain(item) for item in value]
    return plain(value.tolist()) if hasattr(value, "tolist") else value


def _key(name: Any) -> Any:
    return name if isinstance(name, str | int) else str(name)


# Episodes as the lines of `rollouts/` and `evals/`.


def rollout_lines(groups: Sequence[Group]) -> Iterator[Line]:
    for index, group in enumerate(groups):
        # A prompt can be long, so only a group's first line has it.
        question = {"prompt": group.example.messages, "answer": group.example.answer}
        for member, episode in enumerate(group.episodes):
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
                **_where_present(episode),
                "tokens": episode.tokens,
                "mask": episode.mask,
                "logprobs": episode.logprobs,
                **_by_token(episode),
            }


def save_completions(evaluation: Evaluation, file: Path) -> None:
    """One line for each completion, in a form that `covey score` reads."""
    lines = (
        {
            "id": group.example.id,
            **group.example.columns,
            "completion": episode.text,
            **_reply_parts(episode),
            "completion_ids": episode.completion_ids,
            "finish": episode.finish,
            "reward": episode.reward,
            "rewards": episode.rewards,
            **_where_present(episode),
        }
        for group in evaluation.groups
        for episode in group.episodes
    )
    file.parent.mkdir(parents=True, exist_ok=True)
    files.write_file(file, encode(lines))


def _reply_parts(episode: Episode) -> Line:
    """The last reply's content and reasoning, unless the reply is all content."""
    parts = parts_of(episode)
    if not parts.reasoning and parts.content == episode.text:
        return {}
    return {
        "completion_content": parts.content,
        "completion_reasoning": parts.reasoning,
        "completion_reasoned_first": parts.reasoned_first,
    }


def _where_present(episode: Episode) -> Line:
    """What an environment or a failure adds to a line."""
    fields = {
        "turns": [schema.TURN.dump(turn) for turn in episode.turns],
        "messages": episode.messages,
        "env_info": episode.env_info,
        "failure": episode.failure,
        "errors": episode.errors,
    }
    return {name: value for name, value in fields.items() if value}


def _by_token(episode: Episode) -> Line:
    fields = {
        "token_advantages": episode.token_advantages,
        "teacher_logprobs": episode.teacher_logprobs,
    }
    return {name: value for name, value in fields.items() if value is not None}
