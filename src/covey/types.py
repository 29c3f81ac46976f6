"""The values that pass between the stages of the loop. Their tensors live on the CPU."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from torch import Tensor

Message = dict[str, Any]
Finish = Literal["stop", "length"]
Metrics = dict[str, Any]

NO_TOKEN = -1
"""The id in an empty slot of a head or of targets. Its log-probability is -inf."""


@dataclass(frozen=True, slots=True)
class Example:
    """One row of data."""

    id: str
    messages: list[Message]
    """The prompt. If the last message is the assistant's, the model continues that message."""
    answer: str | None = None
    response: str | None = None
    """A reference response, as opposed to the gold `answer` that rewards compare with."""
    columns: Mapping[str, Any] = field(default_factory=dict)
    """The whole row, under its own names."""
    source: str = ""
    """Where the row came from, for messages: `train.jsonl, line 12`."""
    chosen: Mapping[str, str] = field(default_factory=dict)
    """By role, the columns that `data.columns` named for this row."""
    tools: Sequence[dict[str, Any]] = ()
    """The schemas in the row's `tools` column, which the chat template shows to the model."""
    response_message: Message | None = None
    """The reference response as a whole message, if the row gave it reasoning or tool calls.
    `response` is then its content, which may be empty."""


@dataclass(frozen=True)
class Step:
    """An environment's answer to one reply."""

    messages: list[Message] = field(default_factory=list)
    """What the policy sees next."""
    reward: float = 0.0
    done: bool = False
    info: dict[str, Any] = field(default_factory=dict)
    """Reaches reward functions as `env_info`."""


@dataclass(frozen=True)
class Sampling:
    """How logits become the distribution that is sampled. A temperature of 0 is greedy."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    repetition_penalty: float = 1.0

    @property
    def truncates(self) -> bool:
        return self.top_k > 0 or self.top_p < 1

    @property
    def reshapes(self) -> bool:
        """Whether anything besides the temperature changes the model's distribution."""
        return self.truncates or self.repetition_penalty != 1


@dataclass(frozen=True)
class TopK:
    """The sampler's k likeliest tokens at each of n positions, likeliest first."""

    ids: Tensor
    """[n, k] int64."""
    logprobs: Tensor
    """[n, k] float32, not renormalised."""
    complete: Tensor
    """[n] bool: truncation left no token outside the head."""


@dataclass(frozen=True)
class Request:
    """One completion to sample. The same request to the same weights gives the same tokens."""

    prompt: tuple[int, ...]
    seed: int
    max_tokens: int
    version: int
    sampling: Sampling = Sampling()
    stop: tuple[str, ...] = ()
    head_size: int = 0
    shared_prefix_len: int = 0
    """In a later turn, how many of the prompt's tokens were the first turn's prompt."""
    max_episode_tokens: int = 0
    """If turns may follow, the most tokens that the episode can gain after its first prompt. A
    sampler may then keep its cache for a request whose prompt continues this one's tokens."""
    routes: bool = False
    """Record each token's experts."""
    end_tokens: frozenset[int] | None = None
    """In place of the model's own. Only `covey serve` sets it, for the built-in sampler."""


@dataclass(frozen=True)
class Completion:
    """The n ids that were sampled for a request, end token included."""

    tokens: list[int]
    logprobs: Tensor
    """[n] float32, under the distribution really sampled."""
    entropy: Tensor | None
    """[n] float32, of that distribution. None from a sampler that cannot tell."""
    head: TopK | None
    finish: Finish
    version: int
    routes: Tensor | None = None
    """[prompt + n - 1, routed layers, experts per token] int16, if they were asked for."""


@dataclass(frozen=True)
class ReplyParts:
    """One reply, split as the model's own format marks its parts."""

    content: str
    """What the model says to the user. Empty if its reasoning never closed."""
    reasoning: str = ""
    tool_calls: list[Any] = field(default_factory=list)
    """Each as the model wrote it, usually `{"name", "arguments"}`. None for one that is no JSON."""
    reasoned_first: bool = False
    """Whether the reply began with reasoning, closed it, and opened no more."""


@dataclass(frozen=True)
class Turn:
    """One reply in an environment."""

    sampled: int
    """How many of the episode's masked tokens are this turn's."""
    reward: float
    finish: Finish = "stop"
    done: bool = False
    """The environment ended the episode here, as opposed to a limit."""


@dataclass
class Episode:
    """One attempt at an example. Later stages fill in the fields that have defaults."""

    tokens: list[int]
    """The prompt and everything after it."""
    mask: list[int]
    """1 at each of the n tokens that are trained on."""
    logprobs: Tensor | None
    """[n] from the sampler. None for a reference response, which nobody sampled."""
    entropy: Tensor | None
    head: TopK | None
    text: str
    finish: Finish
    version: int
    """How many steps the sampling weights had finished."""
    rewards: dict[str, float | None] = field(default_factory=dict)
    """By name, before weighting. None where a reward does not apply."""
    reward: float | None = None
    """The weighted sum. None if unscored."""
    old_logprobs: Tensor | None = None
    """[n] from the learner, before the step's first update."""
    old_untruncated: Tensor | None = None
    """The same, with no truncation or penalty."""
    reference_logprobs: Tensor | None = None
    """[n] from the frozen starting model, untruncated."""
    advantage: float | None = None
    """None if the episode is not in the loss."""
    token_advantages: Tensor | None = None
    """[n] in place of `advantage`, where tokens differ: by turn, or by a teacher's opinion."""
    teacher_logprobs: Tensor | None = None
    """[n] untruncated. NaN where the teacher could not read what came before."""
    routes: Tensor | None = None
    """As a completion's, for every token before the last masked one."""
    turns: list[Turn] = field(default_factory=list)
    """Empty without an environment."""
    messages: list[Message] = field(default_factory=list)
    """The whole conversation in an environment, for rewards and people."""
    tools: list[dict[str, Any]] = field(default_factory=list)
    """The schemas of those that were offered."""
    env_info: dict[str, Any] = field(default_factory=dict)
    failure: str | None = None
    """Why the environment or a tool broke off. The episode may then have no tokens."""
    errors: dict[str, str] = field(default_factory=dict)
    """By reward, why its call raised, crashed or ran out of time."""
    skipped: bool = False
    """The episode failed, and `on_error = "skip"` leaves it unscored."""
    parts: ReplyParts | None = None
    """The last reply's reasoning, content and tool calls. None if no tokenizer has parsed it."""

    @property
    def failed(self) -> bool:
        return bool(self.failure or self.errors)

    @property
    def trainable(self) -> bool:
        """False if the environment failed before any reply, on a reference, or under "skip"."""
        return not self.failure or (any(self.mask) and not self.injected and not self.skipped)

    @property
    def has_gradient(self) -> bool:
        if self.token_advantages is None:
            return bool(self.advantage)
        return bool(self.token_advantages.any())

    @property
    def injected(self) -> bool:
        return self.logprobs is None

    @property
    def start_logprobs(self) -> Tensor | None:
        """[n] untruncated, of the policy that the step began with."""
        return self.logprobs if self.old_untruncated is None else self.old_untruncated

    @property
    def completion_ids(self) -> list[int]:
        return [token for token, trained in zip(self.tokens, self.mask, strict=True) if trained]


@dataclass
class Group:
    """The episodes of one example in one step."""

    example: Example
    episodes: list[Episode]


@dataclass(frozen=True)
class Evaluation:
    """The policy's result on held-out data after `step` steps."""

    step: int
    reward: float | None
    rewards: dict[str, float | None]
    groups: list[Group]
    interval: tuple[float, float] | None = None
    """The 95% confidence interval of `reward`."""
    pass_at: dict[int, float] = field(default_factory=dict)
    """By k, the chance that one of k samples is right."""
    by: dict[str, dict[str, Any]] = field(default_factory=dict)
    """For each value of a column, its `reward`, `interval` and number of `examples`."""
    teacher_kl: float | None = None
    """Per token, on completions sampled at the rollouts' temperature."""

    @property
    def unscored(self) -> int:
        """Completions that have no reward, and are left out of the mean."""
        episodes = (episode for group in self.groups for episode in group.episodes)
        return sum(episode.reward is None for episode in episodes) if self.rewards else 0

    @property
    def failed(self) -> int:
        """Completions for which a reward, the environment or a tool failed."""
        return sum(episode.failed for group in self.groups for episode in group.episodes)

    def figures(self) -> dict[str, Any]:
        """As plain JSON."""
        figures = {
            "reward": self.reward,
            "examples": len(self.groups),
            "unscored": self.unscored,
            "failed": self.failed,
            "rewards": self.rewards,
            "interval": self.interval and list(self.interval),
        }
        figures |= {f"pass@{k}": chance for k, chance in self.pass_at.items()}
        figures |= {} if self.teacher_kl is None else {"teacher_kl": self.teacher_kl}
        return figures | ({"by": self.by} if self.by else {})


@dataclass(frozen=True)
class TrainSequence:
    """What a learner is asked about one episode: k targets at each of its n masked tokens."""

    tokens: Sequence[int]
    mask: Sequence[int]
    targets: Tensor
    """[n, k] int64. Column 0 is the token itself."""
    sampling: Sampling = Sampling()
    complete: Tensor | None = None
    """[n] bool: the targets are the sampler's whole kept set, so renormalise over them."""
    routes: Tensor | None = None
    """The experts that the sampler chose, to be used in place of the learner's own."""


@dataclass(frozen=True)
class Logprobs:
    """A learner's answer to a trace, in float32."""

    logprobs: Tensor
    """[n, k] of the targets, under the trace's `sampling`."""
    untruncated: Tensor
    """[n] of column 0, with the temperature but no truncation or penalty."""


@dataclass(frozen=True)
class Weights:
    """A snapshot of the trained tensors, by parameter name. Nothing ever writes to it."""

    version: int
    tensors: Mapping[str, Tensor]
    merged: Mapping[str, Tensor] = field(default_factory=dict)
    """By layer, the frozen weights that `lora.merge` has changed."""
