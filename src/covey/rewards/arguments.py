"""The arguments of a reward function: which it asks for, and their values for an episode.

A reward gets what its parameters name. The names also show whose convention it follows: covey's
(one `completion`), TRL's (a list of `completions`), ms-swift's (a class) or verl's
(`solution_str`). `RewardSignature` reads the names, and `for_episode` and `for_batch` make the
values.
"""

import inspect
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any, NoReturn

from covey.data.examples import gold, is_chat
from covey.data.image_columns import column_images
from covey.data.messages import has_prompt
from covey.data.rows import USUAL_NAMES, candidates
from covey.errors import InputError, suggest
from covey.images import Image, as_image, images_in, text_of
from covey.replies import parsed_messages, parts_of, tool_calls_of, with_reply
from covey.runtime.plugins import Parameters
from covey.types import Episode, Example, Message

_ENV_NAMES = {"env_info", "env_reward"}
_PART_NAMES = {
    "completion_content",
    "completion_reasoning",
    "completion_reasoned_first",
    "completion_tool_calls",
}
_SHARED_NAMES = {"completion_ids", "messages", "parsed_messages", *_PART_NAMES, *_ENV_NAMES}
_EPISODE_NAMES = {"completion", "prompt", "finish", "max_tokens", *_SHARED_NAMES}
_BATCH_NAMES = {"completions", "prompts", "environments", *_SHARED_NAMES}
_TRAINER_NAMES = {"trainer_state", "log_metric", "log_extra"}
_SWIFT_NAMES = {"response_token_ids", "finish_reason", "is_truncated"}
_REPLY_NAMES = {
    "completion",
    "completions",
    "environments",
    "finish",
    *_SHARED_NAMES,
    *_SWIFT_NAMES,
}
_COVEY_NAMES = _EPISODE_NAMES | _BATCH_NAMES | _TRAINER_NAMES | _SWIFT_NAMES

_VERL_NAMES = {"data_source", "solution_str", "ground_truth", "extra_info"}
_VERL_BATCH_NAMES = {f"{name}s" for name in _VERL_NAMES}
# Some of verl's graders for one data set have these in place of `solution_str`.
_VERL_REPLY_ALIASES = {"model_output", "predict_str"}


class RewardSignature:
    """How to call a reward function, or a class's `__call__`, going by its parameters' names."""

    def __init__(self, name: str, target: Callable[..., Any], options: Mapping[str, Any]) -> None:
        self._name = name
        self.is_class = inspect.isclass(target)
        function = _call_method(target) if self.is_class else target
        self.parameters = _parameters_of(function, name)
        self._positional_defaults = {
            key: parameter.default
            for key, parameter in inspect.signature(function).parameters.items()
            if parameter.kind is parameter.POSITIONAL_ONLY
        }
        _check_options(name, target, options)
        self._options = {} if self.is_class else dict(options)
        self.is_async = _is_async(function)
        self.verl = _is_verl(self.parameters.names)
        # TRL takes instances but no classes, so a class is ms-swift's.
        self.swift = not self.verl and (self.is_class or _is_orm(type(target)))
        self._aliases = self._reply_aliases()
        """Maps a parameter that takes the reply under an unusual name to the usual name."""
        self.batched = self._is_batched()
        """Whether one call grades a list of episodes, and not just one."""
        is_trl = self.batched and not (self.verl or self.swift)
        self.takes_environments = is_trl and self.parameters.accepts("environments")
        """Whether the function may read the instances of an environment written for TRL."""

    def check(self, columns: Collection[str], place: str) -> None:
        """Refuse a function that cannot see the reply, or that requires a value that is missing.

        `columns` are those of all the rows, and `place` is the first row's source, for the message.
        """
        gets_reply = self.parameters.takes_all or self.verl or self._aliases
        if not gets_reply and _REPLY_NAMES.isdisjoint(self.parameters.names):
            raise InputError(
                f"The reward {self._name!r} takes ({', '.join(self.parameters.names)}), so it "
                "never sees the model's reply. Name the parameter for the reply "
                f"`{'completions' if self.batched else 'completion'}`."
            )
        known = self._supplied(columns)
        for name in self.parameters.required:
            if name not in known and name not in self._options:
                raise InputError(
                    f"{place}: the reward {self._name!r} takes {name!r}, but this data has no such "
                    f"column. Add it, or rename the parameter. {suggest(name, known)}"
                )

    def wanted(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Select the values that the function takes."""
        return {name: value for name, value in values.items() if self._takes(name)}

    def bind(self, values: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """The positional and keyword arguments for one call."""
        keywords = self.wanted(values) | self._options
        for alias, usual in self._aliases.items():
            keywords[alias] = keywords.pop(usual)
        if "environments" in self.parameters.required and "environments" not in keywords:
            raise InputError(
                f"The reward {self._name!r} takes `environments`, which only an env that was "
                "written for TRL gives. Others report to a reward through `env_info`."
            )
        for name in self.parameters.required:
            keywords.setdefault(name, None)  # Only other rows have this column.
        positional = [keywords.pop(*each) for each in self._positional_defaults.items()]
        return positional, keywords

    def _reply_aliases(self) -> dict[str, str]:
        """Find a parameter that takes the reply under another name, as verl and ms-swift allow."""
        if self.verl and "solution_str" not in self.parameters.names:
            return dict.fromkeys(
                _VERL_REPLY_ALIASES.intersection(self.parameters.names), "solution_str"
            )
        if self.swift and {"completion", "completions"}.isdisjoint(self.parameters.names):
            # ms-swift passes the completions by position.
            first = next(iter(self.parameters.names), "completions")
            if first not in {*_COVEY_NAMES, *USUAL_NAMES["answer"]}:
                return {first: "completions"}
        return {}

    def _is_batched(self) -> bool:
        if self.verl:
            return "solution_strs" in self.parameters.names
        names = {*self.parameters.names, *self._aliases.values()}
        if "completions" in names:
            return True
        if "completion" in names:
            return False
        # A function for TRL need not name the completions, but then it needs **kwargs.
        if "prompts" in names or "environments" in names:
            return True
        return self.parameters.takes_all and _PART_NAMES.isdisjoint(names)

    def _supplied(self, columns: Collection[str]) -> set[str]:
        """The names that have a value, given the data's columns."""
        if self.batched:
            names = {*columns, *_BATCH_NAMES, *_TRAINER_NAMES} - {"prompt", "completion"}
            if self.swift:
                names |= _SWIFT_NAMES
        else:
            names = {*columns, *_EPISODE_NAMES}
        if self.verl:
            has_gold = any(name in columns for name in USUAL_NAMES["answer"])
            names |= self._verl_names - (set() if has_gold else {"ground_truth", "ground_truths"})
        return {*names, *self._aliases, "images"}

    def _takes(self, name: str) -> bool:
        if name in self._aliases.values():
            return True
        if not self.verl or name in self._verl_names:
            return self.parameters.accepts(name)
        # verl passes nothing else, so **kwargs may be handed on to a stricter function, and a
        # default such as `score=1.0` must not give way to a column of that name.
        is_ours = name in _REPLY_NAMES or name == "images"
        return name in (self.parameters.names if is_ours else self.parameters.required)

    @property
    def _verl_names(self) -> set[str]:
        return _VERL_BATCH_NAMES if self.batched else _VERL_NAMES


def _is_verl(names: Collection[str]) -> bool:
    if "completion" in names or "completions" in names:
        return False
    has_alias = "ground_truth" in names and not _VERL_REPLY_ALIASES.isdisjoint(names)
    return "solution_str" in names or "solution_strs" in names or has_alias


def _call_method(cls: Any) -> Callable[..., Any]:
    """A class's `__call__` without `self`, to read its signature before there is an instance."""
    bound = isinstance(inspect.getattr_static(cls, "__call__"), staticmethod | classmethod)
    return cls.__call__ if bound else partial(cls.__call__, None)


def _is_async(function: Any) -> bool:
    while isinstance(function, partial):
        function = function.func
    candidates = (function, inspect.unwrap(function), type(function).__call__)
    return any(map(inspect.iscoroutinefunction, candidates))


def _check_options(name: str, target: Callable[..., Any], options: Mapping[str, Any]) -> None:
    """Refuse an entry of `options` that the function, or the class's constructor, does not take."""
    if not options:
        return
    parameters = _parameters_of(target, name)
    for option in options:
        if not parameters.accepts(option):
            settable = set(parameters.names) - _EPISODE_NAMES - _BATCH_NAMES - {"answer"}
            hint = suggest(option, settable) if settable else "It takes none."
            raise InputError(f"rewards: {name!r} has no option {option!r}. {hint}")


def _parameters_of(function: Callable[..., Any], name: str) -> Parameters:
    try:
        return Parameters.of(function)
    except (TypeError, ValueError):
        raise InputError(
            f"rewards: the parameters of {name!r} have no names. Wrap it in a function that takes "
            "`completion`."
        ) from None


def row_values(example: Example) -> dict[str, Any]:
    """The row's columns, plus the gold answer as `answer` unless a column has that name."""
    return {**_answer(example), **example.columns}


def example_values(example: Example) -> dict[str, Any]:
    """The row's columns, plus the gold answer as `answer` even if a column has that name."""
    return {**example.columns, **_answer(example)}


def for_episode(
    signature: RewardSignature, example: Example, episode: Episode, max_tokens: int
) -> dict[str, Any]:
    """The values on offer to a function that grades one episode."""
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
        **_images(signature, example, episode),
        **_parsed(signature, example, episode),
        **(_verl_values(example, episode) if signature.verl else {}),
        **_from_environment(episode),
    }


def for_batch(
    signature: RewardSignature,
    episodes: Sequence[tuple[Example, Episode]],
    columns: Collection[str],
    step: int,
    steps: int,
) -> dict[str, Any]:
    """The values on offer to a batch function: for each name, a list with an item per episode.

    A list has None where a row lacks one of `columns`.
    """
    row_of = _swift_row if signature.swift else _verl_row if signature.verl else _trl_row
    rows = [
        row_of(*member) | _images(signature, *member) | _parsed(signature, *member)
        for member in episodes
    ]
    if signature.takes_environments:
        rows = [row | _trl_rollout(e) for row, (_, e) in zip(rows, episodes, strict=True)]
    names = dict.fromkeys([*columns, *(name for row in rows for name in row)])
    # TRL does not pass these two columns.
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


def _trl_rollout(episode: Episode) -> dict[str, Any]:
    """The values that TRL gives under an `environment_factory`, where a completion is all turns."""
    if episode.trl is None:
        return {}
    return {
        "environments": episode.trl.environment,
        "prompts": episode.opening,
        "completions": episode.trl.completion,
        "completion_ids": episode.tokens[episode.mask.index(1) :],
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
    """One episode's values for verl's batch reward manager, whose names are plurals."""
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
    # A blank answer is not among the candidates, but verl passes it on.
    nested = example.columns.get("reward_model")
    return (nested if isinstance(nested, Mapping) else example.columns).get("ground_truth")


def _reply_parts(episode: Episode) -> dict[str, Any]:
    parts = parts_of(episode)
    return {
        "completion_content": parts.content,
        "completion_reasoning": parts.reasoning,
        "completion_reasoned_first": parts.reasoned_first,
        "completion_tool_calls": tool_calls_of(parts),
    }


def _images(signature: RewardSignature, example: Example, episode: Episode) -> dict[str, Any]:
    """`images`: those that the policy saw. A column of that name stays if it has another use."""
    of_row = column_images(example)
    if episode.turns:
        seen = _episode_images(episode)
    else:  # A row for `covey score` may have images and no prompt.
        seen = images_in(episode.messages or example.messages) or [*map(as_image, of_row)]
    is_named = "images" in signature.parameters.names
    replaces = is_named if example.columns.get("images") is None else bool(of_row)
    return {"images": seen} if seen or replaces else {}


def _episode_images(episode: Episode) -> list[Image]:
    """The images in all of an episode's branches, without those that one repeats from another."""
    order = episode.branch_order or range(len(episode.branch_messages))
    seen: list[Image] = []
    for messages in [episode.branch_messages[index] for index in order] or [episode.messages]:
        repeats = Counter(seen)
        for image in images_in(messages):
            repeats[image] -= 1
            if repeats[image] < 0:
                seen.append(image)
    return seen


def _parsed(signature: RewardSignature, example: Example, episode: Episode) -> dict[str, Any]:
    """`parsed_messages`, only if it is named, since it is a second copy of the conversation."""
    is_named = "parsed_messages" in signature.parameters.names
    return {"parsed_messages": parsed_messages(example, episode)} if is_named else {}


def _answer(example: Example) -> dict[str, Any]:
    return {} if example.answer is None else {"answer": gold(example)}


def question(messages: Sequence[Message]) -> str:
    """The text of the last user message, or if there is none, of the last message."""
    asked = [message for message in messages if message["role"] == "user"] or messages
    return text_of(asked[-1]["content"]) if asked else ""


def _from_environment(episode: Episode) -> dict[str, Any]:
    if not episode.turns:
        return {}
    total = episode.env_reward
    return {"messages": episode.messages, "env_info": episode.env_info, "env_reward": total}


def _prompt(example: Example, episode: Episode) -> list[Message]:
    """The row's prompt, or if it has none, the environment's or the agent's first messages."""
    return (
        example.messages if has_prompt(example.messages) or not episode.turns else episode.opening
    )


def _conversation(example: Example, episode: Episode) -> list[Message]:
    return episode.messages or with_reply(example.messages, episode.text)


def _reply_ids(episode: Episode) -> list[int]:
    """The ids of only the last reply, so that their number can be compared with `max_tokens`."""
    ids = episode.completion_ids
    if not episode.turns:
        return ids
    start = sum(turn.sampled for turn in episode.turns[: episode.last_turn])
    return ids[start : start + episode.turns[episode.last_turn].sampled]


def _reply(episode: Episode) -> Message:
    return {"role": "assistant", "content": episode.text}


class ORM:
    """A stand-in for ms-swift's base class. Any class of this name is called as ms-swift would."""


def _is_orm(cls: type) -> bool:
    """Whether a class derives from one of ms-swift's reward classes, going by their names."""
    return any(base.__name__ in ("ORM", "AsyncORM") for base in cls.__mro__)


_SWIFT_DEFAULTS = {
    "cosine_min_len_value_wrong": -0.5,
    "cosine_max_len_value_wrong": 0.0,
    "cosine_min_len_value_correct": 1.0,
    "cosine_max_len_value_correct": 0.5,
    "repetition_n_grams": 3,
    "repetition_max_penalty": -1.0,
}
"""What ms-swift's built-in rewards read from `args`, with ms-swift's defaults."""


_SWIFT_LENGTH_LIMITS = ("max_completion_length", "cosine_max_len", "soft_max_length")


class SwiftArgs(SimpleNamespace):
    """The stand-in for ms-swift's training arguments."""

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"`args` has no {name!r}. Give it in this reward's `options`, as in "
            f"options = {{ {name} = ... }}. {suggest(name, vars(self))}"
        )


def with_swift_args(
    name: str, target: Callable[..., Any], options: Mapping[str, Any], max_tokens: int
) -> Mapping[str, Any]:
    """A reward's `options`, plus what ms-swift would pass to the constructor if it is a class."""
    if not inspect.isclass(target) or "args" in options:
        return options
    parameters = _parameters_of(target, name)
    known = {**_SWIFT_DEFAULTS, **dict.fromkeys(_SWIFT_LENGTH_LIMITS, max_tokens), **options}
    # Before version 4, ms-swift passed each value under its own name.
    keywords = {key: known[key] for key in parameters.required if key in known}
    if "args" not in parameters.names and not (parameters.takes_all and _is_orm(target)):
        return {**keywords, **options}
    return {**keywords, **parameters.select(options), "args": SwiftArgs(**known)}
