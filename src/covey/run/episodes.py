"""Episodes as the lines of `rollouts/` and `evals/`."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from covey.replies import parts_of
from covey.run import disk, logs, schema
from covey.types import Episode, Evaluation, Group


def rollout_lines(groups: Sequence[Group]) -> Iterator[logs.Line]:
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
    disk.write_file(file, logs.encode(lines))


def _reply_parts(episode: Episode) -> logs.Line:
    """The last reply's content and reasoning, unless the reply is all content."""
    parts = parts_of(episode)
    if not parts.reasoning and parts.content == episode.text:
        return {}
    return {
        "completion_content": parts.content,
        "completion_reasoning": parts.reasoning,
        "completion_reasoned_first": parts.reasoned_first,
    }


def _where_present(episode: Episode) -> logs.Line:
    """What an environment or a failure adds to a line."""
    fields = {
        "turns": [schema.TURN.dump(turn) for turn in episode.turns],
        "messages": episode.messages,
        "env_info": episode.env_info,
        "failure": episode.failure,
        "errors": episode.errors,
    }
    return {name: value for name, value in fields.items() if value}


def _by_token(episode: Episode) -> logs.Line:
    fields = {
        "token_advantages": episode.token_advantages,
        "teacher_logprobs": episode.teacher_logprobs,
    }
    return {name: value for name, value in fields.items() if value is not None}
