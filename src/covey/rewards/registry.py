"""Resolve an entry of `rewards` to its function, and check built-in rewards' options and data."""

import inspect
import logging
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from reprlib import repr as brief
from typing import Any

from covey.config import reasoning_gym
from covey.data.examples import gold
from covey.errors import InputError, missing_extra, suggest
from covey.images import images_in
from covey.rewards import builtin
from covey.rewards.arguments import with_swift_args
from covey.rewards.builtin import gold_contents, gold_quantities, gold_texts
from covey.rewards.failures import Member
from covey.rewards.function import RewardCall
from covey.rewards.symbolic import Math
from covey.rewards.worker import usual_workers
from covey.runtime import plugins
from covey.types import Example

_BUILT_IN: dict[str, Callable[..., Any]] = {
    "number": builtin.number,
    "exact": builtin.exact,
    "answer_format": builtin.answer_format,
    "think_format": builtin.think_format,
    "cosine": builtin.cosine,
    "repetition": builtin.repetition,
    "overlong": builtin.overlong,
    "env": builtin.env,
}
_ALIASES = {name: f"covey.tasks.perturbreason:{name}" for name in ("triplet_f1", "chain")}
BUILT_IN_NAMES = (*_BUILT_IN, "math", "judge", reasoning_gym.NAME, *_ALIASES)
_MATH_SECONDS = 5.0
_REASONING_GYM_SECONDS = 10.0
_MATHEMATICAL = re.compile(r"[\d\\^+=<>√π∞]")

GroupCalls = list[tuple[list[Member], RewardCall]]
"""The calls that grade one group, each with the episodes that it scores."""


@dataclass(frozen=True)
class ResolvedReward:
    """A reward's function or class, with its options and the way that it is run."""

    name: str
    target: Callable[..., Any]
    options: Mapping[str, Any] = field(default_factory=dict)
    spec: str | None = None
    """The `file.py:name` that the reward was loaded from, if any."""
    check: Callable[[Sequence[Example]], None] | None = None
    """Refuses data that the reward cannot grade, beyond columns that are missing."""
    group_calls: Callable[[Sequence[Member], bool], GroupCalls] | None = None
    """Makes the calls from a group's episodes and `held_out`, if not one for each episode."""
    # Defaults, which the reward's settings may override:
    in_process: bool = False
    concurrency: int | None = None
    timeout: float = float("inf")


def find(
    source: str | Callable[..., Any], options: Mapping[str, Any], max_tokens: int
) -> ResolvedReward:
    """Resolve a built-in reward's name, a `file.py:name`, a reward model or a callable."""
    if is_model(source):
        from covey.rewards.model import reward_model  # It imports torch.

        path = source if isinstance(source, str) else getattr(source, "name_or_path", "")
        name = Path(path).name or "model"
        warn = partial(_warn_of_unseen_images, name)
        return ResolvedReward(name, reward_model(source, options), check=warn, in_process=True)
    if not isinstance(source, str):
        options = with_swift_args(_name_of(source), source, options, max_tokens)
        return _require_callable(ResolvedReward(_name_of(source), source, options))
    if source in _BUILT_IN:
        _check_options(source, options, max_tokens)
        by = options.get("by", "number") if source == "cosine" else source
        check = partial(_check_golds, source, by) if by in ("number", "exact") else None
        return ResolvedReward(source, _BUILT_IN[source], options, check=check, in_process=True)
    if source == "math":
        return _math(options)
    if source == "judge":
        return _judge(options)
    if source == reasoning_gym.NAME:
        return _reasoning_gym(options)
    spec = _ALIASES.get(source, source)
    if ":" in spec or spec.endswith(".py"):
        name, target = spec.rpartition(":")[2], plugins.load(spec, "rewards")
        options = with_swift_args(name, target, options, max_tokens)
        return _require_callable(
            ResolvedReward(name, target, options, spec, in_process=source in _ALIASES)
        )
    hint = suggest(source, BUILT_IN_NAMES)
    raise InputError(
        f"rewards: there is no built-in reward {source!r}. {hint} "
        "For a function of your own, write file.py:name."
    )


def is_model(source: Any) -> bool:
    """Whether an entry of `rewards` is a reward model: loaded, in a folder, or on the hub."""
    if not isinstance(source, str):
        torch = sys.modules.get("torch")
        return bool(torch and isinstance(source, torch.nn.Module) and hasattr(source, "config"))
    if source in BUILT_IN_NAMES or ":" in source or source.endswith(".py"):
        return False
    return "/" in source or Path(source, "config.json").is_file()


def _warn_of_unseen_images(name: str, examples: Sequence[Example]) -> None:
    if any(images_in(example.messages) for example in examples):
        message = "The reward model %r reads only the text of prompts, and not their images."
        logging.getLogger("covey").warning(message, name)


def _math(options: Mapping[str, Any]) -> ResolvedReward:
    if find_spec("math_verify") is None:
        raise missing_extra("rewards: 'math'", "math")
    return ResolvedReward(
        "math",
        Math,
        options,
        check=partial(_check_golds, "math", "math"),
        concurrency=usual_workers(),
        timeout=_MATH_SECONDS,
    )


def _judge(options: Mapping[str, Any]) -> ResolvedReward:
    from covey.rewards import judge  # It imports httpx.

    judge.check_options(options)
    calls = partial(judge.judge_calls, options)
    return ResolvedReward("judge", judge.Judge, options, group_calls=calls)


def _reasoning_gym(options: Mapping[str, Any]) -> ResolvedReward:
    name = reasoning_gym.NAME
    if find_spec("reasoning_gym") is None:
        raise missing_extra(f"rewards: {name!r}", name)
    if not isinstance(value := options.get("partial_credit", True), bool):
        raise InputError(
            f"rewards: 'partial_credit' of {name!r} must be true or false, not {brief(value)}."
        )
    spec = "covey.tasks.reasoning_gym.reward:Score"
    # In workers, since an answer such as 9**9**9**9 keeps a scorer busy until it is killed.
    return ResolvedReward(
        name,
        plugins.load(spec, "rewards"),
        options,
        spec,
        check=_check_reasoning_gym_rows,
        concurrency=usual_workers(),
        timeout=_REASONING_GYM_SECONDS,
    )


def _check_reasoning_gym_rows(examples: Sequence[Example]) -> None:
    if examples and not any("task_options" in example.columns for example in examples):
        raise InputError(
            f"{examples[0].source or examples[0].id}: the reward {reasoning_gym.NAME!r} grades "
            "only rows from a source such as reasoning-gym:chain_sum, and this data has none. "
            "Name another reward, as in rewards=number."
        )


def _require_callable(reward: ResolvedReward) -> ResolvedReward:
    kind = reward.target if inspect.isclass(reward.target) else type(reward.target)
    if not any("__call__" in vars(base) for base in kind.__mro__):
        raise InputError(
            f"rewards: {reward.name!r} must be a function, or a class with `__call__`, but it is "
            f"{brief(reward.target)}."
        )
    return reward


def _name_of(function: Any) -> str:
    while isinstance(function, partial) and not hasattr(function, "__name__"):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__)).strip("<>")


def _check_options(name: str, options: Mapping[str, Any], max_tokens: int) -> None:
    """Refuse a bad value among a built-in reward's options."""
    limit = options.get("max_tokens", max_tokens)
    for option, value in sorted(options.items(), key=lambda item: item[0] != "max_tokens"):
        need = None
        if option in ("max_tokens", "buffer", "words") and (type(value) is not int or value < 1):
            need = "a whole number above 0"
        elif option == "buffer" and value > limit:
            need = f"at most max_tokens, which is {limit}"
        elif option == "by" and value not in ("number", "exact"):
            need = "'number' or 'exact'"
        if need:
            raise InputError(f"rewards: {option!r} of {name!r} must be {need}, not {brief(value)}.")


def _check_golds(name: str, by: str, examples: Sequence[Example]) -> None:
    """Refuse rows that the reward `name`, which compares answers as `by` does, would misjudge."""
    problems = [(each, problem) for each in examples if (problem := _gold_problem(name, by, each))]
    if not problems:
        return
    first, (cause, fix) = problems[0]
    raise InputError(
        f"{first.source or first.id}: the reward {name!r} cannot grade this row, because {cause} "
        f"({len(problems):,} of {len(examples):,} rows cannot be graded). {fix}"
    )


def _gold_problem(name: str, by: str, example: Example) -> tuple[str, str] | None:
    """The cause and the fix, if the row's gold answer cannot be used."""
    answer = gold(example)
    fix = "Put a gold answer in each row's 'answer', or use another reward."
    if not gold_texts(answer):
        return f"it has no gold answer among the columns {brief(list(example.columns))}", fix
    members = answer if isinstance(answer, list) else [answer]
    if any(isinstance(member, list | tuple | dict) for member in members):
        return f"its gold answer {brief(answer)} is not text, a number or a flat list of them", fix
    golds = gold_contents(answer)
    if by == "math" and not golds:
        return f"its gold answer {brief(answer)} is only a tool call", "Use the reward 'exact'."
    if by != "number" or gold_quantities(answer):
        return None
    is_mathematical = any(map(_MATHEMATICAL.search, golds))
    if name == "cosine" and not is_mathematical:
        return None  # Words are compared as `exact` compares them.
    cause = "is not one number" if is_mathematical else "holds no number"
    for_text = "its option by = 'exact'" if name == "cosine" else "'exact'"
    return (
        f"its gold answer {brief(answer)} {cause}",
        f"Use the reward 'math' for expressions, or {for_text} for text, or put one number in "
        "each row's 'answer'.",
    )
