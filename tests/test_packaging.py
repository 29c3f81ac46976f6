"""covey as people install it: from a wheel or a git URL, away from the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from covey.cli.commands import complete_argument

ROOT = Path(__file__).parent.parent


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def files(package):
    found = (path for path in package.rglob("[!.]*") if path.is_file() and path.suffix != ".pyc")
    return {path.relative_to(package) for path in found}


@pytest.mark.backends
@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_an_installed_copy_is_whole_and_trains(kind, tiny_model, tmp_path):
    project, site = tmp_path / "project", tmp_path / "site"
    shutil.copytree(ROOT / "src", project / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, project)
    pip = (sys.executable, "-m", "pip")
    if kind == "wheel":
        run(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, project)
        [source] = tmp_path.glob("*.whl")
    else:
        git = ("git", "-C", project, "-c", "user.name=covey", "-c", "user.email=covey@localhost")
        for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Start"]):
            run(*git, *arguments)
        source = f"git+{project.as_uri()}"
    run(*pip, "install", "--no-deps", "--target", site, source)
    shutil.rmtree(project)

    assert files(site / "covey") == files(ROOT / "src/covey")
    away = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    assert str(site) in run(sys.executable, "-c", "import covey; print(covey.__file__)", **away)
    small = (f"model={tiny_model()}", "steps=1", "eval.limit=4")
    run(site / "bin/covey", "train", "arithmetic", *small, **away)
    for name in ("model/adapter_model.safetensors", "report.html"):
        assert (tmp_path / "runs/arithmetic" / name).is_file()


def test_the_shell_completes_commands_recipes_and_settings():
    def offered(line):
        words = {"COMP_WORDS": line, "COMP_CWORD": str(line.count(" "))}
        environment = os.environ | words | {"_COVEY_COMPLETE": "complete_bash"}
        return run(sys.executable, "-m", "covey", env=environment).split()

    assert offered("covey tr") == ["train"]
    assert offered("covey train arith") == ["arithmetic"]
    assert offered("covey train arithmetic optimizer.l") == ["optimizer.lr="]


def test_completion_offers_configs_and_folders_but_no_other_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine/mix").mkdir(parents=True)
    for name in ("mine/mine.toml", "mine/minutes.txt"):
        Path(name).touch()
    assert complete_argument("mine/mi") == ["mine/mine.toml", "mine/mix"]
