"""Split a reply into its reasoning and its content. Imports no tokenizer."""

from covey.types import Episode, ReplyParts


def parts_of(episode: Episode) -> ReplyParts:
    """The parts of an episode's last reply."""
    return episode.parts or split_reply(episode.text)


def split_reply(text: str) -> ReplyParts:
    """The parts of a reply whose model and prompt are unknown."""
    before, closed, after = text.rpartition("</think>")
    content, reopened, unclosed = after.partition("<think>")
    if not (closed or reopened):
        return ReplyParts(text)
    first = before.lstrip().startswith("<think>") and text.count("think>") == 2
    reasoning = before.replace("<think>", "") + unclosed
    return ReplyParts("" if reopened else content.strip(), reasoning.strip(), [], first)
