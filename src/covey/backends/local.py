"""The built-in sampler and learner, in this process."""

from typing import Any

from covey.backends.spec import Backend, BackendSpec
from covey.config.settings import Settings
from covey.engine.assembly import Engine


def start(needs: BackendSpec) -> Backend:
    built = engine(needs)
    learner = built.learner(needs.settings.optimizer, reference=needs.reference)
    lines = summary(needs.settings, built)
    return Backend(built.sampler(), learner, built.exact_sampler, built.describe(), lines)


def engine(needs: BackendSpec, **options: Any) -> Engine:
    settings = needs.settings
    options.setdefault("overlaps", overlaps(settings))
    return Engine(
        needs.source,
        settings.lora,
        longest=needs.longest,
        device=settings.device,
        dtype=settings.dtype,
        precision=needs.precision,
        quantize=settings.quantize,
        seed=settings.seed,
        memory=needs.memory,
        routes=needs.routes,
        **options,
    )


def overlaps(settings: Settings) -> bool:
    """Whether the built-in sampler will work beside the learner, so that they divide the memory."""
    rollouts = [settings.rollout, *(stage.rollout for stage in settings.stages if stage.rollout)]
    return settings.sampler.backend == "builtin" and any(each.max_staleness for each in rollouts)


def summary(settings: Settings, built: Engine) -> dict[str, str]:
    facts = built.describe()
    device = [facts["device"], facts["dtype"]]
    if facts["device"] == "cpu":
        device += [f"{facts['threads']} thread{'s' * (facts['threads'] > 1)}"]
    device += [f"{settings.quantize} base"] if settings.quantize else []
    device += ["int8 sampler"] if built.int8 else []
    why = f"since {facts['reason']}" if facts["reason"] else f"{facts['kernels']} kernels"
    how = f"LoRA of rank {settings.lora.rank}" if settings.lora.rank else "all weights"
    return {
        "device": ", ".join(device),
        "path": f"{facts['path']}, {why}",
        "trainable": f"{built.trained_weights:,} of {built.all_weights:,} weights ({how})",
    }
