import pytest
import torch

from covey.errors import InputError
from covey.kernels import hardware
from covey.runtime.machine import container_headroom, container_limits


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def test_a_limit_on_an_ancestor_group_counts_and_so_does_reclaimable_cache(tmp_path):
    job = "sys/fs/cgroup/slurm/job"
    write(
        tmp_path,
        {
            "proc/self/cgroup": "0::/slurm/job/task\n",
            f"{job}/memory.max": "1000\n",
            f"{job}/memory.current": "700\n",
            f"{job}/memory.stat": "anon 500\ninactive_file 150\n",
            f"{job}/task/memory.max": "max\n",
        },
    )
    assert container_headroom(tmp_path) == [450]
    assert container_limits(tmp_path) == [1000]


def test_a_version_1_container_sees_only_the_top_group(tmp_path):
    top = "sys/fs/cgroup/memory"
    write(
        tmp_path,
        {
            "proc/self/cgroup": "5:cpu,cpuacct:/docker/a\n4:memory:/docker/a\n",
            f"{top}/memory.limit_in_bytes": "2000\n",
            f"{top}/memory.usage_in_bytes": "500\n",
            f"{top}/memory.stat": "total_inactive_file 100\n",
        },
    )
    assert container_headroom(tmp_path) == [1600]
    assert container_limits(tmp_path) == [2000]


@pytest.mark.parametrize(
    ("features", "dtype"),
    [({"avx2": True}, torch.float32), ({"avx512_bf16": True}, torch.bfloat16)],
)
def test_auto_is_bfloat16_only_where_the_cpu_has_it(monkeypatch, features, dtype):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    assert hardware.choose_dtype("auto", torch.device("cpu")) == dtype


@pytest.mark.parametrize(
    ("features", "pays"),
    [
        ({"avx512_vnni": True}, True),
        ({"avx2": True}, False),
        ({"avx512_vnni": True, "amx_bf16": True}, True),
    ],
)
def test_int8_pays_with_vnni(monkeypatch, features, pays):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
    assert hardware.int8_pays(torch.device("cpu")) == pays
    assert not hardware.int8_pays(torch.device("cuda"))


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_a_missing_device_is_refused():
    with pytest.raises(InputError, match="no cuda device"):
        hardware.choose_device("cuda")
