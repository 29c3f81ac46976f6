import math
import sys
from pathlib import Path

import pytest

import covey
from covey.errors import InputError
from covey.runtime import plugins


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """Without the files that other tests have loaded, some of which have the same names."""
    temporary = str(tmp_path.parent)

    def forget():
        for name, module in list(sys.modules.items()):
            if str(vars(module).get("__file__")).startswith(temporary):
                del sys.modules[name]

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [p for p in sys.path if not p.startswith(temporary)])
    forget()
    yield
    forget()


def write(name, code):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(code)


def refusal(spec):
    with pytest.raises(InputError) as caught:
        plugins.load(spec, "rewards")
    return str(caught.value)


def test_a_file_runs_once_however_it_is_named():
    write("mine.py", "a = []\nb = a\n")
    assert plugins.load("mine.py:a", "x") is plugins.load(f"{Path.cwd()}/./mine.py:b", "x")


def test_a_file_that_a_sibling_imported_does_not_run_again():
    write("lib/state.py", "calls = []\n")
    write("lib/user.py", "from state import calls\n")
    assert plugins.load("lib/user.py:calls", "x") is plugins.load("lib/state.py:calls", "x")


def test_the_running_script_does_not_run_again(monkeypatch):
    write("script.py", "raise SystemExit('ran twice')\n")
    monkeypatch.setattr(sys.modules["__main__"], "__file__", "script.py", raising=False)
    monkeypatch.setattr(sys.modules["__main__"], "judge", len, raising=False)
    assert plugins.load("script.py:judge", "x") is len


def test_siblings_import_early_and_late_and_dataclasses_work():
    write("lib/early.py", "A = 1\n")
    write("lib/late.py", "B = 2\n")
    write(
        "lib/my-rewards.py",
        "from __future__ import annotations\nimport dataclasses, early\n"
        "@dataclasses.dataclass\nclass Box:\n    a: int = early.A\n"
        "def total():\n    import late\n    return Box().a + late.B\n",
    )
    assert plugins.load("lib/my-rewards.py:total", "x")() == 3


def test_files_of_the_same_name_stay_apart_and_hide_no_library():
    write("a/math.py", "value = 'a'\n")
    write("b/math.py", "value = 'b'\n")
    assert [plugins.load(f"{d}/math.py:value", "x") for d in "ab"] == ["a", "b"]
    assert sys.modules["math"] is math
    assert sys.path[-2:] == [str(Path(d).resolve()) for d in "ab"]


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("mine.py", "file.py:name"),
        ("mine:judge", "file.py:name"),
        ("lib/mine:judge", "file.py:name or package.module:name"),
        ("json.nothing:judge", "there is no module 'json.nothing'"),
        ("json:lodas", "Did you mean 'loads'?"),
        ("mien.py:judge", "Did you mean 'mine.py'?"),
        ("nowhere/mine.py:judge", "there is no file nowhere/mine.py"),
        ("mine.py:jugde", "Did you mean 'judge'?"),
    ],
)
def test_a_wrong_spec_gets_the_fix(spec, expected):
    write("mine.py", "def judge(): ...\n")
    message = refusal(spec)
    assert message.startswith("rewards: ")
    assert expected in message


@pytest.mark.parametrize(
    ("line", "kind"),
    [
        ("1 / 0", "ZeroDivisionError"),
        ("def (", "SyntaxError"),
        ("import not_installed_here", "ModuleNotFoundError"),
        ("import importlib; importlib.import_module('not_installed_here')", "ModuleNotFoundError"),
        ("raise SystemExit(3)", "SystemExit"),
    ],
)
def test_an_error_on_import_shows_only_the_users_code(line, kind):
    write("broken.py", f"judge = 1\n{line}\n")
    message = refusal("broken.py:judge")
    assert 'broken.py", line 2' in message
    assert kind in message
    assert message.count("File ") == 1
    assert str(Path(covey.__file__).parent) not in message


def test_a_mended_file_loads():
    write("mine.py", "a = 1/0\n")
    refusal("mine.py:a")
    write("mine.py", "a = 1/1\n")
    assert plugins.load("mine.py:a", "x") == 1


def test_a_module_of_a_package_loads_and_its_own_missing_import_is_shown():
    write("installed/good.py", "value = 4\n")
    write("installed/bad.py", "import not_installed_here\n")
    write("installed/__init__.py", "")
    sys.path.append(str(Path.cwd()))
    assert plugins.load("installed.good:value", "x") == 4
    assert "import not_installed_here" in refusal("installed.bad:value")


@pytest.mark.parametrize("first", ["mine.py:a", "user.py:a"])
def test_an_edited_file_runs_again(first):
    write("mine.py", "a = [1]\n")
    write("user.py", "from mine import a\n")
    assert plugins.load(first, "x") is plugins.load("mine.py:a", "x")
    write("mine.py", "a = [2]\n")
    assert plugins.load("mine.py:a", "x") == [2]
    assert plugins.load("mine.py:a", "x") is sys.modules["mine"].a
