"""The start-up summary: what is about to run, in a few lines."""

from covey import data
from covey.backends.kit import Backend
from covey.config.settings import Settings
from covey.jobs.plan import Plan, PlannedStage


def summary(settings: Settings, plan: Plan, backend: Backend) -> dict[str, str]:
    pins = {
        name: plan.source.commits.get(name) for name in (plan.source.name, *plan.source.adapters)
    }
    models = [f"{name}@{commit[:7]}" if commit else name for name, commit in pins.items()]
    lines = {"model": " + ".join(models), **backend.summary}
    done = 0
    for number, each in enumerate(plan.stages, 1):
        prefix = f"stage {number} " if settings.stages else ""
        lines |= {prefix + key: text for key, text in _stage(each, done).items()}
        done = each.stage.last_step
    return lines | {"out": str(settings.out)}


def _stage(planned: PlannedStage, done: int) -> dict[str, str]:
    settings, stage, rollout = planned.settings, planned.stage, planned.settings.rollout
    rows = f"{data.describe(settings.data.train)}, {len(planned.examples):,} rows"
    if planned.evaluator:
        rows += f"; held out: {data.describe(settings.data.eval)}, "
        rows += f"{len(planned.evaluator.examples):,} rows"
    lines = {"data": rows}
    if shares := stage.feed.shares():
        lines["balance"] = "".join(f"\n  {line}" for line in shares)
    if weights := stage.collector.grader.weights:
        lines["rewards"] = " + ".join(n if w == 1 else f"{w:g} {n}" for n, w in weights.items())
    if teachers := stage.teachers.describe():
        lines["teachers"] = teachers
    batch = f"{stage.prompts} reference responses"
    if stage.algorithm.samples:
        batch = f"{stage.prompts} prompts × {rollout.group_size}, {rollout.max_tokens} tokens"
    steps = stage.last_step - done
    return lines | {
        "algorithm": f"{stage.algorithm.preset}, {steps} step{'s' * (steps > 1)} of {batch}"
    }
