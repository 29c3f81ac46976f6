"""Running out of memory: how to tell, how to make room, and what to say."""

import errno
import gc
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol
from weakref import WeakSet

import torch

from covey.errors import RunError

# Only CUDA's allocator has an exception of its own. These are the CPU's, MPS's and libraries'.
_SYMPTOMS = ("DefaultCPUAllocator", "out of memory", "std::bad_alloc", "ALLOC_FAILED")


class Borrower(Protocol):
    def release(self) -> None:
        """Free whatever is held only in case it is needed again."""


borrowers: WeakSet[Borrower] = WeakSet()
"""Those in this process who hold memory between their turns, which the next in turn may need."""


def reclaim() -> None:
    for borrower in list(borrowers):
        borrower.release()


def ran_out(error: BaseException) -> bool:
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    foreign = isinstance(error, RuntimeError) and not isinstance(error, RunError)
    return foreign and any(symptom in str(error) for symptom in _SYMPTOMS)


def recover(failed: str) -> None:
    """Call it outside the `except` block, whose traceback holds on to the failed tensors."""
    logging.getLogger("covey").warning("Out of memory while %s. Going on with less.", failed)
    reclaim()
    gc.collect()
    reclaim()  # What was just collected may have gone to a borrower.
    torch.cuda.empty_cache()


def exhausted(failed: str) -> RunError:
    return RunError(
        f"Out of memory while {failed}, which cannot be made any smaller. Close other programs on "
        "this device, or use shorter episodes (rollout.max_tokens), a lower lora.rank above 0, "
        'quantize = "nf4", or a smaller model.'
    )


@contextmanager
def needed_for(doing: str) -> Iterator[None]:
    """For work that has no batch to shrink."""
    try:
        yield
    except Exception as error:
        if ran_out(error):
            raise exhausted(doing) from error
        raise
