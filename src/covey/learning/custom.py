"""Build the policy loss from settings, and load a user's advantage function, weight rule or loss.

A user's function is given the inputs that its parameters name, and its result is checked.
"""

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
from covey.runtime.plugins import Parameters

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
    """A user's function of tensors, named by the setting `algorithm.<key>`.

    Its result must have the shape of the first `offered` input, and is cast to that input's type.
    It pickles with the function's code, so another process needs no file and never runs the
    user's script.
    """

    def __init__(self, spec: str, key: str, offered: Sequence[str]) -> None:
        self._like = offered[0]
        self.label = f"algorithm.{key} ({spec})"
        self._function = plugins.load(spec, f"algorithm.{key}")
        if not callable(self._function) or inspect.isclass(self._function):
            raise InputError(f"{self.label} must be a function of: {', '.join(offered)}.")
        self.parameters = Parameters.of(self._function)
        for name in self.parameters.required:
            if name not in offered:
                raise InputError(
                    f"{self.label} has a parameter {name!r}, which is none of the inputs that it "
                    f"can be given. {suggest(name, offered)}"
                )

    def __getstate__(self) -> dict[str, Any]:
        try:
            return vars(self) | {"_function": pack_function(self._function, None)}
        except UnsendableError as error:
            raise InputError(f"{self.label} cannot be sent to a worker: {error}") from None

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _function=pickle.loads(state["_function"]))

    def __call__(self, **inputs: Any) -> Tensor:
        # Copies, so that a function which works in place cannot change the step's episodes.
        given = {
            name: value.clone() if isinstance(value, Tensor) else value
            for name, value in self.parameters.select(inputs).items()
        }
        try:
            result = self._function(**given)
        except Exception as error:
            raise InputError(f"{self.label} failed.\n{plugins.explain(error)}") from None
        return self._checked(result, inputs[self._like])

    def _checked(self, result: object, like: Tensor) -> Tensor:
        if not isinstance(result, Tensor) or result.shape != like.shape:
            found = (
                f"shape {list(result.shape)}"
                if isinstance(result, Tensor)
                else type(result).__name__
            )
            raise InputError(
                f"{self.label} returned {found}. It must return a tensor with the shape of "
                f"`{self._like}`, here {list(like.shape)}."
            )
        if like.requires_grad and not result.requires_grad and result.any():
            raise InputError(
                f"{self.label} returned a tensor with no gradient. Compute it from `{self._like}`, "
                "with torch operations."
            )
        return result.to(like.dtype)


def _require_per_token(rule: UserFunction) -> None:
    """Refuse a rule whose weight for one token depends on other tokens' ratios.

    Centering weighs tokens that were not sampled, so it cannot use such a rule.
    """
    ratio = torch.tensor([0.01, 0.7, 1.0, 1.1, 1.9, 30.0])
    for advantages in (torch.ones(6), -torch.ones(6)):
        together = rule(ratio=ratio, advantages=advantages)
        apart = [rule(ratio=one, advantages=advantages[:1]) for one in ratio.split(1)]
        if not torch.allclose(together, torch.cat(apart), equal_nan=True):
            raise InputError(
                f"algorithm.centering cannot work here: under {rule.label}, a token's weight "
                "depends on other tokens' ratios. Set algorithm.centering = 0."
            )


def build_policy_loss(algorithm: Algorithm) -> PolicyLoss:
    """The loss that the algorithm's settings describe."""
    kl = 0.0 if algorithm.kl_in_reward else algorithm.kl
    if algorithm.loss is not None:
        return PolicyLoss(kl=kl, custom=_loss(algorithm.loss, kl))
    weight = _rule(algorithm.weight, "weight")
    if algorithm.centering and isinstance(weight, UserFunction):
        _require_per_token(weight)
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
    if "reference_logprobs" in loss.parameters.names and not kl:
        raise InputError(
            f"{loss.label} takes `reference_logprobs`, which are computed only for a KL term in "
            "the loss. Set algorithm.kl above 0, and algorithm.kl_in_reward = false."
        )
    if kl and "reference_logprobs" not in loss.parameters.names:
        logging.getLogger("covey").warning(
            "algorithm.kl does nothing here: %s is the whole loss, and does not name "
            "`reference_logprobs`. Set algorithm.kl = 0 to save a forward pass.",
            loss.label,
        )
    return loss
