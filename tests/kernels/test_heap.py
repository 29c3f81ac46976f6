import platform
import subprocess
import sys

import pytest
import torch

from covey.kernels.native import heap
from tests.kernels.twins import assert_twins

on_glibc = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only its heap is tuned")

START = """
import mmap
import torch
from covey.kernels import choose
from covey.kernels.attention import AttentionSpec
from covey.kernels.kv_cache import NewPage

def resident():
    return int(open("/proc/self/statm").read().split()[1]) * mmap.PAGESIZE // 2**20

cpu = torch.device("cpu")
kernels = choose(cpu, torch.float32)
kernels.keep_freed_memory()
print(kernels.name)
"""


def mebibytes(script, start=START):
    """What it prints, in a process of its own, whose heap no other test has shaped."""
    done = subprocess.run([sys.executable, "-c", start + script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    name, figures = done.stdout.splitlines()
    if name != "native":
        pytest.skip("needs a C compiler and an x86 CPU")
    return map(int, figures.split())


@on_glibc
def test_freed_memory_is_kept_until_a_large_cache_needs_it():
    kept, with_cache = mebibytes("""
start = resident()
torch.ones(300 * 2**20, dtype=torch.uint8)
kept = resident() - start
cache = kernels.kv_cache([AttentionSpec(4, 4, 64, 0.125)] * 32, 2, 256, torch.float32, cpu)
cache.assign([NewPage(1, 0, 256)])
print(kept, resident() - start)
""")
    assert kept > 250
    assert with_cache < 50


@on_glibc
def test_large_logits_take_the_memory_of_the_last_ones():
    first, tenth = mebibytes("""
layer = kernels.linear(torch.ones(2**15, 4), None)
start, kept = resident(), []
layer(torch.ones(1024, 4))
first = resident() - start
for rows in range(1015, 1024):
    layer(torch.ones(rows, 4))
    kept.append(torch.ones(2**18))
print(first, resident() - start)
""")
    assert first > 100
    assert tenth < first + 30


@on_glibc
def test_the_last_logits_memory_is_given_up_when_it_is_not_wanted():
    after_recovery, with_smaller = mebibytes("""
from covey.kernels import hardware
layer = kernels.linear(torch.ones(2**15, 4), None)
start = resident()
layer(torch.ones(2048, 4))
hardware.recover("testing")
after_recovery = resident() - start
layer(torch.ones(2048, 4))
smaller = layer(torch.ones(300, 4))
print(after_recovery, resident() - start)
""")
    assert after_recovery < 30
    assert with_smaller < 70


def test_large_matrices_share_no_memory_while_any_view_of_one_lives(monkeypatch):
    monkeypatch.setattr(heap, "_LARGE_MATRIX_BYTES", 1)
    like = torch.empty(0)
    row = heap.empty_matrix(like, 8, 100).fill_(1)[3].detach()
    heap.empty_matrix(like, 8, 100).fill_(2)
    assert (heap.empty_matrix(like, 7, 100) == 2).all()  # That one's memory, and not the first's.
    assert heap.empty_matrix(like, 800, 100).fill_(4).sum() == 4 * 800 * 100
    assert (row == 1).all()


def test_logits_beside_the_heap_give_the_same_gradient(native, dtype, monkeypatch):
    monkeypatch.setattr(heap, "_LARGE_MATRIX_BYTES", 1)
    weight, targets = (torch.randn(131, 48) / 7).to(dtype), torch.randint(131, (13, 3))

    def call(kernels, x):
        return kernels.logprobs(kernels.linear(weight.to(x.dtype), None)(x), targets, 1.0)

    assert_twins(native, call, [torch.randn(13, 48).to(dtype)], dtype)


@on_glibc
def test_what_loading_frees_goes_back_to_the_system():
    script = (
        START.replace("kernels.keep_freed_memory()", "")
        + """
from covey.kernels.native import heap
torch.ones(6 * 2**20)  # Having freed this, glibc would put smaller blocks in its heap.
start = resident()
with heap.mapping_large_blocks():
    pairs = [(torch.ones(2**20), torch.ones(2**18)) for _ in range(40)]
    kept = [small for _, small in pairs]
    del pairs
print(resident() - start)
"""
    )
    [grown] = mebibytes(script, start="")
    assert 35 < grown < 80
