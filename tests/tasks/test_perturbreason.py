import ast
import json
import math
import re
import shlex
from collections import Counter
from itertools import pairwise, permutations, product
from pathlib import Path
from random import Random

import pytest

import covey
from covey import InputError
from covey.config import load
from covey.data.feed import Balance
from covey.data.reading import held_out_rows, training_rows
from covey.tasks import perturbreason
from covey.tasks.perturbreason import (
    Blend,
    accuracy,
    chain,
    layout,
    rows,
    synthetic,
    triplet_f1,
    write_synthetic,
)
from covey.types import ReplyParts
from tests import runs
from tests.rewards.grading import grade, grader_of, groups_of

LABELS = {
    "3way": ["up", "down", "unchanged"],
    "dir": ["up", "down"],
    "de": ["changed", "unchanged"],
}
SIGNS = {"activates": 1, "inhibits": -1, "regulates": 0}
KNOCK_DOWN = (
    "- **Perturbation (genetic):** CRISPRi knockdown of G1 (CRISPRi represses G1)\n"
    "- **Effect Gene:** G3"
)
DRUG = "- **Perturbation (chemical):** G1\n- **Effect Gene:** G3"
PATH = [["G1", "activates", "G2"], ["G2", "inhibits", "G3"]]
ROW = {"id": 1, "label": "up", "prompt": KNOCK_DOWN, "response": "<answer>up</answer>"}


def reply(answer="up", edges=PATH):
    block = edges if isinstance(edges, str) else json.dumps(edges)
    return f"<thinking>So.</thinking>\n<answer>{answer}</answer>\n<triplet>{block}</triplet>"


def agreeing(edges, prompt):
    return [label for label in LABELS["3way"] if chain(reply(label, edges), prompt)]


def brute_force(edges, source, effect, start):
    """Try every order of the other genes, and every edge between neighbours."""
    others = {gene for a, _, b in edges for gene in (a, b)} - {source, effect}
    signs = set()
    for length in range(len(others) + 1):
        for middle in permutations(others, length):
            hops = pairwise([source, *middle, effect])
            choices = [[SIGNS[how] for a, how, b in edges if (a, b) == hop] for hop in hops]
            signs |= {start * math.prod(choice) for choice in product(*choices)}
    return {(1,): "up", (-1,): "down"}.get(tuple(signs - {0}), "unchanged")


def listed_edges(row):
    return re.findall(r"(\w\d) (activates|inhibits) (\w\d)", row["prompt"])


def write(path, *lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{x if isinstance(x, str) else json.dumps(x)}\n" for x in lines))
    return path


# Parsing


@pytest.mark.parametrize(
    ("text", "score"),
    [
        ("<answer> Up\n</answer>", 1),
        ("<answer>down</answer><answer>up</answer>", 1),
        ("<answer>up</answer><answer>down</answer>", 0),
        ("<answer>up</answer><answer>perhaps</answer><answer>down", 1),
        ("Use <answer> tags. <answer>up</answer>", 1),
        ("<answer>up or down</answer>", 0),
        ("up</answer>", 0),
        ("up", 0),
    ],
)
def test_the_last_valid_answer_counts(text, score):
    assert accuracy(text, "up") == score


@pytest.mark.parametrize(
    "block",
    [
        '["G1", "activates", "G2"], ["G2", "inhibits", "G3"]',
        '[["G1", "activates", "G2"], ["G2", "inhibits", "G3"]',
        '["G1", "activates", "G2"], ["G2", "inhibits", "G3"]]',
        '[\n ["G1", "activates", "G2",],\n ["G2", "inhibits", "G3"],\n],',
        "[['g1 ', 'Activates', 'G2'], ['G2', 'down-regulates', 'G3']]",
        '[["\\u00471", "activates", "G2"], ["G2", "inhibits", "G3"]]',
        PATH + PATH,
        [*PATH, ["G1", "does not activate", "G3"], ["G1", "not inhibits", "G3"]],
        [*PATH, ["G1", "binds", "G3"], ["G1", "is not regulated by", "G3"]],
        [PATH[0], ["G1", "G3"], ["G1", None, "G3"], ["G1", "activates", "G3", "G4"], PATH[1]],
        [["G2", "is activated by", "G1"], ["G3", "inhibited_by", "G2"]],
    ],
)
def test_sloppy_triplets_read_the_same(block):
    assert triplet_f1(reply(edges=block), reply()) == 1


@pytest.mark.parametrize(
    ("relation", "synonyms"),
    [
        ("activates", ["upregulates", "promotes", "induces", "increases", "activate"]),
        ("activates", ["positively regulates", "indirectly activates", "Activation", "enhanced"]),
        ("inhibits", ["inactivates", "negatively regulates", "reduces the expression of"]),
        ("inhibits", ["represses", "suppresses", "downregulates"]),
        ("regulates", ["modulates", "affects", "regulate", "influences"]),
    ],
)
def test_a_synonym_is_its_own_relation_and_no_other(relation, synonyms):
    for synonym, other in product(synonyms, SIGNS):
        score = triplet_f1(reply(edges=[["A", synonym, "B"]]), reply(edges=[["A", other, "B"]]))
        assert score == (other == relation)


@pytest.mark.parametrize(
    "invalid", ["", "...", "]", '[["G1", "activates"]]', "[[1, 2, 3]]", '[["a", "b", "c"]] * 9']
)
def test_the_last_valid_triplets_count(invalid):
    later = f"<triplet>{invalid}</triplet>"
    assert triplet_f1(reply(edges=[["A", "induces", "B"]]) + reply() + later, reply()) == 1
    assert triplet_f1(reply() + reply(edges=[]) + later, reply()) == 0


def test_nothing_inside_reasoning_is_paid():
    said = reply().partition("\n")[2]
    blend = Blend("accuracy_triplet_chain")
    for tag in ("thinking", "think"):
        for text in (f"<{tag}>{said}", f"<{tag}>{said}</{tag}>No idea.", f"{said}</{tag}>"):
            assert blend(completion=text, prompt=KNOCK_DOWN, answer="up", response=reply()) == 0
        assert blend(f"<{tag}>{reply('down', [])}</{tag}>{said}", KNOCK_DOWN, "up", reply()) == 1
    assert triplet_f1("<thinking>On and on", reply(edges=[])) == 0


@pytest.mark.parametrize("term", ["accuracy", "triplet_f1", "chain", "layout", "Blend"])
def test_a_run_grades_the_content_of_a_reply_in_a_native_format(term):
    row = {"prompt": KNOCK_DOWN, "label": "up", "response": reply()}
    groups = groups_of([row], [f"analysis{reply()}"] * 2)
    for episode, content in zip(groups[0].episodes, ["", reply()], strict=True):
        episode.parts = ReplyParts(content, reply())
    grader = grader_of(f"covey.tasks.perturbreason:{term}", in_process=True)
    assert grade(grader, groups) == [0, 1]


def test_text_is_never_run(tmp_path):
    code = f"[[open({str(tmp_path / 'ran')!r}, 'w').name, 'activates', 'G2']]"
    assert triplet_f1(reply(edges=code), reply()) == 0
    assert not list(tmp_path.iterdir())


def test_f1_is_the_harmonic_mean_of_precision_and_recall():
    given = [PATH[0], ["G2", "activates", "G3"], ["G3", "inhibits", "G2"]]
    assert triplet_f1(reply(edges=given), reply()) == pytest.approx(2 / (3 / 1 + 2 / 1))
    assert triplet_f1(reply(edges=[]), reply(edges=[])) == 1
    assert triplet_f1(reply(edges=[]), reply()) == triplet_f1(reply(), reply(edges=[])) == 0
    assert triplet_f1(reply(), None) is None


def test_layout_wants_each_block_once_in_order_and_valid():
    thinking, answer, triplet = reply().split("\n")
    assert layout(f" {reply()}\n") == 1
    faulty = [answer + triplet, thinking + triplet + answer, reply() + answer, reply() + "."]
    assert not any(map(layout, [*faulty, reply("sideways"), reply(edges="none")]))
    assert layout(reply(edges=[*PATH, ["G1", "G3"]])) == 0


def test_no_text_crashes_a_reward():
    random = Random(0)
    pieces = [*re.split(r'(?=[<\["])', reply()), *"[],\"'\\ \n\0", "\\ud800", "\\u", KNOCK_DOWN]
    for _ in range(2000):
        text = list(reply())
        for _ in range(random.randrange(4)):
            text[random.randrange(len(text))] = random.choice(pieces)
        other = "".join(random.choices(pieces, k=12))
        assert 0 <= Blend("composite")("".join(text), other, "up", other) <= 1.05


@pytest.mark.parametrize(
    "piece",
    [
        *["[", " ", '"', '["\\', "['", '["a","b","c"],', '["a",', "<triplet>", "</triplet>"],
        *["<answer>", "<triplet>[</triplet>", "**Effect Gene:** ", "knockdown of "],
        "**Perturbation (genetic):** ",
        *["<thinking>", "</thinking>", "[1],", "['[',"],
    ],
)
def test_no_long_text_stalls_a_reward(piece):
    """In quadratic time, these would take hours."""
    text = piece * (500_000 // len(piece))
    assert Blend()(reply("down", f"[{text}!"), f"{text}{KNOCK_DOWN}", "up", reply()) == 0


# Chain


@pytest.mark.parametrize(
    ("edges", "after_knock_down", "after_drug"),
    [
        (PATH, "up", "down"),
        ([["G1", "activates", "G3"]], "down", "up"),
        ([], "unchanged", "unchanged"),
        ([["G3", "activates", "G1"]], "unchanged", "unchanged"),
        ([PATH[0], ["G2", "regulates", "G3"]], "unchanged", "unchanged"),
        ([*PATH, ["G1", "activates", "G3"]], "unchanged", "unchanged"),
        ([*PATH, ["G1", "regulates", "G3"]], "up", "down"),
        ([*PATH, ["CRISPRi", "represses", "G1"]], "up", "down"),
        ([*PATH, ["G2", "inhibits", "G4"], ["G4", "activates", "G2"]], "up", "down"),
    ],
)
def test_edges_agree_with_one_answer(edges, after_knock_down, after_drug):
    assert agreeing(edges, KNOCK_DOWN) == [after_knock_down]
    assert agreeing(edges, DRUG) == [after_drug]
    assert chain(reply("changed", edges), DRUG) == (after_drug != "unchanged")
    assert chain(reply("", edges), DRUG) == 0


def test_chain_matches_brute_force_on_graphs_with_loops():
    random, seen = Random(0), Counter()
    genes = [f"G{number}" for number in range(1, 7)]
    possible = list(product(genes, SIGNS, genes))
    for _ in range(600):
        edges = random.sample(possible, random.randrange(25))
        prompt, start = random.choice([(KNOCK_DOWN, -1), (DRUG, 1)])
        expected = brute_force(edges, "G1", "G3", start)
        assert agreeing(edges, prompt) == [expected], edges
        seen[expected] += 1
    assert min(seen[label] for label in LABELS["3way"]) > 50


def test_chain_ends_on_dense_and_on_long_graphs():
    genes = [f"G{number}" for number in range(1, 41)]
    dense = [[a, "activates", b] for a, b in permutations(genes, 2)]
    assert agreeing(dense, DRUG) == ["up"]
    assert agreeing([*dense, ["G8", "inhibits", "G3"]], DRUG) == ["unchanged"]
    # No path holds this edge, but a search could never try them all.
    assert agreeing([*dense, ["G8", "inhibits", "G8"]], DRUG) == ["unchanged"]
    line = ["G1", *map(str, range(5000)), "G3"]
    assert agreeing([[a, "inhibits", b] for a, b in pairwise(line)], DRUG) == ["down"]


def test_chain_reads_the_last_question_of_a_prompt():
    assert agreeing(PATH, f"{DRUG}\n{KNOCK_DOWN}\n") == ["up"]
    assert agreeing([], KNOCK_DOWN.replace("G3", "G1")) == ["down"]
    drug = "(+)-JQ1 (free base)"
    assert agreeing([[drug, "inhibits", "G3"]], DRUG.replace("G1", f"{drug}\r")) == ["down"]
    assert chain(reply(), "What happens?") is None
    assert chain(reply(), KNOCK_DOWN.replace("knockdown", "editing")) is None


def test_chain_follows_every_overexpressed_gene():
    prompt = (
        "- **Perturbation (genetic):** CRISPRa overexpression of G1 and G4 (CRISPRa activates G1 "
        "and G4)\n- **Effect Gene:** G3"
    )
    assert agreeing(PATH, prompt) == ["down"]
    assert agreeing([["G4", "activates", "G3"]], prompt) == ["up"]
    assert agreeing([*PATH, ["G4", "activates", "G3"]], prompt) == ["unchanged"]


# Modes


def test_each_mode_weighs_the_terms():
    for gold, answer, tail in product(["up", "down"], ["up", "down"], ["", "."]):
        text = reply(answer, [*PATH, ["A", "induces", "B"]]) + tail
        right, f1, agrees, tidy = gold == answer, 0.8, answer == "up", not tail
        both = 0.6 * right + 0.4 * f1
        expected = {
            "accuracy_only": right,
            "accuracy_triplet": both,
            "accuracy_triplet_chain": 0.75 * both + 0.25 * agrees,
            "composite": 0.75 * both + 0.25 * agrees + 0.05 * tidy,
        }
        for mode, score in expected.items():
            assert Blend(mode)(text, KNOCK_DOWN, gold, reply()) == pytest.approx(float(score))
        assert Blend()(text, KNOCK_DOWN, gold, reply()) == pytest.approx(both)


def test_multi_is_the_composites_terms_apart():
    with pytest.raises(InputError, match="write: ") as refusal:
        Blend("multi")
    settings = load("perturbreason", shlex.split(str(refusal.value).partition("write: ")[2]))
    weights = {reward.name.split(":")[-1]: reward.weight for reward in settings.rewards}
    assert weights == {
        "Blend": 0,
        "accuracy": 0.45,
        "triplet_f1": 0.3,
        "chain": 0.25,
        "layout": 0.05,
    }
    assert settings.algorithm.scale == "gdpo"
    with pytest.raises(InputError, match="accuracy_only"):
        Blend("accuracy")


# Files


def test_the_files_are_chosen_by_name(tmp_path):
    for folder, name in product(
        ["noisy", "hidden"],
        [
            "chemical_train_task_3way.jsonl",
            "genetic_train_task_3way_v2.jsonl",
            "genetic_train_task_dir.jsonl",
            "genetic_train_cell_ood_task_3way.jsonl",
            "genetic_valid_task_3way.jsonl",
        ],
    ):
        write(tmp_path / folder / name, ROW)

    def found(folder=tmp_path, **arguments):
        return [(r["id"], r["pert_type"], Path(p).name) for p, r in rows(folder, **arguments)]

    chemical = ("chemical", "chemical_train_task_3way.jsonl, line 1")
    genetic = ("genetic", "genetic_train_task_3way_v2.jsonl, line 1")
    held_out = ("genetic", "genetic_train_cell_ood_task_3way.jsonl, line 1")
    assert found() == [(i, *file) for i in ("noisy/1", "hidden/1") for file in (chemical, genetic)]
    assert found(pert_type="genetic") == [("noisy/1", *genetic), ("hidden/1", *genetic)]
    assert found(tmp_path / "hidden", split="test") == [("hidden/1", *held_out)]
    assert [name for *_, name in found(task="dir")] == ["genetic_train_task_dir.jsonl, line 1"] * 2


def test_a_merged_file_keeps_its_rows_own_values(tmp_path):
    own = {"pert_type": "Chemical", "folder": "hidden", "label": " Down"}
    path = write(tmp_path / "genetic.jsonl", ROW, "", ROW | own)
    expected = [("genetic", "merged", "up"), ("chemical", "hidden", "down")]
    text = path.read_text()
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        path.write_text(text, encoding, newline="\r\n")
        assert [tuple(row[column] for column in own) for _, row in rows(path)] == expected


@pytest.mark.parametrize(
    ("subtype", "pert_type"),
    [
        ("geneticRNv3", "genetic"),
        ("s_genetic_combo", "genetic"),
        ("s_genetic2chemical", "chemical"),
    ],
)
def test_the_authors_rows_are_read(tmp_path, subtype, pert_type):
    released = {
        "id": "x",
        "prompt": KNOCK_DOWN,
        "input": {"pert_type": subtype, "cell_type": "k562", "label": "up"},
        "output": {"triplets_ref": PATH, "triplets_uncond": []},
        "basal_context": {"G1": 0.5},
    }
    path = write(tmp_path / "merged.jsonl", released, released | {"id": "y", "output": None})
    data = load("perturbreason", [f"data.train.folder={path}"]).data
    row, outcome_only = training_rows(data, 0)
    assert (row.columns["pert_type"], row.columns["cell_type"]) == (pert_type, "k562")
    assert row.messages[-1]["content"] == KNOCK_DOWN
    for text in (reply(), row.response):
        assert Blend("composite")(text, KNOCK_DOWN, row.answer, row.response) == pytest.approx(1.05)
    assert (outcome_only.answer, outcome_only.response) == ("up", None)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"label": ', "not JSON"),
        ("[" * 100_000, "not JSON"),
        ([1], "a JSON object"),
        (ROW | {"label": "changed"}, "'label' must be one of up, down, unchanged"),
        (ROW | {"prompt": None}, "'prompt' must be text"),
        (ROW | {"pert_type": "heat"}, "'pert_type' must be one of chemical, genetic"),
        ({"input": {"label": "up"}}, "no 'prompt'.*model_prompt.py"),
        (ROW | {"response": None, "triplets_ref": PATH[0]}, "'triplets_ref' must be a list of"),
    ],
    ids=range(8),
)
def test_a_bad_row_is_named_with_its_cause(tmp_path, line, cause):
    path = write(tmp_path / "genetic.jsonl", ROW, "", line)
    with pytest.raises(InputError, match=rf"genetic\.jsonl, line 3: .*{cause}"):
        list(rows(path))


def test_bad_arguments_are_refused(tmp_path):
    held_out = write(tmp_path / "noisy" / "genetic_train_cell_ood_task_3way.jsonl", ROW)
    for found, cause in [
        (rows(held_out), "only for data.eval"),
        (rows(tmp_path), "holds no .* without cell_ood"),
        (rows(tmp_path, "dir", "test"), "data.eval=null"),
        (rows(tmp_path / "absent"), "perturbreason-synthetic"),
        (rows(tmp_path, task="2way"), "task must be"),
        (rows(tmp_path, split="dev"), "split must be"),
        (rows(tmp_path, pert_type="drug"), "pert_type must be"),
        (synthetic(size=0), "size must be"),
        (synthetic(edges=8), "edges must be"),
        (synthetic(edges=1), "edges must be"),
        (synthetic(folder="clean"), "folder must be"),
    ]:
        with pytest.raises(InputError, match=cause):
            list(found)


def test_prompts_that_chain_cannot_read_are_counted(tmp_path, caplog):
    vague = ROW | {"prompt": "What happens?"}
    assert len(list(rows(write(tmp_path / "genetic.jsonl", ROW, vague, vague)))) == 3
    assert re.search(r"line 2: .*'chain'.* 2 row", caplog.text)


# Synthetic networks


@pytest.mark.parametrize(("task", "edges"), [*product(LABELS, [2, 4]), ("3way", 7), ("dir", 1)])
def test_every_reference_scores_one_on_every_term(task, edges):
    made = list(synthetic(120, task, edges=edges))
    for row in made:
        text = row["response"]
        assert accuracy(text, row["label"]) == chain(text, row["prompt"]) == 1
        assert triplet_f1(text, text) == layout(text) == 1
        assert len(listed_edges(row)) == (edges if row["folder"] == "noisy" else 0)
        assert row["synthetic"] and "synthetic" in row["prompt"]
    cells = Counter((row["folder"], row["pert_type"], row["label"]) for row in made)
    assert list(cells.values()) == [30 // len(LABELS[task])] * 4 * len(LABELS[task])


def test_the_label_follows_from_the_listed_edges():
    for row in synthetic(120, folder="noisy", edges=4):
        source, effect = re.findall(r"[DG]\d$|G\d(?=\)$)", row["prompt"], re.MULTILINE)[:2]
        start = -1 if "knockdown" in row["prompt"] else 1
        assert brute_force(listed_edges(row), source, effect, start) == row["label"]
        path = json.loads(re.search("<triplet>(.*)</triplet>", row["response"])[1])
        assert set(map(tuple, path)) <= set(listed_edges(row))


def test_no_held_out_network_is_in_training_whatever_the_seed():
    def networks(split, seed):
        made = synthetic(1000, "dir", split, "noisy", edges=2, seed=seed)
        return {frozenset(listed_edges(row)) for row in made}

    training = networks("train", 0)
    assert training & networks("train", 1), "networks this small do recur"
    assert not training & (networks("test", 0) | networks("test", 1))
    assert list(synthetic(5)) == list(synthetic(9))[:5] != list(synthetic(5, seed=1))


@pytest.mark.parametrize("task", LABELS)
def test_written_files_read_back_as_the_generators_rows(tmp_path, task):
    write_synthetic(tmp_path, size=24, held_out=12)
    for split, size in [("train", 24), ("test", 12)]:
        expected = {f"{row['folder']}/{row['id']}": row for row in synthetic(size, task, split)}
        read = {row["id"]: row for _, row in rows(tmp_path, task, split)}
        assert read == {name: row | {"id": name} for name, row in expected.items()}


# Recipes


@pytest.mark.parametrize(
    ("task", "shares"), [("3way", [33, 33, 34]), ("dir", [50, 50]), ("de", [50, 50])]
)
def test_the_recipe_balances_types_and_labels_within_each_folder(tmp_path, task, shares):
    for folder, size in [("noisy", 400), ("hidden", 200)]:
        cells = list(product(["chemical", "genetic"], LABELS[task]))
        skewed = cells + [cells[0]] * (size - len(cells))
        lines = [{"prompt": DRUG, "pert_type": kind, "label": label} for kind, label in skewed]
        write(tmp_path / folder / f"train_task_{task}.jsonl", *lines)
    data = load("perturbreason", [f"data.train.folder={tmp_path}", f"data.train.task={task}"]).data
    examples = training_rows(data, 0)
    epoch = [examples[index].columns for index in Balance(examples, data.balance, 0).epoch(0)]
    assert Counter((row["folder"], row["pert_type"], row["label"]) for row in epoch) == {
        (folder, kind, label): share * times
        for folder, times in [("noisy", 2), ("hidden", 1)]
        for kind in ("chemical", "genetic")
        for label, share in zip(LABELS[task], shares, strict=True)
    }


def test_the_recipe_runs_and_logs_each_term(tmp_path, tiny_model):
    write_synthetic(tmp_path, size=12, held_out=12)
    overrides = [
        *(f"data.{key}.folder={tmp_path}" for key in ("train", "eval")),
        *("rewards.0.options.mode=composite", "rollout.group_size=2", "rollout.max_tokens=4"),
        *(f"model={tiny_model(max_position_embeddings=512)}", f"out={tmp_path / 'run'}", "steps=2"),
        # A random model's groups are all flat, and only a reference gives them a gradient.
        "algorithm.inject_reference=flat",
    ]
    run = covey.train(load("perturbreason", overrides).model_dump(exclude_unset=True))
    episodes = runs.rollouts(run, 2)
    assert len(episodes) == 24
    terms = {"blend": 1.05, "accuracy": 1, "triplet_f1": 1, "chain": 1, "layout": 1}
    assert sum(episode["rewards"] == pytest.approx(terms) for episode in episodes) == 12
    assert set(runs.lines(Path(run.path, "evals.jsonl"))[-1]["by"]) == {"noisy", "hidden"}


def test_the_demonstration_holds_its_networks_out():
    data = load("perturbreason-synthetic").data
    training, held_out = (
        {frozenset(listed_edges(example.columns)) for example in examples}
        for examples in (training_rows(data, 0), held_out_rows(data))
    )
    assert len(held_out) > 40  # There are only 306 networks of one edge.
    assert not training & held_out


def test_the_task_imports_only_coveys_public_names():
    for node in ast.walk(ast.parse(Path(perturbreason.__file__).read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("covey"):
            assert node.module == "covey"
            assert {alias.name for alias in node.names} <= set(covey.__all__)
