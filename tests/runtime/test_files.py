import os
import stat

import pytest
import torch
from safetensors.torch import save_file

from covey.runtime import files


def weights(folder):
    save_file({"weight": torch.ones(1)}, folder / "model.safetensors")


@pytest.mark.parametrize("write", [files.write_folder, files.fill_folder])
def test_files_get_the_modes_that_the_umask_allows(write, tmp_path):
    before = os.umask(0o027)
    try:
        write(tmp_path, weights)
    finally:
        os.umask(before)
    assert stat.S_IMODE((tmp_path / "model.safetensors").stat().st_mode) == 0o640


def test_a_filled_folder_stays_in_place_and_a_failure_leaves_it_empty(tmp_path):
    def failing(folder):
        weights(folder)
        raise KeyboardInterrupt

    inode = tmp_path.stat().st_ino
    with pytest.raises(KeyboardInterrupt):
        files.fill_folder(tmp_path, failing)
    assert not list(tmp_path.iterdir())
    files.fill_folder(tmp_path, weights)
    assert [entry.name for entry in tmp_path.iterdir()] == ["model.safetensors"]
    assert tmp_path.stat().st_ino == inode
