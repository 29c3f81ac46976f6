"""`covey phase`: one step of the loop as five commands, which share only the run folder.

    prepare    fixes the step's prompts
    generate   samples one shard of them. Shards can run side by side, and resume
    rewards    grades the shards, and saves the batch
    train      runs `loop.learn`, and saves a checkpoint within the step
    merge      runs the rest of the loop's step: weight sync, evaluation and commit

Each phase returns a sentence for the user, and is safe to run again.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any, NoReturn

import torch

from covey import backends
from covey.backends.distributed import planning
from covey.backends.spec import capabilities
from covey.config.sections import SamplerSettings
from covey.config.settings import Settings
from covey.contracts import Progress, Sampler
from covey.errors import InputError
from covey.learning.dynamic_sampling import Round
from covey.monitor.live import RunMonitor
from covey.rollout.collect import generate, grade, sampling_metrics
from covey.run import episode_files, resuming
from covey.run.checkpoints import Checkpoint
from covey.run.folder import OwnerCheck, lock_folder
from covey.run.image_store import ImageStore
from covey.runtime import files, signals
from covey.seeds import derive
from covey.training import build, checkpointer
from covey.training.batch import Batch, LearnProgress, Timer
from covey.training.build import PreparedRun
from covey.training.loop import learn
from covey.training.plan import Stage
from covey.types import Example, Group, Weights

_PROMPTS = "prompts.json"


@dataclass(frozen=True)
class Phases:
    """The five phases of one step, and the inputs that all of them need. `at` builds it."""

    run: PreparedRun
    progress: Progress
    step: int
    point: Checkpoint | None
    """The checkpoint that the run would resume from."""

    @classmethod
    def at(cls, run: PreparedRun, progress: Progress, step: int | None, begun: bool) -> Phases:
        """The phases of `step`, which by default is the first step that is not merged.

        With `begun`, the default is the last step that has begun, which is what `merge` wants.
        """
        earlier = resuming.compare(run.folder, run.record)
        point = run.folder.checkpoints.resume_point() if earlier else None
        steps = run.plan.steps
        done = point.step if point else 0
        untouched = point and not (point.within or run.folder.work(done + 1).exists())
        step = step or min(done if begun and untouched and done else done + 1, steps)
        if step > steps:
            raise InputError(f"--step {step}: the run has {steps}. Raise steps to go further.")
        if step > done + 1:
            raise InputError(
                f"--step {step}: step {done + 1} is not merged yet. Run its five phases first."
            )
        for stage in run.plan.stages:
            if stage.last_step > done:
                _refuse_what_needs_one_process(stage)
        return cls(run, progress, step, point)

    def prepare(self) -> str:
        """Check the settings and data, make the folder, and fix the step's prompts."""
        if message := self._past_sampling():
            return message
        folder = self.run.folder
        with signals.at_safe_points(), resuming.open_run(folder, self._record()):
            # Opening may have brought in the checkpoint that `start_from` names.
            prompts = replace(self, point=folder.checkpoints.resume_point())._step_prompts()
            ids = [example.id for example in prompts.examples]
            prompts.work.mkdir(parents=True, exist_ok=True)
            text = json.dumps({"weights": prompts.weights, "ids": ids}) + "\n"
            files.write_file(prompts.work / _PROMPTS, text.encode())
        return f"Step {self.step} has {len(ids):,} prompts."

    def generate(self, index: int, count: int, size: int, say: Callable[[str], None]) -> str:
        """Sample one shard, `size` prompts at a time. It takes no lock on the run."""
        if message := self._past_sampling():
            return message
        shard = Shard(self._prepared(), index, count)
        with shard.locked() as check_owner:
            rows = shard.rows[len(shard.read().groups) :]
            if not rows:
                return f"Step {self.step}: {shard} is sampled already."
            sampler, spec = self._sampler(), self._stage.rollout
            for first in rows[::size]:
                self.progress.working("sampling")
                start, end = perf_counter(), min(first + size, rows.stop)
                examples = shard.prompts.examples[first:end]
                with signals.at_safe_points():
                    groups = self.run.job.wait(
                        generate(
                            examples, sampler, spec, self._round, first=first, grade_early=False
                        )
                    )
                    check_owner()
                    shard.add(first, groups, perf_counter() - start)
                say(f"{shard}: {end - shard.rows.start:,} of {len(shard.rows):,} prompts")
        return f"Step {self.step}: {shard} is sampled."

    def rewards(self, allow_missing: bool) -> str:
        """Grade the shards. Until training begins, doing it again grades them again."""
        if message := self._past_sampling():
            return message
        stage, feed, folder = self._stage, self._stage.feed, self.run.folder
        prompts = self._prepared()
        with signals.at_safe_points(), resuming.open_run(folder, self._record()):
            found = _gather_shards(prompts)
            lost = self._lost_shards(found, allow_missing)
            groups = [group for _, sampled in found for group in sampled.groups]
            sampling = max(sampled.seconds for _, sampled in found)
            timer = Timer(self.progress, {"step": sampling, "sample": sampling})
            with timer("reward"):
                groups = self.run.job.wait(grade(groups, stage.rollout, self._round))
            feed_before = feed.state()
            missing = len(feed.take(stage.prompts)) - len(groups)
            metrics = {"shards/missing": len(lost), "prompts/missing": missing}
            metrics |= sampling_metrics(groups, stage.rollout) | {"staleness": 0}
            rows = [row for shard, sampled in found for row in shard.rows[: len(sampled.groups)]]
            metrics |= feed.record(groups, stage.rollout.grader.weights, rows)
            batch = Batch(
                self.step, groups, groups, metrics, timer, feed_before, feed.state(), rows
            )
            folder.check_owner()
            files.recover(prompts.work)
            graded = checkpointer.graded_path(folder, self.step)
            files.write_folder(graded, partial(batch.save, images=folder.images))
        message = f"Step {self.step}: {len(groups):,} groups are graded."
        if lost:
            reasons = "; ".join(lost)
            message += f" Left out: {missing:,} of the {stage.prompts:,} prompts ({reasons})."
        return message

    def train(self) -> str:
        """Compute advantages and take the updates, into a checkpoint within the step."""
        if self._merged or checkpointer.has_all_updates(self.point):
            return f"Step {self.step} is trained already."
        if not (self._training or checkpointer.graded_path(self.run.folder, self.step).exists()):
            raise self._too_early("graded", "rewards")
        stage, settings = self._stage, _without_servers(self.run.settings)
        with build.open_loop(
            self.run, self.progress, backend_settings=settings, samples=False
        ) as loop:
            saver = loop.checkpointer
            saver.eager = True
            batch = saver.unfinished_batch(stage.feed)
            if batch is None or batch.step != self.step:
                return f"Step {self.step} is trained already."  # By another process, just now.
            with saver.saving_within_step(batch, stage.scheduler) as safe_point:
                stats = learn(batch, stage, loop.learner, loop.learner_wait, safe_point)
            saver.save_within(batch, LearnProgress(True, stats.updates, finished=True))
        count = stats.metrics["updates/applied"]
        updates = "1 update" if count == 1 else f"{count:,} updates"
        return f"Step {self.step} is trained, in {updates}."

    def merge(self) -> str:
        """Finish the step: merge the adapter if asked to, evaluate, commit, and save the model."""
        run, folder = self.run, self.run.folder
        if self._merged:
            # All that a merge which was cut short can have left undone is the newest model.
            if self._done > self.step or self._training or folder.model_step() == self.step:
                return f"Step {self.step} is merged already."
        elif not checkpointer.has_all_updates(self.point):
            raise self._too_early("trained", "train")
        with (
            RunMonitor(run.settings.log, folder, self.progress) as progress,
            build.open_loop(run, progress, backend_settings=self._merge_settings()) as loop,
        ):
            loop.run(until=self.step)
            build.finish(loop, evaluate=False)
        return f"Step {self.step} is merged. The model is in {folder.model_path}."

    @property
    def _stage(self) -> Stage:
        return self.run.plan.at(self.step)

    @property
    def _round(self) -> Round:
        return Round(self.step, version=self.step - 1, prompts=self._stage.prompts)

    @property
    def _done(self) -> int:
        return self.point.step if self.point else 0

    @property
    def _merged(self) -> bool:
        return self.step <= self._done

    @property
    def _training(self) -> bool:
        return self.point is not None and self.point.within

    def _past_sampling(self) -> str | None:
        """The message for a step that needs no more sampling or grading, or else None."""
        if self._merged:
            return f"Step {self.step} is merged already."
        return f"Step {self.step} is sampled and graded already." if self._training else None

    def _too_early(self, state: str, phase: str) -> InputError:
        return InputError(
            f"Step {self.step} of {self.run.folder.path} is not {state} yet. "
            f"Run `covey phase {phase}` with --step {self.step} and the same settings."
        )

    def _record(self) -> dict[str, object]:
        """The run's record, with the engine's facts from the last phase that loaded the model."""
        earlier = resuming.compare(self.run.folder, self.run.record) or {}
        return self.run.record | {"engine": earlier.get("engine", {})}

    def _step_prompts(self) -> StepPrompts:
        """Work out the step's examples, and leave the feed where the step begins."""
        record, feed = self.run.record, self._stage.feed
        if self.point:
            checkpointer.restore_parts(self.run.plan.stateful_parts(), self.point)
        position, examples = feed.state(), feed.take(self._stage.prompts)
        feed.restore(position)
        origin = [record[key] for key in ("model_fingerprint", "data_fingerprint", "seed")]
        sampling = self._stage.rollout.generator.sampling
        digest = self.point.digest if self.point else ""
        weights = derive(json.dumps(origin), repr(sampling), self.step, digest)
        folder = self.run.folder
        return StepPrompts(folder.work(self.step), folder.images, examples, f"{weights:016x}")

    def _prepared(self) -> StepPrompts:
        if not (self.run.folder.work(self.step) / _PROMPTS).exists():
            raise self._too_early("prepared", "prepare")
        return self._step_prompts()

    def _lost_shards(self, found: list[tuple[Shard, ShardContents]], allowed: bool) -> list[str]:
        """Describe each incomplete shard. Raises if there are any, unless that is `allowed`."""
        lost = [f"{shard} {sampled.fault}" for shard, sampled in found if sampled.fault]
        if not found:
            raise self._too_early("sampled", "generate")
        some = any(sampled.groups for _, sampled in found)
        if lost and not (allowed and some):
            listed = "".join(f"  {line}\n" for line in lost)
            way_on = ", or go on without what is lost: --allow-missing" if some else ""
            raise InputError(
                f"Step {self.step} cannot be graded:\n{listed}"
                f"Run `covey phase generate` again for each of these{way_on}."
            )
        return lost

    def _sampler(self) -> Sampler:
        """Start a sampler with the weights that the step begins with."""
        run, version = self.run, self.step - 1
        self.progress.working("loading the model")
        spec = build.backend_spec(_whole_if_alone(run.settings), run.plan)
        standalone = capabilities(run.settings.sampler).standalone_sampler
        if standalone and not capabilities(run.settings.learner).hosted:
            # The servers need the devices, and the checkpoint's files are all that they need.
            from covey.models.checkpoint import read_checkpoint

            sampler = backends.start_sampler(spec, run.job.resources)
            tensors, merged = read_checkpoint(self.point.path) if self.point else ({}, {})
            sampler.load(Weights(version, tensors, merged))
            return sampler
        backend = backends.start(replace(spec, reference=False), run.job.resources)
        if self.point:
            backend.learner.load(self.point.path)
        backend.sampler.load(backend.learner.weights(version))
        return backend.sampler

    def _merge_settings(self) -> Settings:
        """The settings of `merge`, where the learner evaluates if it has the room to sample."""
        run, settings = self.run, _whole_if_alone(self.run.settings)
        alone, ranks = _without_servers(settings), planning.count_ranks(settings)
        # The train phase has recorded the ranks' devices, which this process may not see.
        engine = (resuming.compare(run.folder, run.record) or {}).get("engine", {})
        if ranks == 1 or alone is settings or "device_memory" not in engine:
            return alone
        dtype = getattr(torch, engine["dtype"])
        planner = planning.Planner(build.backend_spec(alone, run.plan), dtype)
        return settings if planner.plan(ranks, engine["device_memory"]).refusal else alone


def _without_servers(settings: Settings) -> Settings:
    """The settings with the built-in sampler in place of vLLM."""
    if not capabilities(settings.sampler).standalone_sampler:
        return settings
    return settings.model_copy(update={"sampler": SamplerSettings(precision="same")})


def _whole_if_alone(settings: Settings) -> Settings:
    """In a lone process, the settings without the parallelism that is for `train`'s ranks."""
    if planning.count_ranks(settings) > 1:
        return settings
    whole = settings.learner.model_copy(update={"tensor_parallel": None, "expert_parallel": None})
    return settings.model_copy(update={"learner": whole})


@dataclass(frozen=True)
class StepPrompts:
    """The examples that a step's shards share out, and the folders that the shards write in."""

    work: Path
    images: ImageStore
    examples: Sequence[Example]
    weights: str
    """A digest of the weights and settings that the examples must be sampled with."""


@dataclass
class ShardContents:
    """A shard's saved groups, from its start up to the first that is missing or unusable."""

    groups: list[Group] = field(default_factory=list)
    seconds: float = 0.0
    fault: str | None = None
    """Why the shard is incomplete, if it is."""


@dataclass(frozen=True)
class Shard:
    """One process's share of a step's examples, which it saves a few prompts at a time."""

    prompts: StepPrompts
    index: int
    count: int

    def __str__(self) -> str:
        return f"shard {self.index} of {self.count}"

    @property
    def rows(self) -> range:
        """The indices of the shard's examples among the step's."""
        size = len(self.prompts.examples)
        return range(self.index * size // self.count, (self.index + 1) * size // self.count)

    @property
    def path(self) -> Path:
        return self.prompts.work / f"shard-{self.index}-of-{self.count}"

    @contextmanager
    def locked(self) -> Iterator[OwnerCheck]:
        self.path.mkdir(exist_ok=True)
        busy = f"Another process is sampling {self}. Give each process its own --shard."
        with lock_folder(self.path, busy) as check_owner:
            yield check_owner

    def add(self, first: int, groups: Sequence[Group], seconds: float) -> None:
        """Save some groups. `first` is the index of the first group's example."""
        ids = [group.example.id for group in groups]
        about = {"weights": self.prompts.weights, "ids": ids, "seconds": seconds}
        episodes, images = [group.episodes for group in groups], self.prompts.images
        episode_files.write(self._file(first), episodes, images, about, _refuse_unsavable)

    def read(self) -> ShardContents:
        found, rows = ShardContents(), self.rows
        while not found.fault and (first := rows.start + len(found.groups)) < rows.stop:
            try:
                episodes, about = episode_files.read(self._file(first), self.prompts.images)
            except FileNotFoundError:
                done = f"has only {len(found.groups)} of its {len(rows)} prompts"
                found.fault = done if found.groups else "is missing"
            except episode_files.DamagedFile:
                found.fault = "is damaged"
            else:
                examples = self.prompts.examples[first : min(first + len(episodes), rows.stop)]
                if about["weights"] != self.prompts.weights:
                    found.fault = "is from other weights or another run"
                elif about["ids"] != [example.id for example in examples]:
                    found.fault = "has other prompts"
                else:
                    found.groups += map(Group, examples, episodes)
                    found.seconds += about["seconds"]
        return found

    def _file(self, first: int) -> Path:
        return self.path / f"prompts-{first:06d}.safetensors"


def _gather_shards(prompts: StepPrompts) -> list[tuple[Shard, ShardContents]]:
    """Read every shard. If several shard counts were used, take the one with the most groups."""
    names = (re.fullmatch(r"shard-\d+-of-(\d+)", path.name) for path in prompts.work.iterdir())
    cuts = (
        [(shard := Shard(prompts, index, count), shard.read()) for index in range(count)]
        for count in sorted({int(name[1]) for name in names if name})
    )
    return max(cuts, key=lambda cut: sum(len(found.groups) for _, found in cut), default=[])


def _refuse_unsavable(value: Any) -> NoReturn:
    raise InputError(
        f"An environment's `info` holds a {type(value).__name__}, which cannot be saved for the "
        "rewards phase. Use only numbers, text, lists and dicts there, or use `covey train`."
    )


def _refuse_what_needs_one_process(stage: Stage) -> None:
    if stage.algorithm.dynamic_sampling:
        raise InputError(
            "algorithm.dynamic_sampling samples again after grading, and phases do each once. "
            "Set algorithm.dynamic_sampling=false (algorithm.drop_flat=true leaves flat groups "
            "out), or use `covey train`."
        )
    if stage.settings.rollout.max_staleness:
        raise InputError(
            "rollout.max_staleness overlaps sampling and learning, and phases take turns. "
            "Set rollout.max_staleness=0, or use `covey train`."
        )
