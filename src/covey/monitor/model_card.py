"""The model card of an export: what the model began as, how it was trained, and how it scored.

A card is made to be published. So it is built only from numbers, covey's own names and the hub id
of the starting model. No path, address, prompt, option or name of the user's can reach it.
"""

import re
from collections.abc import Iterator

import yaml

from covey.config.sections import RewardSettings
from covey.monitor.diagnosis import RunHistory
from covey.monitor.symptoms import StageInfo
from covey.rewards.registry import BUILT_IN_NAMES
from covey.run.logs import Line, comparison_key

TAG = "covey"
"""The hub tag that marks a repository as one that covey has pushed to."""

_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")


def model_card(history: RunHistory, step: int, dtype: str) -> str:
    """The README.md of the policy after `step`. `dtype` is as `export` describes it."""
    # The fingerprint of a hub model is its id, that of any other a digest. Adapters' follow a `+`.
    base, *adapters = history.record.get("model_fingerprint", "").split("+")
    metadata = {"library_name": "transformers", "tags": [TAG, "reinforcement-learning"]}
    start = "a local model"
    if _HUB_ID.fullmatch(base):
        metadata |= {"base_model": base, "base_model_relation": "finetune"}
        start = f"`{base}`"
    if adapters:
        start += ", with adapters merged into it,"
    stages = [stage for stage in history.stages if stage.first_step <= max(step, 1)]
    paragraphs = [
        f"---\n{yaml.safe_dump(metadata)}---",
        "# Model card",
        f"This is {start} after step {step} of training with covey. The weights are in {dtype}.",
    ]
    if stages[-1].settings.data.system or stages[-1].settings.data.template:
        paragraphs.append(
            "It was trained with a system prompt or a template that is not given here."
        )
    paragraphs += ["## Training", "\n".join(_training_table(stages))]
    if origin := history.record.get("origin"):
        paragraphs.append(
            f"Its step 0 is step {origin['step']} of another run, whose settings may differ."
        )
    shown = (each for each in history.evaluations if each["step"] in (0, step))
    if scored := [each for each in shown if each.get("reward") is not None]:
        comparable = [each for each in scored if comparison_key(each) == comparison_key(scored[-1])]
        paragraphs += ["## Held-out reward", "\n".join(_evaluation_table(comparable))]
    return "\n\n".join(paragraphs) + "\n"


def _training_table(stages: list[StageInfo]) -> Iterator[str]:
    """A row for each setting, and a column for each stage."""
    columns = [_stage_settings(stage) for stage in stages]
    yield _row("Setting", *(f"From step {stage.first_step}" for stage in stages))
    yield _row(*["---"] * (len(stages) + 1))
    for name in columns[0]:
        yield _row(name, *(column[name] for column in columns))


def _stage_settings(stage: StageInfo) -> dict[str, object]:
    settings = stage.settings
    return {
        "Algorithm preset": stage.algorithm["preset"],
        "Rewards": ", ".join(map(_reward_term, settings.rewards)) or "none",
        "Teachers": len(settings.teachers) or "none",
        "Prompts in a step": settings.rollout.prompts,
        "Group size": settings.rollout.group_size,
        "Tokens in a reply, at most": settings.rollout.max_tokens,
        "Temperature": settings.rollout.temperature,
        "Learning rate": settings.optimizer.lr,
        "Its schedule": settings.optimizer.schedule,
        "LoRA rank": settings.lora.rank or "none: all weights",
    }


def _reward_term(reward: RewardSettings) -> str:
    name = f"`{reward.name}`" if reward.name in BUILT_IN_NAMES else "a custom reward"
    return name if reward.weight == 1 else f"{reward.weight:g} × {name}"


def _evaluation_table(evaluations: list[Line]) -> Iterator[str]:
    yield _row("Step", "Mean reward", "95% interval", "Examples")
    yield _row(*["---"] * 4)
    for each in evaluations:
        interval = " to ".join(f"{end:.3f}" for end in each.get("interval") or ())
        yield _row(each["step"], f"{each['reward']:.3f}", interval, each["examples"])


def _row(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"
