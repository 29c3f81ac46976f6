"""Evaluate, sample or export a model without training it."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from covey import data
from covey.config import stored
from covey.config.settings import Settings
from covey.contracts import ADAPTER_FOLDER, Progress, Sampler
from covey.data.image_places import place_images
from covey.data.prompts import apply_templates, template_fields
from covey.engine.assembly import Engine
from covey.errors import InputError
from covey.images import Image
from covey.models.checkpoint import has_weights, saved_policy
from covey.models.export import copy_whole, remove_local_paths, save_in_dtype, save_whole
from covey.models.source import ModelSource, inspect_model
from covey.models.start import open_start
from covey.models.streaming import MergedPolicy
from covey.monitor.diagnosis import RunHistory
from covey.monitor.model_card import model_card
from covey.rollout.tokenization import ChatTokenizer
from covey.run import Checkpoint, RunFolder
from covey.runtime import files, hub_commits
from covey.training import components
from covey.training.teachers import TeacherPool
from covey.types import Evaluation, Example


def evaluate(settings: Settings, checkpoint: Checkpoint | None, progress: Progress) -> Evaluation:
    """Evaluate the settings' model, or a run's checkpoint, on the held-out data."""
    step = checkpoint.step if checkpoint else 0
    if not settings.data.held_out:
        raise InputError("data.eval is not set. Name held-out data, as in data.eval=test.jsonl.")
    with _pinned_job(checkpoint) as job:
        source, to_load = _find_model(settings, checkpoint)
        settings = components.with_room_to_reason(settings, source)
        grader = job.grader(settings)
        trained: list[Example] = []
        set_aside: list[Example] = []
        if settings.data.holdout and settings.data.eval is None:
            trained, set_aside = components.split_rows(settings)
        elif checkpoint:
            with suppress(InputError):  # A run can be evaluated when its training data is gone.
                trained, _ = components.split_rows(settings)
        sets = components.held_out_sets(settings, grader, set_aside, trained if checkpoint else [])
        chat = ChatTokenizer(source, settings.data)
        if checkpoint and set_aside:
            _warn_if_split_changed(settings, chat, trained, checkpoint)
        evaluator, longest = components.evaluator(settings, chat, sets, job)
        teacher_pool = TeacherPool(settings, source, has_learner=False)
        teachers = teacher_pool.teachers(settings, evaluator.generator, [], evaluator.sets, longest)
        progress.working("loading the model")
        teachers.open(job.resources)
        sampler = _sampler(settings, source, to_load, teachers.longest)
        progress.working("evaluating")
        evaluation = job.wait(evaluator.evaluate(sampler, teachers, None, 0, settings.steps))
        return replace(evaluation, step=step)


def _warn_if_split_changed(
    settings: Settings, chat: ChatTokenizer, trained: list[Example], checkpoint: Checkpoint
) -> None:
    """Warn if `data.holdout` may now pick rows that the checkpoint's run trained on."""
    record = stored.read_record(checkpoint.run_path) or {}
    known = {stage["data_fingerprint"] for stage in (record, *record.get("later_stages", []))}
    examples, _ = components.fit_to_context(settings, chat, trained, "data.train")
    if data.fingerprint(examples) not in known:
        logging.getLogger("covey").warning(
            "The prompts of data.train are not those that the run read. If its rows have changed, "
            "data.holdout may now take some that were trained on."
        )


def sample(
    settings: Settings,
    checkpoint: Checkpoint | None,
    prompt: str,
    count: int,
    temperature: float,
    images: Sequence[Image] = (),
) -> list[str]:
    """Return `count` replies to one prompt, from the settings' model or a run's checkpoint."""
    # It asks only once.
    settings = settings.model_copy(update={"env": None, "tools": [], "agent": None})
    fields = template_fields(settings.data)
    column = "image" if "image" in fields else "images"
    columns = {column: list(images)} if images else {}
    messages = [{"role": "user", "content": prompt}]
    examples = [Example("prompt", messages, columns=columns, source="PROMPT")]
    place_images(apply_templates(examples, settings.data), fields)
    with _pinned_job(checkpoint) as job:
        source, checkpoint = _find_model(settings, checkpoint)
        settings = components.with_room_to_reason(settings, source)
        chat = ChatTokenizer(source, settings.data)
        examples, longest = components.fit_to_context(settings, chat, examples, "PROMPT")
        sampler = _sampler(settings, source, checkpoint, longest)
        generator = components.single_turn_generator(settings, chat, count, temperature)
        [group] = job.wait(generator.generate(sampler, examples, 0, (settings.seed, "sample")))
    return [episode.text for episode in group.episodes]


def export(settings: Settings, checkpoint: Checkpoint, folder: Path, dtype: str = "auto") -> str:
    """Write the policy at a checkpoint as a whole model, with its tokenizer and a model card.

    Returns the model's dtype, with the reason for it if it is not the obvious one.
    """
    require_empty(folder)
    history = RunHistory.read(RunFolder(checkpoint.run_path))
    written = "float32" if dtype == "auto" else dtype
    lora, sampled_in = settings.lora, None
    if lora.merge or not lora.rank:  # With no adapter beside them, the weights were rounded.
        sampled_in = history.record.get("engine", {}).get("dtype")

    def write(into: Path) -> None:
        nonlocal written
        if needed is None and written == "float32" and not source.adapters:
            copy_whole(source, into)
        elif needed is None:
            policy = MergedPolicy(open_start(source, torch.float32))
            save_whole(policy, into, getattr(torch, written))
        else:
            policy = saved_policy(source, lora, checkpoint.path, nf4=bool(settings.quantize))
            written = save_in_dtype(policy, source, into, dtype, sampled_in)
        components.save_tokenizer(source, ChatTokenizer(source, settings.data), into)
        remove_local_paths(into)
        card = model_card(history, checkpoint.step, written)
        (into / "README.md").write_text(card, encoding="utf-8")

    with _pinned_job(checkpoint):
        source, needed = _find_model(settings, checkpoint)
        # No rename can replace a mount point, or the folder that a shell is in.
        (files.fill_folder if folder.is_dir() else files.write_folder)(folder.resolve(), write)
    return written


def require_empty(folder: Path) -> None:
    """Refuse to export to anything but a new or empty folder."""
    if folder.is_file() or not files.is_empty(folder):
        raise InputError(f"{folder} is not empty. Name a new folder.")


@contextmanager
def _pinned_job(checkpoint: Checkpoint | None) -> Iterator[components.Job]:
    """A job that stays on the hub commits of the checkpoint's run."""
    record = stored.read_record(checkpoint.run_path) if checkpoint else None
    with hub_commits.pinned((record or {}).get("commits", {})), components.open_job() as job:
        yield job


def _find_model(
    settings: Settings, checkpoint: Checkpoint | None
) -> tuple[ModelSource, Checkpoint | None]:
    """The model to load, and the checkpoint if its weights are to be loaded on top.

    Refuses a checkpoint that was trained from another model.
    """
    if checkpoint is None:
        return components.model_source(settings), None
    folder = RunFolder(checkpoint.run_path)
    if stored.is_placeholder(settings.tokenizer):
        settings = settings.model_copy(update={"tokenizer": str(folder.model_path)})
    if stored.is_placeholder(settings.model):
        # The starting model existed only in Python, but the run's result is a whole model.
        if (
            folder.model_step() != checkpoint.step
            or not (folder.model_path / "config.json").exists()
        ):
            raise InputError(
                f"model: {settings.model} was given from Python, and the run keeps only its name. "
                "Pass it again from Python."
            )
        return inspect_model(str(folder.model_path), None, (), settings.trust_remote_code), None
    adapter = checkpoint.path / ADAPTER_FOLDER
    if not has_weights(checkpoint.path) and not adapter.exists():
        raise InputError(
            f"{checkpoint.path} has no copy of its weights, which only Tinker holds. "
            f"Name another checkpoint, or the finished model, as model={folder.model_path}."
        )
    source, record = components.model_source(settings), stored.read_record(folder.path) or {}
    if settings.lora.rank and source.fingerprint != record.get("model_fingerprint"):
        raise InputError(
            f"{folder.path} was trained from other weights than `model` and `adapters` now hold, "
            f"and its checkpoints fit only those. Its finished result is in {folder.model_path}."
        )
    if changes := _model_changes(settings, source, record):
        raise InputError(
            f"{folder.path} was trained from another model than the settings now name:\n"
            + "".join(f"  {change}\n" for change in changes)
            + f"Restore the model, or use the run's finished result in {folder.model_path}."
        )
    if adapter.exists():
        return replace(source, adapters=(str(adapter.absolute()),)), None
    return source, checkpoint


def _model_changes(settings: Settings, source: ModelSource, record: dict[str, Any]) -> list[str]:
    """Each way in which the starting model differs from the one that the run recorded."""
    then, exempt = record.get("identity", {}), []
    if not then:
        return []
    if settings.tokenizer != record.get("tokenizer"):  # The user's choice, or the run's own copy.
        exempt += ["tokenizer:", "model: end tokens"]
    if not settings.lora.rank:  # The checkpoint replaces every weight.
        exempt += ["model: weights"]
    return [
        f"{label} was {then[label]}, and is now {now}"
        for label, now in source.identity.items()
        if then.get(label, now) != now and not label.startswith(tuple(exempt))
    ]


def _sampler(
    settings: Settings, source: ModelSource, checkpoint: Checkpoint | None, longest: int
) -> Sampler:
    """Load the model, with no learner, and return its exact sampler."""
    engine = Engine(
        source,
        settings.lora if checkpoint else None,
        longest=longest,
        device=settings.device,
        dtype=settings.dtype,
        quantize=settings.quantize,
        learns=False,
    )
    if checkpoint:
        engine.restore(checkpoint.path)
    return engine.exact_sampler()
