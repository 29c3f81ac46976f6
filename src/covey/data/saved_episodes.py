"""Read back an environment's or agent's episode from a line that an evaluation saved.

Such a line has the row's columns and the episode's fields side by side. Its `messages` is the whole
conversation, and must not be taken for the row's prompt.
"""

from collections.abc import Mapping
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from pydantic import BaseModel, ValidationError

from covey.data.messages import as_messages
from covey.data.rows import BadRow, Row
from covey.errors import InputError
from covey.types import Episode, Example, Message, Turn

CONVERSATION = "episode_messages"
"""The column that `set_conversation_aside` moves a line's `messages` to.

The messages of any branches come first in it, so that their images are read too.
"""
_ALWAYS_SAVED = {"completion", "finish", "rewards"}


class _SavedFields(BaseModel):
    turns: list[Turn]
    env_info: dict[str, Any] = {}
    last_turn: int = -1
    earlier_replies: list[Message] = []
    branch_messages: list[list[Message]] = []
    branch_order: list[int] = []


def set_conversation_aside(row: Row) -> Row:
    """The row, with a saved episode's `messages` under a name that plays no role."""
    if not (isinstance(row.columns, Mapping) and _is_saved_episode(row.columns)):
        return row
    columns = dict(row.columns)
    messages, branches = columns.pop("messages"), columns.get("branch_messages")
    if isinstance(branches, list) and all(isinstance(each, list) for each in [*branches, messages]):
        messages = list(chain(*branches, messages))
    columns[CONVERSATION] = messages
    return row._replace(columns=columns)


def restore_turns(example: Example, episode: Episode) -> Episode:
    """The episode with any turns, conversations, `env_info` and failure that its line has saved."""
    columns = {name: value for name, value in example.columns.items() if value is not None}
    if columns.keys() >= _ALWAYS_SAVED and columns.get("failure"):
        episode = replace(episode, failure=str(columns["failure"]))
    if CONVERSATION not in columns or "turns" not in columns:
        return episode
    try:
        saved = _SavedFields.model_validate(columns)
        unread = iter(as_messages(columns[CONVERSATION]))
        if saved.earlier_replies:
            as_messages(saved.earlier_replies)  # Only to check them: it drops null arguments.
    except ValidationError as error:
        first = error.errors()[0]
        cause = f"{'.'.join(map(str, first['loc']))}: {first['msg']}."
    except BadRow as error:
        cause = f"messages: {error}"
    else:
        saved.branch_messages = [list(islice(unread, len(each))) for each in saved.branch_messages]
        messages = list(unread)
        has_reply = any(message["role"] == "assistant" for message in messages)
        if not (has_reply and -1 <= saved.last_turn < len(saved.turns)):
            cause = "its last reply is missing from turns or messages."
        elif sorted(saved.branch_order) not in ([], list(range(len(saved.branch_messages)))):
            cause = "branch_order does not list each of branch_messages once."
        else:
            return replace(episode, messages=messages, **dict(saved))
    raise InputError(f"{example.source}: the saved episode is damaged: {cause}")


def _is_saved_episode(columns: Mapping[str, Any]) -> bool:
    if not {"messages", *_ALWAYS_SAVED} <= columns.keys():
        return False
    match columns.get("turns"):
        case [{"sampled": _}, *_]:
            return True
    return bool(columns.get("failure"))  # It broke off before its first reply.
