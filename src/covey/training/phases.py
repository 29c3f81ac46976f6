"""One step of the loop as five commands, which share only the run folder.

Each runs the loop's own stages on what the one before left there, and returns what it has to say.
"""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from time import perf_counter
from typing import Any, NoReturn

from covey import backends
from covey.backends.spec import capabilities
from covey.config.sections import SamplerSettings
from covey.config.settings import Settings
from covey.contracts import Progress, Sampler
from covey.errors import InputError
from covey.learning import DynamicSampling
from covey.monitor.live import RunMonitor
from covey.run import episode_files, lock, resuming
from covey.run.checkpoints import Checkpoint
from covey.runtime import files, signals
from covey.seeds import derive
from covey.training import build, checkpointer
from covey.training.batch import Batch, Stopwatch
from covey.training.build import Setup
from covey.training.loop import Stage
from covey.types import Example, Group, Weights

# The shards of a step that `generate` phases sample side by side, each a few prompts at a time.


@dataclass(frozen=True)
class Assignment:
    """What a step's shards share out."""

    work: Path
    examples: Sequence[Example]
    weights: str
    """Tells the weights that must sample them from any others."""


@dataclass
class Sampled:
    """As much of a shard as is sound, from its start."""

    groups: list[Group] = field(default_factory=list)
    seconds: float = 0.0
    fault: str | None = None
    """Why that is not all of it."""


@dataclass(frozen=True)
class Shard:
    assignment: Assignment
    index: int
    count: int

    def __str__(self) -> str:
        return f"shard {self.index} of {self.count}"

    @property
    def rows(self) -> range:
        """The places of its examples among the step's."""
        size = len(self.assignment.examples)
        return range(self.index * size // self.count, (self.index + 1) * size // self.count)

    @property
    def path(self) -> Path:
        return self.assignment.work / f"shard-{self.index}-of-{self.count}"

    @contextmanager
    def taken(self) -> Iterator[lock.OwnerCheck]:
        self.path.mkdir(exist_ok=True)
        busy = f"Another process is sampling {self}. Give each process its own --shard."
        with lock.held(self.path, busy) as check_owner:
            yield check_owner

    def add(self, first: int, groups: Sequence[Group], seconds: float) -> None:
        """`first` is the place of the first group's example."""
        ids = [group.example.id for group in groups]
        about = {"weights": self.assignment.weights, "ids": ids, "seconds": seconds}
        episode_files.write(self._file(first), [g.episodes for g in groups], about, _refuse)

    def read(self) -> Sampled:
        found, rows = Sampled(), self.rows
        while not found.fault and (first := rows.start + len(found.groups)) < rows.stop:
            try:
                episodes, about = episode_files.read(self._file(first))
            except FileNotFoundError:
                done = f"has only {len(found.groups)} of its {len(rows)} prompts"
                found.fault = done if found.groups else "is missing"
            except episode_files.DamagedFile:
                found.fault = "is damaged"
            else:
                examples = self.assignment.examples[first : min(first + len(episodes), rows.stop)]
                if about["weights"] != self.assignment.weights:
                    found.fault = "is from other weights or another run"
                elif about["ids"] != [example.id for example in examples]:
                    found.fault = "has other prompts"
                else:
                    found.groups += map(Group, examples, episodes)
                    found.seconds += about["seconds"]
        return found

    def _file(self, first: int) -> Path:
        return self.path / f"prompts-{first:06d}.safetensors"


def gather(assignment: Assignment) -> list[tuple[Shard, Sampled]]:
    """Every shard, there or not. If the step was cut in several ways, the cut that got furthest."""
    names = (re.fullmatch(r"shard-\d+-of-(\d+)", path.name) for path in assignment.work.iterdir())
    cuts = (
        [(shard := Shard(assignment, index, count), shard.read()) for index in range(count)]
        for count in sorted({int(name[1]) for name in names if name})
    )
    return max(cuts, key=lambda cut: sum(len(found.groups) for _, found in cut), default=[])


def _refuse(value: Any) -> NoReturn:
    raise InputError(
        f"An environment's `info` holds a {type(value).__name__}, which cannot be saved for the "
        "rewards phase. Use only numbers, text, lists and dicts there, or use `covey train`."
    )


# One step of the loop as five commands, which share only the run folder.
#
# Each runs the loop's own stages on what the one before left there, and returns what it has to say.


_PROMPTS = "prompts.json"


@dataclass(frozen=True)
class Phases:
    """Of one step. `at` builds it."""

    setup: Setup
    progress: Progress
    step: int
    point: Checkpoint | None
    """Where the run stands."""

    @classmethod
    def at(cls, setup: Setup, progress: Progress, step: int | None, begun: bool) -> "Phases":
        """By default the first step that is not merged; or the last that has `begun`."""
        earlier = resuming.compare(setup.folder, setup.record)
        point, steps = (
            setup.folder.checkpoints.resume_point() if earlier else None,
            setup.planned.steps,
        )
        done = point.step if point else 0
        untouched = point and not (point.within or setup.folder.work(done + 1).exists())
        step = step or min(done if begun and untouched and done else done + 1, steps)
        if step > steps:
            raise InputError(f"--step {step}: the run has {steps}. Raise steps to go further.")
        if step > done + 1:
            raise InputError(
                f"--step {step}: step {done + 1} is not merged yet. Run its five phases first."
            )
        for each in setup.planned.stages:
            if each.stage.last_step > done:
                _refuse_what_needs_one_process(each.settings, each.stage)
        return cls(setup, progress, step, point)

    def prepare(self) -> str:
        """Check the settings and data, make the folder, and fix the step's prompts."""
        if said := self._past_sampling():
            return said
        folder = self.setup.folder
        with signals.at_safe_points(), resuming.open_run(folder, self._record()):
            # Opening may have brought in the checkpoint that `start_from` names.
            assignment = replace(self, point=folder.checkpoints.resume_point())._assignment()
            ids = [example.id for example in assignment.examples]
            assignment.work.mkdir(parents=True, exist_ok=True)
            text = json.dumps({"weights": assignment.weights, "ids": ids}) + "\n"
            files.write_file(assignment.work / _PROMPTS, text.encode())
        return f"Step {self.step} has {len(ids):,} prompts."

    def generate(self, index: int, count: int, size: int, say: Callable[[str], None]) -> str:
        """Sample one shard, `size` prompts at a time. It takes no lock on the run."""
        if said := self._past_sampling():
            return said
        shard = Shard(self._prepared(), index, count)
        with shard.taken() as check_owner:
            rows = shard.rows[len(shard.read().groups) :]
            if not rows:
                return f"Step {self.step}: {shard} is sampled already."
            sampler, collector = self._sampler(), self._stage.collector
            for first in rows[::size]:
                self.progress.working("sampling")
                start, end = perf_counter(), min(first + size, rows.stop)
                examples = shard.assignment.examples[first:end]
                with signals.at_safe_points():
                    groups = self.setup.job.wait(
                        collector.generate(
                            sampler, examples, self.step, 0, first=first, grades=False
                        )
                    )
                    check_owner()
                    shard.add(first, groups, perf_counter() - start)
                say(f"{shard}: {end - shard.rows.start:,} of {len(shard.rows):,} prompts")
        return f"Step {self.step}: {shard} is sampled."

    def rewards(self, allow_missing: bool) -> str:
        """Grade the shards. Until training begins, doing it again grades them again."""
        if said := self._past_sampling():
            return said
        stage, feed, folder = self._stage, self._stage.feed, self.setup.folder
        assignment = self._prepared()
        with signals.at_safe_points(), resuming.open_run(folder, self._record()):
            found = gather(assignment)
            lost = self._lost(found, allow_missing)
            groups = [group for _, sampled in found for group in sampled.groups]
            sampling = max(sampled.seconds for _, sampled in found)
            timing = Stopwatch(self.progress, {"step": sampling, "sample": sampling})
            batch = Batch(self.step, timing, feed_before=feed.state())
            missing = len(feed.take(stage.prompts)) - len(groups)
            batch.feed_after = feed.state()
            batch.rows = [row for shard, own in found for row in shard.rows[: len(own.groups)]]
            batch.metrics = {"shards/missing": len(lost), "prompts/missing": missing}
            with timing("reward"):
                self.setup.job.wait(stage.collector.grade(groups, self.step))
            quota = DynamicSampling(stage.algorithm, stage.prompts)
            quota.add(groups)
            stage.fill(batch, quota, self.step - 1)
            folder.check_owner()
            files.recover(assignment.work)
            files.write_folder(checkpointer.graded(folder, self.step), batch.save)
        said = f"Step {self.step}: {len(groups):,} groups are graded."
        if lost:
            said += f" Left out: {missing:,} of the {stage.prompts:,} prompts ({'; '.join(lost)})."
        return said

    def train(self) -> str:
        """Annotate, credit and update, into a checkpoint within the step."""
        if self._merged or checkpointer.has_all_updates(self.point):
            return f"Step {self.step} is trained already."
        if not (self._training or checkpointer.graded(self.setup.folder, self.step).exists()):
            raise self._too_early("graded", "rewards")
        stage = self._stage
        with build.resumed(self.setup, self.progress, machines=self._no_servers()) as loop:
            loop.journal.eager = True
            batch = loop.journal.unfinished(stage.feed)
            if batch is None or batch.step != self.step:
                return f"Step {self.step} is trained already."  # By another process, just now.
            with loop.journal.learning(batch, stage.method) as safe_point:
                stage.learn(batch, loop.learner, loop.learner_wait, safe_point)
            loop.journal.save_within(batch)
        updates = batch.line()["updates/applied"]
        return f"Step {self.step} is trained, in {updates:,} update{'s' * (updates != 1)}."

    def merge(self) -> str:
        """The rest is the loop's: merge the adapter if asked to, evaluate, commit, and save."""
        setup, folder = self.setup, self.setup.folder
        if self._merged:
            # All that a merge which was cut short can have left undone is the newest model.
            if self._done > self.step or self._training or folder.model_step() == self.step:
                return f"Step {self.step} is merged already."
        elif not checkpointer.has_all_updates(self.point):
            raise self._too_early("trained", "train")
        with (
            RunMonitor(setup.settings.log, folder, self.progress) as progress,
            build.resumed(setup, progress, machines=self._no_servers()) as loop,
        ):
            loop.run(until=self.step)
            build.finish(setup, loop.journal, evaluate=False)
        return f"Step {self.step} is merged. The model is in {folder.model_path}."

    @property
    def _stage(self) -> Stage:
        return self.setup.planned.at(self.step).stage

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
        if self._merged:
            return f"Step {self.step} is merged already."
        return f"Step {self.step} is sampled and graded already." if self._training else None

    def _too_early(self, state: str, phase: str) -> InputError:
        return InputError(
            f"Step {self.step} of {self.setup.folder.path} is not {state} yet. "
            f"Run `covey phase {phase}` with --step {self.step} and the same settings."
        )

    def _record(self) -> dict[str, object]:
        """A phase that loads no model keeps what the last one to do so wrote about it."""
        earlier = resuming.compare(self.setup.folder, self.setup.record) or {}
        return self.setup.record | {"engine": earlier.get("engine", {})}

    def _assignment(self) -> Assignment:
        """It leaves the feed where the step begins."""
        record, feed = self.setup.record, self._stage.feed
        if self.point:
            checkpointer.restore(self.setup.parts, self.point)
        place, examples = feed.state(), feed.take(self._stage.prompts)
        feed.restore(place)
        origin = [record[key] for key in ("model_fingerprint", "data_fingerprint", "seed")]
        sampling = self._stage.collector.generator.sampling
        digest = self.point.digest if self.point else ""
        weights = derive(json.dumps(origin), repr(sampling), self.step, digest)
        return Assignment(self.setup.folder.work(self.step), examples, f"{weights:016x}")

    def _prepared(self) -> Assignment:
        if not (self.setup.folder.work(self.step) / _PROMPTS).exists():
            raise self._too_early("prepared", "prepare")
        return self._assignment()

    def _lost(self, found: list[tuple[Shard, Sampled]], allowed: bool) -> list[str]:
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
        """With the weights that the step begins with."""
        setup, version = self.setup, self.step - 1
        self.progress.working("loading the model")
        needs = build.needs(setup.settings, setup.planned)
        standalone = capabilities(setup.settings.sampler).standalone_sampler
        if standalone and not capabilities(setup.settings.learner).hosted:
            # The servers need the devices, and the checkpoint's files are all that they need.
            from covey.models.checkpoint import read_checkpoint

            sampler = backends.start_sampler(needs, setup.job.resources)
            tensors, merged = read_checkpoint(self.point.path) if self.point else ({}, {})
            sampler.load(Weights(version, tensors, merged))
            return sampler
        backend = backends.start(replace(needs, reference=False), setup.job.resources)
        if self.point:
            backend.learner.load(self.point.path)
        backend.sampler.load(backend.learner.weights(version))
        return backend.sampler

    def _no_servers(self) -> Settings:
        """Only `generate` needs vLLM. An evaluation is the learner's own model's."""
        settings = self.setup.settings
        if not capabilities(settings.sampler).standalone_sampler:
            return settings
        return settings.model_copy(update={"sampler": SamplerSettings(precision="same")})


def _refuse_what_needs_one_process(settings: Settings, stage: Stage) -> None:
    if stage.algorithm.dynamic_sampling:
        raise InputError(
            "algorithm.dynamic_sampling samples again after grading, and phases do each once. "
            "Set algorithm.dynamic_sampling=false (algorithm.drop_flat=true leaves flat groups "
            "out), or use `covey train`."
        )
    if settings.rollout.max_staleness:
        raise InputError(
            "rollout.max_staleness overlaps sampling and learning, and phases take turns. "
            "Set rollout.max_staleness=0, or use `covey train`."
        )
