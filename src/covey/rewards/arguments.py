"""What a reward function can ask for, by the names of its parameters."""

from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from covey.data.columns import candidates
from covey.data.examples import gold, is_chat
from covey.data.messages import has_prompt
from covey.replies import parts_of, with_reply
from covey.types import Episode, Example, Group, Message


def row_values(example: Example) -> dict[str, Any]:
    """The row's columns, and its gold answer as `answer` whatever that column is called."""
    return {**_answer(example), **example.columns}


def example_values(example: Example) -> dict[str, Any]:
    """The same, but `answer` is the gold answer even if a column has that name."""
    return {**example.columns, **_answer(example)}


def for_episode(
    example: Example, episode: Episode, max_tokens: int, *, verl: bool = False
) -> dict[str, Any]:
    """The values for a function that grades one episode."""
    return {
        "env_info": {},
        **example_values(example),
        "completion": episode.text,
        **_reply_parts(episode),
        "completion_ids": _reply_ids(episode),
        "prompt": question(_prompt(example, episode)),
        "messages": _conversation(example, episode),
        "finish": episode.finish,
        "max_tokens": max_tokens,
        **(_verl_values(example, episode) if verl else {}),
        **_from_environment(episode),
    }


def for_batch(
    groups: Sequence[Group],
    columns: Sequence[str],
    step: int,
    steps: int,
    *,
    swift: bool,
    verl: bool = False,
) -> dict[str, Any]:
    """A list for each name, with None where a row lacks one of `columns`."""
    row_of = _swift_row if swift else _verl_row if verl else _trl_row
    rows = [row_of(group.example, episode) for group in groups for episode in group.episodes]
    names = dict.fromkeys([*columns, *(name for row in rows for name in row)])
    # TRL keeps these two columns back.
    lists = {n: [row.get(n) for row in rows] for n in names if n not in ("prompt", "completion")}
    return lists | {"trainer_state": SimpleNamespace(global_step=step, max_steps=steps)}


def _trl_row(example: Example, episode: Episode) -> dict[str, Any]:
    chat, prompt = is_chat(example), _prompt(example, episode)
    return {
        "messages": _conversation(example, episode),
        **row_values(example),
        "prompts": prompt if chat else question(prompt),
        "completions": [_reply(episode)] if chat else episode.text,
        **_reply_parts(episode),
        "completion_ids": _reply_ids(episode),
        **_from_environment(episode),
    }


def _swift_row(example: Example, episode: Episode) -> dict[str, Any]:
    return _trl_row(example, episode) | {
        "completions": episode.text,
        "messages": _conversation(example, episode),
        "response_token_ids": _reply_ids(episode),
        "finish_reason": episode.finish,
        "is_truncated": episode.finish == "length",
    }


def _verl_row(example: Example, episode: Episode) -> dict[str, Any]:
    """verl's batch manager has the plurals of its usual names."""
    plurals = {f"{name}s": value for name, value in _verl_values(example, episode).items()}
    return _trl_row(example, episode) | plurals


def _verl_values(example: Example, episode: Episode) -> dict[str, Any]:
    source, extra = example.columns.get("data_source"), example.columns.get("extra_info")
    return {
        "data_source": "" if source is None else source,
        "solution_str": episode.text,
        "ground_truth": _ground_truth(example),
        "extra_info": {} if extra is None else extra,
    }


def _ground_truth(example: Example) -> Any:
    """The gold answer with the type that the data gave it."""
    for value in candidates(example.columns, "answer", example.chosen).values():
        return value
    # A blank one is no candidate, but verl passes it on.
    nested = example.columns.get("reward_model")
    return (nested if isinstance(nested, Mapping) else example.columns).get("ground_truth")


def _reply_parts(episode: Episode) -> dict[str, Any]:
    parts = parts_of(episode)
    return {
        "completion_content": parts.content,
        "completion_reasoning": parts.reasoning,
        "completion_reasoned_first": parts.reasoned_first,
    }


def _answer(example: Example) -> dict[str, Any]:
    return {} if example.answer is None else {"answer": gold(example)}


def question(messages: Sequence[Message]) -> str:
    asked = [message for message in messages if message["role"] == "user"] or messages
    return asked[-1]["content"] if asked else ""


def _from_environment(episode: Episode) -> dict[str, Any]:
    if not episode.turns:
        return {}
    total = sum(turn.reward for turn in episode.turns)
    return {"messages": episode.messages, "env_info": episode.env_info, "env_reward": total}


def _prompt(example: Example, episode: Episode) -> list[Message]:
    """The row's, or if it has none, the environment's opening."""
    if has_prompt(example.messages) or not episode.turns:
        return example.messages
    return episode.messages[: first_reply(episode)]


def first_reply(episode: Episode) -> int:
    """Its place among the messages. An opening may hold worked examples, so count from the end."""
    said = [index for index, each in enumerate(episode.messages) if each["role"] == "assistant"]
    return said[-len(episode.turns)]


def _conversation(example: Example, episode: Episode) -> list[Message]:
    return episode.messages or with_reply(example.messages, episode.text)


def _reply_ids(episode: Episode) -> list[int]:
    """Of the last reply, as its text is, so that they compare with `max_tokens`."""
    ids = episode.completion_ids
    return ids[len(ids) - episode.turns[-1].sampled :] if episode.turns else ids


def _reply(episode: Episode) -> Message:
    return {"role": "assistant", "content": episode.text}
