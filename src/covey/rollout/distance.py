"""Evaluation with teachers: how far the policy is from them on held-out prompts."""

from dataclasses import replace

from covey.contracts import Learner, Sampler
from covey.rollout.evaluate import Evaluator
from covey.rollout.failure_guard import require_replies
from covey.rollout.teachers import Teachers
from covey.types import Evaluation, Sampling


async def assess(
    evaluator: Evaluator,
    teachers: Teachers,
    sampler: Sampler,
    learner: Learner | None,
    step: int,
    steps: int,
) -> Evaluation:
    """The held-out reward if there is one, and the KL to the teachers if there are any."""
    taught = [example for example in evaluator.examples if teachers.teacher_of(example)]
    if not taught:
        return await evaluator.evaluate(sampler, step, steps)
    # Only draws from the policy's whole distribution estimate a KL. Greedy ones do not.
    generator = replace(evaluator.generator, sampling=Sampling(teachers.temperature))
    groups = await generator.generate(sampler, taught, step, (evaluator.seed, "teachers"))
    require_replies(groups, step)
    await teachers.score(groups, learner, sampler)
    distance = teachers.metrics(groups)["teacher_kl"]
    if not any(evaluator.grader.weights.values()):
        return Evaluation(step, None, {}, groups, teacher_kl=distance)
    return replace(await evaluator.evaluate(sampler, step, steps), teacher_kl=distance)
