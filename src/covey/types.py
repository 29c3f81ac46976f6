"""The values that pass between the stages of a training step. All their tensors are on the CPU.

A step takes `Example`s from the data and samples a `Group` of `Episode`s for each. Later stages
fill in each episode's rewards, log-probabilities and advantage. The terms:

- The policy is the model being trained. A sampler generates from it, and a learner updates it.
- An episode is one attempt at an example: a single reply, or a conversation with an environment.
- A branch is one whole token sequence of an episode: a context, and the replies sampled in it. An
  episode has one, unless an agent rewrote its history or made requests in parallel.
- A group is the episodes of one example in one step. Advantages compare the episodes in a group.
- A flat group is a group whose rewards are all equal, so that comparing them teaches nothing.
- The top-k head is the sampler's k likeliest tokens at a position, with their log-probabilities.
- A version names a set of weights by the number of steps that have trained it. The starting model
  is version 0.
- Untruncated log-probabilities have the temperature applied, but no top-k, top-p or penalty.

In tensor shapes, n is the number of tokens that are trained on: the ones in the loss mask.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Literal

from covey.images import ImageSpan as ImageSpan

if TYPE_CHECKING:
    from torch import Tensor

Message = dict[str, Any]
"""A chat message, with a `role` and a `content`: text, or a list of parts if it has an image."""
Finish = Literal["stop", "length"]
"""Why a reply ended: at an end token or a stop string, or at the limit on its length."""
Metrics = dict[str, Any]

NO_TOKEN = -1
"""The id in an unused slot of `TopK.ids` or of targets. Its log-probability is -inf."""


def branch_spans(branch_starts: Sequence[int], length: int) -> list[slice]:
    """The slice of each branch in `length` tokens, given `Episode.branch_starts`."""
    return [slice(start, end) for start, end in pairwise([0, *branch_starts, length])]


@dataclass(frozen=True, slots=True)
class Example:
    """One row of data: a prompt, and what is needed to grade replies to it."""

    id: str
    messages: list[Message]
    """The prompt. If the last message is the assistant's, the model continues that message."""
    answer: str | None = None
    """The gold answer, which rewards compare a reply with."""
    response: str | None = None
    """The reference response: a whole worked reply, for supervised training."""
    columns: Mapping[str, Any] = field(default_factory=dict)
    """The whole row, under the column names that the data gave it."""
    source: str = ""
    """Where the row came from, for messages: `train.jsonl, line 12`."""
    chosen: Mapping[str, str] = field(default_factory=dict)
    """The column that `data.columns` names for each role, as in `{"answer": "solution"}`."""
    tools: Sequence[dict[str, Any]] = ()
    """The schemas in the row's `tools` column, which the chat template shows to the model."""
    response_message: Message | None = None
    """The reference response as a whole message, if the row gave it reasoning or tool calls.

    `response` is then the message's content, which may be empty.
    """


@dataclass(frozen=True)
class Step:
    """What an environment's `step` returns for one reply."""

    messages: list[Message] = field(default_factory=list)
    """The new messages that the policy sees next."""
    reward: float = 0.0
    done: bool = False
    info: dict[str, Any] = field(default_factory=dict)
    """Any details for reward functions, which receive them as `env_info`."""


@dataclass(frozen=True)
class Sampling:
    """The sampling parameters, which turn logits into the distribution that is sampled.

    A temperature of 0 is greedy. The defaults leave the model's distribution unchanged.
    """

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    repetition_penalty: float = 1.0

    @property
    def truncates(self) -> bool:
        """Whether top-k or top-p removes tokens from the distribution."""
        return self.top_k > 0 or self.top_p < 1

    @property
    def reshapes(self) -> bool:
        """Whether anything besides the temperature changes the model's distribution."""
        return self.truncates or self.repetition_penalty != 1


@dataclass(frozen=True)
class TopK:
    """The top-k head: the sampler's k likeliest tokens at each of n positions, likeliest first."""

    ids: Tensor
    """[n, k] int64."""
    logprobs: Tensor
    """[n, k] float32, not renormalised."""
    complete: Tensor
    """[n] bool: whether the head holds every token that top-k and top-p left to sample from."""


@dataclass(frozen=True)
class Request:
    """A request to a sampler for one completion.

    The same request to the same weights gives the same tokens.
    """

    prompt: tuple[int, ...]
    seed: int
    max_tokens: int
    version: int
    """The version of the weights to sample from."""
    sampling: Sampling = Sampling()
    stop: tuple[str, ...] = ()
    """Strings that end the completion."""
    top_logprobs: int = 0
    """The k of the top-k head to record at each position, or 0 for no head."""
    shared_prefix_len: int = 0
    """After an episode's first turn, the length of its first prompt, which its group may share."""
    max_episode_tokens: int = 0
    """If more turns may follow, the most tokens that the episode can gain after its first prompt.

    A sampler may then keep this request's KV cache for the next turn's request. Otherwise it is 0.
    """
    routes: bool = False
    """Whether to record the experts that a mixture-of-experts model routes each token to."""
    end_tokens: frozenset[int] | None = None
    """End tokens in place of the model's. Only `covey serve` sets them, on the built-in sampler."""
    images: tuple[ImageSpan, ...] = ()
    """The images in `prompt`, in order."""


@dataclass(frozen=True)
class Completion:
    """A sampler's result for one `Request`: n sampled tokens, including any end token."""

    tokens: list[int]
    logprobs: Tensor
    """[n] float32, under the distribution that was sampled, after truncation and penalties."""
    entropy: Tensor | None
    """[n] float32: the entropy of that distribution. None if the sampler cannot report it."""
    head: TopK | None
    finish: Finish
    version: int
    routes: Tensor | None = None
    """[prompt + n - 1, routed layers, experts per token] int16 expert ids, if requested."""


@dataclass(frozen=True)
class ReplyParts:
    """One reply, split into content, reasoning and tool calls by the model's format."""

    content: str
    """What the model says to the user. Empty if its reasoning never closed."""
    reasoning: str = ""
    tool_calls: list[Any] = field(default_factory=list)
    """Each call, usually `{"name", "arguments"}`.

    A malformed call is None where it should have been JSON, and its text in any other format.
    """
    reasoned_first: bool = False
    """Whether the reply began with reasoning, closed it, and opened no more."""


@dataclass(frozen=True)
class Turn:
    """The record of one reply in an episode with an environment or an agent."""

    sampled: int
    """How many of the episode's trained tokens belong to this reply."""
    reward: float | None
    """The environment's reward for this reply. An agent's is on the last turn, if it gave one."""
    finish: Finish = "stop"
    done: bool = False
    """Whether the environment ended the episode here, as opposed to a limit on turns or tokens."""


@dataclass
class TrlRollout:
    """What TRL's reward functions get of an episode whose environment was written for TRL."""

    environment: Any
    """The live instance that played the episode. None after `release`."""
    completion: list[Message]
    """The replies and the tools' results, with each reply's tool calls under `tool_calls`."""
    on_release: Callable[[], None] | None

    def release(self) -> None:
        """Let the instance play another episode, since no reward will read it any more."""
        if self.on_release:
            self.on_release()
        self.environment = self.on_release = None


@dataclass
class Episode:
    """One attempt at an example: a single reply, or a conversation with an environment.

    Generation creates the episode. Grading and the later stages fill in its rewards, the learner's
    and teachers' log-probabilities, and its advantage.
    """

    tokens: list[int]
    """The ids of the prompt and of everything after it, exactly as they were sampled.

    If the episode has several branches, they follow one another, each from its own first token.
    """
    mask: list[int]
    """The `loss_mask`: 1 at each of the n tokens that are trained on, and 0 elsewhere."""
    logprobs: Tensor | None
    """[n] from the sampler. None for a reference response, which was not sampled."""
    entropy: Tensor | None
    """[n] of the sampled distribution, if the sampler reports it."""
    head: TopK | None
    """The top-k head at each trained token, if one was requested."""
    text: str
    """The text of the last reply."""
    finish: Finish
    version: int
    """The version of the weights that sampled the episode."""
    rewards: dict[str, float | None] = field(default_factory=dict)
    """Each reward's score by name, before weighting. None where a reward does not apply."""
    reward: float | None = None
    """The weighted sum of `rewards`. None if no reward scored the episode."""
    old_logprobs: Tensor | None = None
    """[n] from the learner, before the step's first update."""
    old_untruncated: Tensor | None = None
    """[n] `old_logprobs`, but untruncated."""
    reference_logprobs: Tensor | None = None
    """[n] from the frozen starting model, untruncated."""
    advantage: float | None = None
    """How much better the episode did than its baseline. None if it is left out of the loss."""
    token_advantages: Tensor | None = None
    """[n] in place of `advantage`, if per-turn rewards or a teacher make the tokens differ."""
    teacher_logprobs: Tensor | None = None
    """[n] from the teacher, untruncated. NaN where the teacher could not read what came before."""
    routes: Tensor | None = None
    """Expert ids as in `Completion.routes`, for every token before a branch's last trained one."""
    turns: list[Turn] = field(default_factory=list)
    """One record for each reply. Empty without an environment or an agent."""
    messages: list[Message] = field(default_factory=list)
    """The whole conversation as text, for rewards and people. Empty without an environment."""
    tools: list[dict[str, Any]] = field(default_factory=list)
    """The schemas of the tools that the policy was offered."""
    env_info: dict[str, Any] = field(default_factory=dict)
    """The `info` of all the environment's steps, merged."""
    failure: str | None = None
    """Why the environment or a tool failed and ended the episode, which may have no tokens."""
    errors: dict[str, str] = field(default_factory=dict)
    """For each reward that raised, crashed or timed out, the cause."""
    skipped: bool = False
    """Whether the episode failed and `on_error = "skip"` leaves it unscored."""
    parts: ReplyParts | None = None
    """The last reply's reasoning, content and tool calls. None if no tokenizer has parsed it."""
    earlier_replies: list[Message] = field(default_factory=list)
    """In an environment, each reply before the last, with its reasoning and tool calls apart.

    `messages` has only their text, which cannot be parsed without the tokenizer and the prompt.
    """
    branch_starts: list[int] = field(default_factory=list)
    """The index in `tokens` at which each branch after the first begins.

    A branch sees no other. It repeats any tokens that it shares with one, and each sampled token
    is in the loss mask of exactly one branch.
    """
    branch_messages: list[list[Message]] = field(default_factory=list)
    """Each branch's whole conversation, if there are several. `messages` is the last reply's."""
    branch_order: list[int] = field(default_factory=list)
    """The indices of `branch_messages`, in the order in which the branches began."""
    first_request: list[Message] = field(default_factory=list)
    """The messages that an agent first sent, which it may have dropped from `messages` since."""
    last_turn: int = -1
    """The index in `turns` of the last reply, which may be in any branch."""
    trl: TrlRollout | None = None
    """Set if the environment was written for TRL. It serves the rewards, and is never stored."""
    images: tuple[ImageSpan, ...] = ()
    """The images in `tokens`, in order. Each branch has spans of its own."""

    @property
    def env_reward(self) -> float | None:
        """The sum of the environment's rewards, or the agent's reward. None if there is none."""
        given = [turn.reward for turn in self.turns if turn.reward is not None]
        return sum(given) if given else None

    @property
    def opening(self) -> list[Message]:
        """The messages before the policy's first reply, if there is an environment or an agent."""
        if self.first_request:
            return self.first_request
        # The prompt may hold worked examples with assistant messages, so this counts from the end.
        said = [index for index, each in enumerate(self.messages) if each["role"] == "assistant"]
        return self.messages[: said[-len(self.turns) :][0]] if said else self.messages

    @property
    def unfinished(self) -> bool:
        """Whether a limit on turns or tokens ended the episode, not its environment or agent."""
        return bool(self.turns) and not (self.turns[-1].done or self.failure)

    @property
    def branches(self) -> list[slice]:
        """The slice of `tokens` and `mask` that each branch takes."""
        return branch_spans(self.branch_starts, len(self.tokens))

    @property
    def failed(self) -> bool:
        """Whether a reward, the environment or a tool failed for this episode."""
        return bool(self.failure or self.errors)

    @property
    def trainable(self) -> bool:
        """Whether the episode may be in the loss.

        An episode whose environment failed may be, if it has a sampled reply and is not skipped.
        """
        return not self.failure or (any(self.mask) and not self.injected and not self.skipped)

    @property
    def has_gradient(self) -> bool:
        """Whether any of the episode's advantages is not zero."""
        if self.token_advantages is None:
            return bool(self.advantage)
        return bool(self.token_advantages.any())

    @property
    def injected(self) -> bool:
        """Whether this is the row's reference response, and not a sample from the policy."""
        return self.logprobs is None

    @property
    def start_logprobs(self) -> Tensor | None:
        """[n] under the step's starting policy: the learner's untruncated, else the sampler's."""
        return self.logprobs if self.old_untruncated is None else self.old_untruncated

    @property
    def completion_ids(self) -> list[int]:
        """The ids of the n tokens that are trained on."""
        return [token for token, trained in zip(self.tokens, self.mask, strict=True) if trained]


@dataclass
class Group:
    """The episodes of one example in one step, which advantages compare with each other."""

    example: Example
    episodes: list[Episode]


@dataclass(frozen=True)
class Evaluation:
    """The policy's result on held-out data after `step` steps."""

    step: int
    reward: float | None
    """The mean reward over the examples."""
    rewards: dict[str, float | None]
    """Each reward's mean score by name, before weighting."""
    groups: list[Group]
    interval: tuple[float, float] | None = None
    """The 95% confidence interval of `reward`."""
    pass_at: dict[int, float] = field(default_factory=dict)
    """pass@k for each k: the chance that at least one of k samples is right."""
    by: dict[str, dict[str, Any]] = field(default_factory=dict)
    """For each value of the column `eval.by`: its `reward`, `interval` and number of `examples`."""
    teacher_kl: float | None = None
    """KL(policy, teacher) per token, on completions sampled at the rollouts' temperature."""
    sets: dict[str, Evaluation] = field(default_factory=dict)
    """The result on each of `data.eval_sets`. The other fields are those of `data.eval`."""
    pooled: bool = False
    """Whether there is no `data.eval`, so that the other fields are of all `sets` together."""

    def all_groups(self) -> list[tuple[str | None, Group]]:
        """Every group once, each with the name of its set, or None for `data.eval`."""
        named = [(name, group) for name, each in self.sets.items() for group in each.groups]
        return [*((None, group) for group in self.groups if not self.pooled), *named]

    @property
    def unscored(self) -> int:
        """How many episodes have no reward, and so are left out of the mean."""
        episodes = (episode for group in self.groups for episode in group.episodes)
        return sum(episode.reward is None for episode in episodes) if self.rewards else 0

    @property
    def failed(self) -> int:
        """For how many episodes a reward, the environment or a tool failed."""
        return sum(episode.failed for group in self.groups for episode in group.episodes)

    def figures(self) -> dict[str, Any]:
        """The results as a dict that JSON can hold, without the episodes."""
        figures: dict[str, Any] = {
            "reward": self.reward,
            "examples": len(self.groups),
            "unscored": self.unscored,
            "failed": self.failed,
            "rewards": self.rewards,
            "interval": self.interval and list(self.interval),
        }
        figures |= {f"pass@{k}": chance for k, chance in self.pass_at.items()}
        if self.teacher_kl is not None:
            figures["teacher_kl"] = self.teacher_kl
        if self.by:
            figures["by"] = self.by
        if self.sets:
            figures["sets"] = {name: each.figures() for name, each in self.sets.items()}
        return figures


@dataclass(frozen=True)
class TrainSequence:
    """A learner's input for one episode: its tokens, and the ids whose logprobs are wanted."""

    tokens: Sequence[int]
    mask: Sequence[int]
    """The `loss_mask`, as in `Episode.mask`."""
    targets: Tensor
    """[n, k] int64 ids at each trained position. Column 0 is the token that is there."""
    sampling: Sampling = Sampling()
    complete: Tensor | None = None
    """[n] bool: whether the targets are all that truncation kept, to be renormalised over."""
    routes: Tensor | None = None
    """The experts that the sampler chose, which the learner uses in place of its router's."""
    branch_starts: Sequence[int] = ()
    """As in `Episode.branch_starts`."""
    images: tuple[ImageSpan, ...] = ()
    """As in `Episode.images`."""

    @property
    def branches(self) -> list[slice]:
        """The slice of `tokens` and `mask` that each branch takes."""
        return branch_spans(self.branch_starts, len(self.tokens))


@dataclass(frozen=True)
class Logprobs:
    """A learner's output for one `TrainSequence`, in float32."""

    logprobs: Tensor
    """[n, k] of the targets, under the sequence's `sampling`."""
    untruncated: Tensor
    """[n] of column 0, with the temperature but no truncation or penalty."""


@dataclass(frozen=True)
class Weights:
    """A snapshot of the trained tensors, which weight sync sends from a learner to a sampler.

    Nothing ever writes to a snapshot.
    """

    version: int
    tensors: Mapping[str, Tensor]
    """By parameter name: the LoRA matrices, or all the weights in full fine-tuning."""
    merged: Mapping[str, Tensor] = field(default_factory=dict)
    """By layer, the frozen weights that `lora.merge` has changed."""
