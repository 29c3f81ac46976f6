"""Check the GPU kernels against their references: python -m benchmarks.gpu.kernel_check JOB.json

covey checks each variant of a kernel at its first use. So this samples and learns with one layer of
each shape, which checks the variants that W4 uses, and leaves them in Triton's compile cache.
"""

import asyncio
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from benchmarks import random_models, results
from covey.config.settings import LoraSettings, OptimizerSettings
from covey.engine.assembly import Engine
from covey.kernels import hardware
from covey.kernels.triton import TritonKernels, recurrent
from covey.kernels.triton.checks import CheckResult, Checks
from covey.models.source import inspect_model
from covey.types import Request, Sampling, TrainSequence

_PROMPT = tuple(range(2, 22))
_SAMPLINGS = (Sampling(), Sampling(temperature=0.7, top_k=20, top_p=0.9))
_MEMORY = 2**30
"""The engine's budget, which leaves the card to the models that are built meanwhile."""


def use_dense_kernels(shape: str, device: str, dtype: str) -> TritonKernels:
    """Sample a few tokens and learn from them, and return the kernels that did it."""
    sizes = random_models.SHAPES[shape] | {"num_hidden_layers": 1}
    tokenizer = random_models.word_tokenizer(sizes["vocab_size"])
    model = random_models.build(sizes, tokenizer, hardware.choose_device(device))
    source = inspect_model(model, tokenizer)
    engine = Engine(source, LoraSettings(), longest=64, device=device, dtype=dtype, memory=_MEMORY)
    if not isinstance(kernels := engine.network.kernels, TritonKernels):
        raise SystemExit(f"covey chose the {kernels.name} kernels, so Triton's are not checked.")
    sampler, learner = engine.sampler(), engine.learner(OptimizerSettings())
    sampler.load(learner.weights(0))

    async def sample_group(sampling: Sampling) -> list[TrainSequence]:
        requests = [Request(_PROMPT, seed, 4, 0, sampling) for seed in range(2)]
        replies = [each.tokens for each in await asyncio.gather(*map(sampler.sample, requests))]
        return [_train_sequence(reply, sampling) for reply in replies]

    batch = [each for sampling in _SAMPLINGS for each in asyncio.run(sample_group(sampling))]
    learner.backward(batch, lambda _, scores: -scores.logprobs.mean())
    return kernels


def _train_sequence(reply: list[int], sampling: Sampling) -> TrainSequence:
    mask = [0] * len(_PROMPT) + [1] * len(reply)
    return TrainSequence([*_PROMPT, *reply], mask, torch.tensor(reply)[:, None], sampling)


def check_recurrent_kernels(checks: Checks, device: torch.device, dtype: torch.dtype) -> None:
    """Check the kernels that only hybrid models use, for a few heads of Qwen3.5's size."""
    checks.passes(recurrent.CONVOLVE_STEP, (dtype, dtype, None, 1024, 4, True), device)
    for delta_rule in (True, False):
        checks.passes(recurrent.SCAN_STEP, (dtype, 2, 4, 128, 128, delta_rule), device)


def table(checks: Sequence[CheckResult]) -> str:
    """A row for each kernel: its variants' largest error, and the first failure among them."""
    rows = [["Kernel", "Variants", "Error", "Tolerance", "Result"]]
    for name in sorted({check.name for check in checks}):
        variants = [check for check in checks if check.name == name]
        worst = max(variants, key=lambda check: (bool(check.failure), check.error))
        result = f"FAILED for {worst.variant}: {worst.failure}" if worst.failure else "passed"
        rows.append(
            [name, str(len(variants)), f"{worst.error:.2g}", f"{worst.tolerance:g}", result]
        )
    return results.table(rows)


def main(job: dict[str, Any]) -> None:
    for shape in job["shapes"]:
        kernels = use_dense_kernels(shape, job["device"], job["dtype"])
    device = hardware.choose_device(job["device"])
    check_recurrent_kernels(kernels.checks, device, hardware.choose_dtype(job["dtype"], device))
    print(table(kernels.checks.results))  # Every engine in a process has the same kernels.
    if kernels.checks.failed:
        raise SystemExit(f"Their references replace: {', '.join(kernels.checks.failed)}.")


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_text()))
