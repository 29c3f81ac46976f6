"""A split model saves, restores, merges, sends and exports as one process does."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.distributed import checkpoint as dcp

from covey.config.settings import LoraSettings
from covey.errors import InputError
from covey.models import checkpoint, tensor_files
from covey.models.dtensors import local_box, local_shard
from covey.models.loading import CPU, load_model
from covey.models.sharding.loading import load_sharded
from covey.seeds import derive
from tests.models import starts
from tests.models.sharding import support

pytestmark = [pytest.mark.backends, pytest.mark.filterwarnings("ignore:::peft")]

LORAS = {"lora": {"rank": 4}, "all": {"rank": 0}, "merge": {"rank": 4, "merge": True}}


def opened(source, lora, layout=None):
    """The model of one process, or on a rank, of this layout."""
    if layout is None:
        model = load_model(source, lora, CPU, torch.float32)
    else:
        model = load_sharded(source, lora, support.mesh(**layout), CPU, torch.float32)
    return checkpoint.TrainedModel(model, source, lora, seed=0)


def stir(trained, seed):
    for name, parameter in trained.parameters.items():
        generator = torch.Generator().manual_seed(derive(seed, name))
        noise = 0.1 * torch.randn(parameter.shape, generator=generator)
        local_shard(parameter).add_(noise[local_box(parameter)])


def changed(source, lora, layout=None):
    """A model after the same made-up training under any layout."""
    trained = opened(source, lora, layout)
    stir(trained, 1)
    if lora.merge:
        trained.merge(1)
        stir(trained, 2)
    return trained


def save(trained, folder):
    """Save the model, and an optimizer's state that is made from its weights."""
    trained.save(folder)
    state = {f"{name}/exp_avg": 2 * p.detach() for name, p in trained.parameters.items()}
    state |= {f"{name}/step": torch.tensor(7.0) for name in trained.parameters}
    checkpoint.save_tensors(state, folder / "optimizer.safetensors", split=trained.is_split)


def restored(source, lora, folder, layout=None):
    """All that a model has after it has read a checkpoint, as whole tensors."""
    trained = opened(source, lora, layout)
    trained.restore(folder)
    parts = (
        trained.parameters,
        trained.merged,
        checkpoint.read_optimizer(folder, trained.parameters),
    )
    found = [{name: support.whole(t).detach() for name, t in part.items()} for part in parts]
    return [*found, trained.send(dict, torch.float32)]


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return starts.family("qwen3_moe", vocab_size=57, **starts.EXPERTS)(tmp_path_factory.mktemp("m"))


@pytest.mark.parametrize(
    ("lora", "layouts"),
    [
        ("lora", [{}, {"tp": 2, "ep": 4}, {"strategy": "ddp", "ep": 4}]),
        ("all", [{"tp": 2}, {"ep": 2}, {"strategy": "ddp", "tp": 2}]),
        ("merge", [{"tp": 2}, {"ep": 2}]),
    ],
)
def test_a_layout_reads_what_one_process_or_another_wrote(ranks, mixture, tmp_path, lora, layouts):
    lora, previous = LoraSettings(**LORAS[lora]), tmp_path
    save(changed(mixture, lora), tmp_path)
    expected = restored(mixture, lora, tmp_path)
    for index, layout in enumerate(layouts):
        torch.testing.assert_close(
            ranks.run(restored, mixture, lora, previous, layout)[0], expected
        )
        previous = tmp_path / str(index)
        ranks.run(lambda to, layout: save(changed(mixture, lora, layout), to), previous, layout)
        torch.testing.assert_close(restored(mixture, lora, previous), expected)
        assert {file.suffix for file in previous.rglob("*") if file.is_file()} == {".safetensors"}


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_torch_reads_the_shards_and_a_lost_or_cut_one_is_noticed(ranks, mixture, tmp_path):
    lora = LoraSettings(rank=0)

    def save_in_small_files():
        before, tensor_files._SMALLEST_FILE = tensor_files._SMALLEST_FILE, 1
        save(changed(mixture, lora, {"tp": 2}), tmp_path)
        tensor_files._SMALLEST_FILE = before

    ranks.run(save_in_small_files)
    expected = {name: p.detach() for name, p in changed(mixture, lora).parameters.items()}
    found = {name: torch.empty_like(tensor) for name, tensor in expected.items()}
    reader = dcp.HuggingFaceStorageReader(str(tmp_path / "weights"))
    dcp.load(found, storage_reader=reader, no_dist=True)
    torch.testing.assert_close(found, expected, atol=0, rtol=0)

    first, second, *_ = files = sorted((tmp_path / "weights").iterdir())
    assert len(files) > 4
    first.unlink()
    with pytest.raises(InputError, match="damaged"):
        opened(mixture, lora).restore(tmp_path)
    second.write_bytes(second.read_bytes()[:-4])
    with pytest.raises(InputError, match=f"{second.name} is damaged"):
        opened(mixture, lora).restore(tmp_path)


def test_an_optimizer_with_no_state_is_a_file_that_start_from_can_copy(ranks, tmp_path):
    ranks.run(lambda: checkpoint.save_tensors({}, tmp_path / "optimizer.safetensors", split=True))
    assert [file.is_file() for file in tmp_path.iterdir()] == [True]
    assert not checkpoint.read_optimizer(tmp_path, {})


def contents(folder):
    """An export's tensors and configs by file. Sets, which PEFT writes in any order, are sorted."""
    configs = {file.name: json.loads(file.read_text()) for file in folder.glob("*.json")}
    if adapter := configs.get("adapter_config.json"):
        adapter["target_modules"].sort()
        if adapter["target_parameters"]:
            adapter["target_parameters"].sort()
    tensors = {file.name: load_file(file) for file in folder.glob("*.safetensors")}
    return sorted(file.name for file in folder.iterdir()), configs, tensors


@pytest.mark.parametrize(
    ("kind", "lora", "layout"),
    [
        ("a file for each expert", "lora", {"tp": 2, "ep": 4}),
        ("a file for each expert", "merge", {"ep": 2}),
        ("tied", "all", {"tp": 2}),
        ("renamed, with towers", "lora", {}),
        ("renamed, with towers", "all", {}),
        ("adapters", "lora", {}),
    ],
)
def test_ranks_export_what_one_process_does(ranks, tmp_path, kind, lora, layout):
    source, lora = starts.STARTS[kind](tmp_path / "start"), LoraSettings(**LORAS[lora])
    alone, split = tmp_path / "alone", tmp_path / "split"
    for folder in (alone, split):
        folder.mkdir()
    changed(source, lora).export(alone)
    ranks.run(lambda: changed(source, lora, layout).export(split))
    (*found, tensors), (*expected, expected_tensors) = contents(split), contents(alone)
    assert found == expected
    torch.testing.assert_close(tensors, expected_tensors)


def test_a_send_that_fails_on_the_first_rank_leaves_no_rank_waiting(ranks, mixture):
    def send_twice():
        trained = changed(mixture, LoraSettings(rank=4), {})
        try:
            trained.send(lambda tensors: Path(next(tensors)[0]).read_bytes(), torch.float32)
        except FileNotFoundError:
            return len(trained.send(dict, torch.float32))
        return trained.send(dict, torch.float32)

    saved = load_file(Path(mixture.name, "model.safetensors"))
    assert ranks.run(send_twice) == [len(saved), None, None, None]
