"""The names under which a run folder stores each kind of record and its fields.

Those names belong to the folder's format, so they never change. To rename a class or a field in
Python, change only the attribute here. A field that is added needs a default, for older files.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from covey.types import Episode, ImageSpan, ReplyParts, TopK, Turn


class Schema(NamedTuple):
    """The mapping between one Python class and its stored form."""

    tag: str
    """The name of this kind of record in a file."""
    kind: type
    attributes: Mapping[str, str]
    """For each key in a file, the attribute that holds its value."""

    def dump(self, record: Any) -> dict[str, Any]:
        return {key: getattr(record, attribute) for key, attribute in self.attributes.items()}

    def load(self, stored: Mapping[str, Any]) -> Any:
        """Build a record. Keys that a later version added are ignored."""
        known = self.attributes.keys() & stored.keys()
        return self.kind(**{self.attributes[key]: stored[key] for key in known})


EPISODE = Schema(
    "Episode",
    Episode,
    {
        "tokens": "tokens",
        "mask": "mask",
        "logprobs": "logprobs",
        "entropy": "entropy",
        "head": "head",
        "text": "text",
        "finish": "finish",
        "version": "version",
        "rewards": "rewards",
        "reward": "reward",
        "old_logprobs": "old_logprobs",
        "old_untruncated": "old_untruncated",
        "reference_logprobs": "reference_logprobs",
        "advantage": "advantage",
        "token_advantages": "token_advantages",
        "teacher_logprobs": "teacher_logprobs",
        "routes": "routes",
        "turns": "turns",
        "messages": "messages",
        "tools": "tools",
        "env_info": "env_info",
        "failure": "failure",
        "errors": "errors",
        "skipped": "skipped",
        "parts": "parts",
        "earlier_replies": "earlier_replies",
        "branch_starts": "branch_starts",
        "branch_messages": "branch_messages",
        "branch_order": "branch_order",
        "first_request": "first_request",
        "last_turn": "last_turn",
        "images": "images",
    },
)
IMAGE_SPAN = Schema("ImageSpan", ImageSpan, {"image": "image", "start": "start", "end": "end"})
TOP_K = Schema("Head", TopK, {"ids": "ids", "logprobs": "logprobs", "complete": "complete"})
TURN = Schema(
    "Turn", Turn, {"sampled": "sampled", "reward": "reward", "finish": "finish", "done": "done"}
)
REPLY_PARTS = Schema(
    "ReplyParts",
    ReplyParts,
    {
        "content": "content",
        "reasoning": "reasoning",
        "tool_calls": "tool_calls",
        "reasoned_first": "reasoned_first",
    },
)
