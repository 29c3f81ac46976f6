"""What makes the user's code another experiment, and what does not."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from covey.config import load
from covey.run import user_code
from covey.run.user_code import code_identity, tracking_state
from covey.runtime import plugins

IMPORTS = """\
import collections, dataclasses, functools, heapq, operator, os, re, tempfile, threading, time
import types, numpy
"""


@pytest.fixture(autouse=True)
def fresh_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(plugins, "_loaded", {})
    monkeypatch.setattr(plugins, "_contents", {})
    monkeypatch.setattr(user_code, "_past_runs", {})
    yield
    forget_modules(tmp_path)


def forget_modules(folder):
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__")).startswith(str(folder)):
            del sys.modules[name]


def identity(**settings):
    return code_identity(load({"model": "m"} | settings))


@pytest.fixture(params=["file", "no file"])
def defined(request):
    """Runs a script as `python train.py` or as a notebook does, and gives its `judge`."""

    def run(source):
        source = f"{IMPORTS}{source}\nif False: covey.train()\n"
        namespace, file = {"__name__": "__main__"}, "<cell>"
        if request.param == "file":
            namespace["__file__"] = file = str(Path("train.py").resolve())
            Path(file).write_text(source)
        else:
            namespace["_ih"] = [source]
        exec(compile(source, file, "exec"), namespace)
        return namespace["judge"]

    return run


CLASS = "class J:\n def __init__(self, n): self.n = n\n def __call__(self, c): return self.n\n"


@pytest.mark.parametrize(
    "source",
    [
        "judge = lambda c: $",
        "other, judge = (lambda c: 5), (lambda c: $)",
        "S = $\ndef judge(c): return [S for _ in c]",
        "def judge(c, s=$): return s",
        "judge = (lambda s: lambda c: s)($)",
        "judge = functools.partial(lambda c, s: s, s=$)",
        "@functools.cache\ndef h(c): return $\ndef judge(c): return h(c)",
        "T = {'a': lambda: $}\ndef judge(c): return T[c]()",
        "T = {'a': 1}\ndef judge(c): return T.get(c, $)",
        "T = {'a': $}\ndef judge(c): return T.get(c)",
        "T = {'a': $}\ndef judge(c): return sum(T.values())",
        "T = {'values': 1, 'a': $}\ndef judge(c): return sum(T.values())",
        "T = {'a': 0, 'ab': $}\ndef judge(c): return T.get('a' + c)",
        "T = {'items': $}\ndef judge(c): return T['items']",
        "T = [str(n) for n in range(5000)]\nT[1] = $\ndef judge(c): return c in T",
        "T = [0, $]\ndef judge(c): return T[1]",
        "T = {'s': $, 'n': 0}\ndef judge(c):\n T['n'] += 1\n return T['s']",
        "T = [$]\ndef judge(c):\n own = T.copy()\n own.append(c)\n return own",
        "T = [$]\nL = []\ndef f(a, b): a.append(b)\ndef judge(c): f(L, T)",
        "R = re.compile('a$')\ndef judge(c): return R.search(c)",
        "find = re.compile('a$').search\ndef judge(c): return find(c)",
        "A = numpy.array([0, $])\ndef judge(c): return A.sum()",
        "args = types.SimpleNamespace(s=$)\ndef judge(c): return args.s",
        "@dataclasses.dataclass(slots=True)\nclass C: s: int\nC = C($)\ndef judge(c): return f(C)",
        CLASS + "judge = J($)",
        CLASS + "judge = J($).__call__",
        CLASS + " def set(self, n): self.n = n\njudge = J(0)\njudge.set($)",
        "class B:\n S = $\nclass judge(B):\n def __call__(self, c): return self.S",
        *(
            f"{name} = {value}\ndef judge(c): return {name}"
            for name, value in [
                ("PAT", "re.compile('$')"),
                ("T", "{'pass': $, 'fail': 0}"),
                ("KEY", "'a$'"),
                ("SECRET", "$"),
                ("PASS_MARK", "$"),
                ("HEADERS", "['## $']"),
                ("FINAL_TOKEN", "'$'"),
                ("P", "'/usr/v$/gold.json'"),
                ("P", "os.path.abspath('v$/gold.json')"),
                ("V", "os.environ.get('UNSET', '$')"),
                ("F", "numpy.vectorize(lambda c: $)"),
                ("D", "collections.defaultdict(lambda: $)"),
                ("G", "operator.itemgetter('a$')"),
            ]
        ),
        CLASS.replace("return self.n", "self.n *= 0.9") + "judge = J($)",
        "def judge(c):\n key = 'field' + 'x' * $\n return key",
    ],
)
def test_another_value_or_other_code_is_noticed(defined, source):
    def of(value):
        return identity(rewards=[defined(source.replace("$", value))])

    assert of("1") == of("1") != of("2")


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("def judge(c): return 1", '\n# Why.\ndef judge(c):\n  """Doc."""\n\n  return (1)'),
        ("steps = 20\ndef judge(c): return 1", "steps = 40\ndef judge(c): return 1"),
        *(
            (source.replace("$", "abc1"), source.replace("$", "abc2"))
            for source in [
                "a = types.SimpleNamespace(s=1, out='$')\ndef judge(c): return a.s",
                "a = {'s': 1, 'out': '$'}\ndef judge(c): return a['s'] + a.get('s')",
                "API_KEY = '$'\ndef judge(c): return API_KEY",
                "def judge(c, password='$'): return 1",
                "U = 'http://host/?api_key=$'\ndef judge(c): return U",
                "T = time.monotonic()\nL = threading.Lock()\ndef judge(c): return T, L",
                "D = tempfile.mkdtemp(dir='.')\nF = D + '/a'\ndef judge(c): return F",
            ]
        ),
    ],
)
def test_what_cannot_change_a_result_may_change(defined, before, after):
    assert identity(rewards=[defined(before)]) == identity(rewards=[defined(after)])


@pytest.mark.parametrize(
    "source",
    [
        "L = []\ndef judge(c): L.append(c)",
        "L = []\njudge = lambda c: L.append(c) or 1",
        "L = []\ndef judge(c): [L.append(x) for x in c]",
        "D = {}\ndef judge(c): D[c] = 1",
        "D = collections.Counter()\ndef judge(c): D[c] += 1",
        "D = collections.Counter()\ndef judge(c): D['calls'] += 1",
        "D = collections.defaultdict(list)\ndef judge(c): D[c].append(1)",
        "D = collections.defaultdict(list)\ndef judge(c): D['all'].append(1)",
        "D = collections.defaultdict(int)\ndef judge(c): return D[c]",
        "D = {'all': []}\ndef judge(c): D['all'].append(1)",
        "N = [0]\ndef judge(c): N[0] += 1",
        "N = 0\ndef judge(c):\n global N\n N += 1",
        "def judge(c):\n global M\n M = c\n return M",
        "def make():\n n = 0\n def f(c):\n  nonlocal n\n  n += 1\n return f\njudge = make()",
        "def judge(c, seen={}): seen[c] = 1",
        "def judge(c): judge.calls += 1\njudge.calls = 0",
        "L = []\ndef judge(c):\n own = L\n own.append(c)",
        "L = []\ndef note(c, to): to.append(c)\ndef judge(c): note(c.strip(), L)",
        "L = []\ndef note(c, to): to.append(c)\ndef judge(c): note(c, to=L)",
        "L = []\ndef judge(c): heapq.heappush(L, c)",
        "judge = functools.partial(lambda c, log: log.append(c), log=[])",
        "class J:\n n = 0\n def __call__(self, c): self.n += 1\njudge = J()",
        "class J:\n n = 0\n def __call__(self, c): J.n += 1\njudge = J()",
        "class J:\n n = 0\n def __call__(self, c): type(self).n += 1\njudge = J()",
        "class J:\n n = 0\n @classmethod\n def f(cls, c): cls.n += 1\njudge = lambda c: J.f(c)",
        "class J:\n def f(self, c): self.c = c\n def g(self, c): self.f(c)\njudge = J().g",
        "class J:\n def f(self, c): self.c = c\nS = J()\ndef judge(c): S.f(c)",
        "class J:\n def add(self, c): self.c = c\nS = J()\ndef judge(c): S.add(c)",
        "class J:\n @property\n def p(self): self.m = 1\n def g(self, c): self.p\njudge = J().g",
        "class B:\n def g(self, c): self.c = c\n"
        "class J(B):\n def g(self, c): super().g(c)\njudge = J().g",
        "L = [{'n': 0}]\ndef judge(c):\n for d in L: d['n'] += 1",
        "@functools.lru_cache\ndef judge(c): return 1",
    ],
)
def test_state_that_the_code_changes_is_left_out(defined, source):
    judge = defined(source)
    before = identity(rewards=[judge])
    with tracking_state(load({"model": "m", "rewards": [judge]})):
        judge("text")
    assert identity(rewards=[judge]) == identity(rewards=[judge], out="other") == before != {}


def test_a_value_that_the_user_sets_after_a_run_is_noticed(defined):
    judge = defined("W = 1\ndef judge(c):\n global W\n W *= 0.5")
    before = identity(rewards=[judge])
    with tracking_state(load({"model": "m", "rewards": [judge]})):
        judge("text")
    judge.__globals__["W"] = -1
    assert identity(rewards=[judge]) != before


@pytest.mark.parametrize(
    ("name", "text", "counts"),
    [("key", "$", True), ("rubric", 'Say {"key": "$"}', True), ("api_key", "$", False)],
)
def test_a_hidden_option_counts_unless_it_is_clearly_a_credential(name, text, counts):
    def of(value):
        return identity(rewards=[{"name": "exact", "options": {name: text.replace("$", value)}}])

    assert (of("a") != of("b")) == counts


@pytest.mark.parametrize(("variable", "counts"), [("TARGET", True), ("MY_API_KEY", False)])
def test_of_the_environment_only_credentials_may_change(defined, monkeypatch, variable, counts):
    def of(value):
        monkeypatch.setenv(variable, value)
        return identity(rewards=[defined(f"V = os.getenv('{variable}')\njudge = lambda c: V")])

    assert (of("long text a") != of("long text b")) == counts


def test_a_local_module_counts_even_if_a_function_imports_it_late():
    Path("pkg").mkdir()
    Path("pkg/__init__.py").write_text("from . import deep\n")
    Path("pkg/deep.py").write_text("SIGN = 1\n")
    Path("g.py").write_text("def judge(c):\n    import pkg, json\n    return pkg.deep.SIGN\n")
    settings = {"stages": [{"steps": 1, "rewards": ["exact", "g.py:judge"]}]}
    before = identity(**settings)
    assert plugins.load("g.py:judge", "x")("") == 1
    Path("pkg/deep.py").write_text('"""Doc."""\nSIGN = 1  # Why.\n')
    assert identity(**settings) == before
    Path("pkg/deep.py").write_text("SIGN = 2\n")
    changed = dict(identity(**settings).items() - before.items())
    assert list(changed) == ["stages[0].rewards[1] (judge): deep.py"]
    assert plugins.load("g.py:judge", "x")("") == 2


def test_an_edited_helper_runs_in_the_same_process():
    Path("g.py").write_text("from helper import SIGN\ndef judge(c): return SIGN\n")
    for sign in (1, 2, 1):
        Path("helper.py").write_text(f"SIGN = {sign}\n")
        assert plugins.load("g.py:judge", "x")("") == sign


def test_each_setting_that_takes_code_is_covered():
    Path("g.py").write_text('API_KEY = "sk-1"\ndef f():\n    """Adds."""\n')
    settings = {
        "model": "g.py:f",
        "env": {"name": "g.py:f", "options": {"n": 1, "rule": lambda: 1}},
        "tools": ["calculator", "g.py:f"],
        "algorithm": {"loss": "g.py:f"},
    }
    before = identity(**settings)
    keys = {label.split()[0] for label in before}
    assert keys == {"model", "env", "env.options.rule", "tools[1]", "algorithm.loss"}
    Path("g.py").write_text('API_KEY = "sk-2"\ndef f():\n    """Subtracts."""\n')
    changed = dict(identity(**settings).items() - before.items())
    assert list(changed) == ["tools[1] (f): its description"]


def test_it_is_the_same_in_another_process_and_folder():
    script = (
        "import pathlib, covey.config, covey.run.user_code as code\n"
        "HERE, WORDS = pathlib.Path('words').resolve(), {'a', 'b', 'c', 'd'}\n"
        "judge = lambda c: (HERE, WORDS, c in {'e', 'f', 'g'})\n"
        "print(code.code_identity(covey.config.load({'model': 'm', 'rewards': [judge]})))"
    )

    def printed(seed):
        Path(seed).mkdir()
        variables = os.environ | {"PYTHONHASHSEED": seed}
        return subprocess.check_output([sys.executable, "-c", script], cwd=seed, env=variables)

    assert b"the value of WORDS" in (first := printed("1"))
    assert printed("2") == first
