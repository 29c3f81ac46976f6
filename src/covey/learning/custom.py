"""Turn an algorithm's settings into the objective's formula, loading the user's functions."""

import inspect
import logging
import pickle
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from covey.config.algorithm import Algorithm, ResolvedRule
from covey.errors import InputError, suggest
from covey.maths.importance import Rule
from covey.maths.loss import PolicyLoss
from covey.rewards.worker import UnsendableError, pack_function
from covey.runtime import plugins

# The user's own advantage function, weight rule or loss: what each is offered, and must return.


ADVANTAGE_INPUTS = ("rewards", "lengths", "rewards_by_name")
WEIGHT_INPUTS = ("ratio", "advantages")
LOSS_INPUTS = (
    "logprobs",
    "advantages",
    "old_logprobs",
    "sampler_logprobs",
    "untruncated_logprobs",
    "reference_logprobs",
    "kl",
)


class UserFunction:
    """Gives a function the inputs that its parameters name, and checks what it returns.

    The result has the shape and type of the first input. It pickles with the function's code, so
    another process needs no file and never runs the user's script.
    """

    def __init__(self, spec: str, key: str, offered: Sequence[str]) -> None:
        self._like = offered[0]
        self.place = f"algorithm.{key} ({spec})"
        self._function = plugins.load(spec, f"algorithm.{key}")
        self.names, self._takes_all = self._read_parameters(offered)

    def __getstate__(self) -> dict[str, Any]:
        try:
            return vars(self) | {"_function": pack_function(self._function, None)}
        except UnsendableError as error:
            raise InputError(f"{self.place} cannot be sent to a worker: {error}") from None

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _function=pickle.loads(state["_function"]))

    def __call__(self, **inputs: Any) -> Tensor:
        # Copies, so that a function which works in place cannot change the step's records.
        given = {
            name: value.clone() if isinstance(value, Tensor) else value
            for name, value in inputs.items()
            if self._takes_all or name in self.names
        }
        try:
            result = self._function(**given)
        except Exception as error:
            raise InputError(f"{self.place} failed.\n{plugins.explain(error)}") from None
        return self._checked(result, inputs[self._like])

    def _read_parameters(self, offered: Sequence[str]) -> tuple[set[str], bool]:
        if not callable(self._function) or inspect.isclass(self._function):
            raise InputError(f"{self.place} must be a function of: {', '.join(offered)}.")
        names, takes_all = set(), False
        for name, parameter in inspect.signature(self._function).parameters.items():
            if parameter.kind is parameter.VAR_KEYWORD:
                takes_all = True
            elif name in offered:
                names.add(name)
            elif parameter.default is parameter.empty:
                raise InputError(
                    f"{self.place} has a parameter {name!r}, which is none of the inputs that it "
                    f"can be given. {suggest(name, offered)}"
                )
        return names, takes_all

    def _checked(self, result: object, like: Tensor) -> Tensor:
        if not isinstance(result, Tensor) or result.shape != like.shape:
            found = (
                f"shape {list(result.shape)}"
                if isinstance(result, Tensor)
                else type(result).__name__
            )
            raise InputError(
                f"{self.place} returned {found}. It must return a tensor with the shape of "
                f"`{self._like}`, here {list(like.shape)}."
            )
        if like.requires_grad and not result.requires_grad and result.any():
            raise InputError(
                f"{self.place} returned a tensor with no gradient. Compute it from `{self._like}`, "
                "with torch operations."
            )
        return result.to(like.dtype)


def require_per_token(rule: UserFunction) -> None:
    """Centering weighs tokens that were not sampled, so a weight must not depend on its peers."""
    ratio = torch.tensor([0.01, 0.7, 1.0, 1.1, 1.9, 30.0])
    for advantages in (torch.ones(6), -torch.ones(6)):
        together = rule(ratio=ratio, advantages=advantages)
        apart = [rule(ratio=one, advantages=advantages[:1]) for one in ratio.split(1)]
        if not torch.allclose(together, torch.cat(apart), equal_nan=True):
            raise InputError(
                f"algorithm.centering cannot work here: under {rule.place}, a token's weight "
                "depends on other tokens' ratios. Set algorithm.centering = 0."
            )


# Turn an algorithm's settings into the objective's formula, loading the user's functions.


logger = logging.getLogger("covey")


def build_formula(algorithm: Algorithm) -> PolicyLoss:
    kl = 0.0 if algorithm.kl_in_reward else algorithm.kl
    if algorithm.loss is not None:
        return PolicyLoss(kl=kl, custom=_loss(algorithm.loss, kl))
    weight = _rule(algorithm.weight, "weight")
    if algorithm.centering and isinstance(weight, UserFunction):
        require_per_token(weight)
    return PolicyLoss(
        weight=weight,
        mismatch=_rule(algorithm.mismatch, "mismatch") if algorithm.old == "learner" else None,
        dual_clip=algorithm.dual_clip,
        centering=algorithm.centering > 0,
        kl=kl,
        kl_bias_correction=algorithm.kl_bias_correction,
    )


def _rule(rule: ResolvedRule, key: str) -> Rule:
    if isinstance(rule, str):
        return None if rule == "none" else UserFunction(rule, key, WEIGHT_INPUTS)
    return rule


def _loss(spec: str, kl: float) -> UserFunction:
    loss = UserFunction(spec, "loss", LOSS_INPUTS)
    if "reference_logprobs" in loss.names and not kl:
        raise InputError(
            f"{loss.place} takes `reference_logprobs`, which are computed only for a KL term in "
            "the loss. Set algorithm.kl above 0, and algorithm.kl_in_reward = false."
        )
    if kl and "reference_logprobs" not in loss.names:
        logger.warning(
            "algorithm.kl does nothing here: %s is the whole loss, and does not name "
            "`reference_logprobs`. Set algorithm.kl = 0 to save a forward pass.",
            loss.place,
        )
    return loss
