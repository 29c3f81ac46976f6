"""The part of a run's identity that its models make up: the policy, teachers and reward models."""

from covey.config.settings import Settings
from covey.engine.identity import Identity, labelled
from covey.engine.source import ModelSource
from covey.jobs.teachers import teacher_source
from covey.rewards.catalogue import is_model
from covey.rewards.model import reward_model


def model_identity(settings: Settings, source: ModelSource) -> Identity:
    """Call it inside the job's `commits.pinned`, so that it sees the commits that the job uses."""
    table = dict(source.identity)
    for index, teacher in enumerate(settings.teachers):
        if teacher.model:
            table |= teacher_source(settings, teacher).weights_identity(f"teachers[{index}]")
    rewards = {"rewards": settings.rewards}
    for index, stage in enumerate(settings.stages):
        rewards[f"stages[{index}].rewards"] = stage.rewards or []
    for key, entries in rewards.items():
        for index, reward in enumerate(entries):
            if is_model(reward.name):
                model = reward_model(reward.name, reward.options)
                table |= labelled(f"{key}[{index}]", model.identity())
    return table
