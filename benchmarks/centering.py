"""Score centering against a noisy sampler, after Marek and Ryabinin (arXiv 2609.20807).

The sampler's frozen weights carry fixed Gaussian noise, and it gets the learner's adapter at every
sync. The learner and the evaluation use the clean model. The same command resumes.
"""

import argparse
import multiprocessing
import os
import statistics
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import torch
from transformers import AutoModelForCausalLM
from transformers.utils.logging import disable_progress_bar

from benchmarks import counting, results
from benchmarks.results import Record
from covey.config import load
from covey.config.settings import Settings
from covey.contracts import Progress, Sampler
from covey.engine.assembly import Engine
from covey.models.source import inspect_model
from covey.seeds import derive
from covey.training.build import training

METHODS = {
    "uncorrected": {"weight": "none", "centering": 0},
    "TIS": {"weight": "tis", "centering": 0},
    "centering": {"weight": "none", "centering": 32},
    "both": {"weight": "tis", "centering": 32},
}
STEPS = {"tiny": 150, "smol": 25}
NOISES = {"tiny": (0.045, 0.21), "smol": (0.016, 0.072)}
"""Mild and severe: on the first step, `gap/abs_mean` is about 0.1 and 0.5."""


@dataclass(frozen=True)
class Trial:
    model: str
    method: str
    noise: float
    """The noise's standard deviation, as a share of each matrix's own."""
    seed: int
    steps: int
    overrides: list[str]


def run(trial: Trial) -> Record:
    start = perf_counter()
    disable_progress_bar()
    with TemporaryDirectory() as temporary:
        folder = Path(temporary)
        own = {
            "out": str(folder / "run"),
            "seed": trial.seed,
            "steps": trial.steps,
            "algorithm": METHODS[trial.method],
            "eval": {"at_start": False, "every": 0},
            "sampler": {"precision": "same"},
        }
        config = counting.config(folder / "clean") if trial.model == "tiny" else "arithmetic"
        settings = load(config, trial.overrides, own)
        with training(settings, Progress()) as loop:
            sampler = noisy_sampler(settings, trial.noise, folder / "noisy")
            replace(loop, sampler=sampler).run()
        metrics = loop.folder.metrics()
    curves = {name: [step[name] for step in metrics] for name in ("reward", "gap/abs_mean")}
    ending = {"held_out": metrics[-1]["eval/reward"], "seconds": perf_counter() - start}
    return {"trial": asdict(trial), **curves, **ending}


def noisy_sampler(settings: Settings, noise: float, folder: Path) -> Sampler:
    """A second engine's sampler. The noise depends on the seed, so every method meets the same."""
    if not settings.lora.rank:
        raise SystemExit("lora.rank must be above 0: a sync of all weights would undo the noise.")
    clean = inspect_model(str(settings.model))
    model = AutoModelForCausalLM.from_pretrained(clean.name, dtype=torch.float32)
    generator = torch.Generator().manual_seed(derive(settings.seed, "noise"))
    for weight in model.requires_grad_(False).parameters():
        if weight.ndim == 2:
            weight += noise * weight.std() * torch.randn(weight.shape, generator=generator)
    model.save_pretrained(folder)
    clean.tokenizer.save_pretrained(folder)
    engine = Engine(
        inspect_model(str(folder)),
        settings.lora,
        longest=clean.context or settings.rollout.max_tokens,
        device=settings.device,
        dtype=settings.dtype,
        precision=settings.sampler.precision,
    )
    return engine.sampler()


def run_missing(trials: list[Trial], path: Path, jobs: int) -> list[Record]:
    """Every trial's record: from `path` if it is there, and else run and added to it."""
    done = [record for record in results.read(path) if Trial(**record["trial"]) in trials]
    missing = [t for t in trials if asdict(t) not in [record["trial"] for record in done]]
    print(f"{len(missing)} of {len(trials)} runs to do; results in {path}", flush=True)
    os.environ["OMP_NUM_THREADS"] = "1"  # The workers inherit it.
    pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"))
    try:
        for future in as_completed([pool.submit(run, trial) for trial in missing]):
            done.append(record := future.result())
            results.append(path, record)
            trial, held_out = Trial(**record["trial"]), record["held_out"]
            print(
                f"{len(done)}/{len(trials)} seed {trial.seed}, noise {trial.noise:g}, "
                f"{trial.method}: first gap {record['gap/abs_mean'][0]:.3f}, "
                + ("" if held_out is None else f"held out {held_out:.3f}, ")
                + f"{record['seconds']:.0f} s",
                flush=True,
            )
    finally:
        pool.shutdown(cancel_futures=True)
    return done


def arrange(records: list[Record]) -> dict[float, dict[str, list[Record]]]:
    """By noise, and then by method."""
    arranged: dict[float, dict[str, list[Record]]] = {}
    order = list(METHODS).index
    for record in sorted(records, key=lambda r: (r["trial"]["noise"], order(r["trial"]["method"]))):
        trial = record["trial"]
        arranged.setdefault(trial["noise"], {}).setdefault(trial["method"], []).append(record)
    return arranged


def report(records: list[Record]) -> str:
    rows = [["Noise", "Method", "First gap", "Last gap", "Training, last fifth", "Held out"]]
    for noise, methods in arrange(records).items():
        for method, runs in methods.items():
            fifth = max(len(runs[0]["reward"]) // 5, 1)
            columns = [
                [run["gap/abs_mean"][0] for run in runs],
                [run["gap/abs_mean"][-1] for run in runs],
                [statistics.fmean(run["reward"][-fifth:]) for run in runs],
                [run["held_out"] for run in runs],
            ]
            rows.append([f"{noise:g}", method, *(results.spread(c, 3) for c in columns)])
    return results.table(rows)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.centering", description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="covey's settings")
    parser.add_argument("--model", choices=STEPS, default="tiny")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--noises", nargs="+", type=float, help="shares of each matrix's std")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--steps", type=int, help=f"by default {STEPS}")
    parser.add_argument("--jobs", type=int, default=1, help="single-threaded worker processes")
    parser.add_argument("--out", type=Path, default=results.FOLDER)
    parser.add_argument("--calibrate", action="store_true", help="only each noise's first gap")
    args = parser.parse_args()
    if args.calibrate:
        args.methods, args.steps = ["uncorrected"], 1
        args.overrides.append("data.eval=null")
    trials = [
        Trial(args.model, method, noise, seed, args.steps or STEPS[args.model], args.overrides)
        for seed in args.seeds
        for noise in args.noises or NOISES[args.model]
        for method in args.methods
    ]
    path = args.out / f"centering-{'calibration' if args.calibrate else args.model}.jsonl"
    records = run_missing(trials, path, args.jobs)
    if not args.calibrate:
        from benchmarks.plot import draw_centering  # The workers have no use for matplotlib.

        print(f"\n{report(records)}\n\nPlot: {path.with_suffix('.svg')}")
        draw_centering(arrange(records), path.with_suffix(".svg"))


if __name__ == "__main__":
    main()
