"""PerturbReason: what a drug or a knock-down does to a gene, and by which causal path.

This module holds the task's rewards, the reader of its files, and a generator of synthetic rows.
A reply looks like this. Parsing a reply never evaluates it, and takes linear time on any text.

    <thinking>...</thinking>
    <answer>down</answer>
    <triplet>[["G1", "activates", "G2"], ["G2", "inhibits", "G3"]]</triplet>
"""

import json
import logging
import re
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import count, pairwise, product
from pathlib import Path
from random import Random
from reprlib import repr as brief
from typing import Any, NamedTuple

import chardet

from covey import InputError

_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be")

_LABELS = {
    "3way": ("up", "down", "unchanged"),
    "dir": ("up", "down"),
    "de": ("changed", "unchanged"),
}
_FOLDERS = ("noisy", "hidden")
_START_SIGNS = {"chemical": 1, "genetic": -1}
_RELEASED_TYPES = {
    "geneticrnv3": "genetic",
    "s_genetic_combo": "genetic",
    "s_genetic2chemical": "chemical",
}
"""The subtypes in the PertReasonQA release, and the `pert_type` of each."""
_SPLITS = {"train": "train", "test": "cell_ood"}
"""What each split's files have in their names."""

_Row = dict[str, Any]
_Edge = tuple[str, str, str]
"""One causal link: its source, relation and target."""


class _Question(NamedTuple):
    """What a prompt asks: how a perturbation changes the effect gene."""

    sources: tuple[str, ...]
    """The drug, or the perturbed genes."""
    sign: int
    """-1 for a knock-down, and 1 for a drug or an overexpression."""
    effect: str


# Parsing

_SIGNS = {"activates": 1, "inhibits": -1, "regulates": 0}
_STEMS = {
    "activates": "activat|transactivat|upregulat|positive(?:ly)?regulat|increas|induc|promot"
    "|enhanc|stimulat|stabili[sz]|support|elevat|boost",
    "inhibits": "inhibit|inactivat|deactivat|downregulat|negative(?:ly)?regulat|decreas|reduc"
    "|repress|suppress|block|destabili[sz]|degrad|silenc|antagoni[sz]|attenuat|lower",
    "regulates": "regulat|modulat|affect|influenc|control|phosphorylat",
}
_RELATION = re.compile(
    "(?:is|are|directly|indirectly|strongly|weakly|transcriptionally)*+"
    f"(?:{'|'.join(f'(?P<{name}>{stems})' for name, stems in _STEMS.items())})"
    "(?:e|e?s|l?ed|l?ing|t?ions?|ation|[eo]r)?"
    "(?:(?P<passive>by)|(?:the)?(?:expression|transcription|activity)?(?:of)?)"
)
"""Matches a relation with its spaces and hyphens removed."""
_ANSWERS = {label for labels in _LABELS.values() for label in labels}

# Every repeat is possessive, so a failed match is never tried again another way.
_QUOTED = r"""\s*+ (?: "(?:[^"\\]|\\.)*+" | '[^']*+' ) \s*+"""
_TRIPLET = rf"\[ {_QUOTED} , {_QUOTED} , {_QUOTED} ,?+ \s*+ \] \s*+ ,?+ \s*+"
_TRIPLETS = re.compile(rf"(?=\[) (?: \[ \s*+ (?=[\[\]]) )?+ (?:{_TRIPLET})*+ \]?+ ,?+", re.VERBOSE)
_FLAT_LIST = rf"""\[ (?: [^\[\]"']++ | {_QUOTED} )*+ \] \s*+ ,?+ \s*+"""
_FLAT_LISTS = re.compile(rf"(?: \[ \s*+ (?=\[) )?+ (?:{_FLAT_LIST})++ \]?+ ,?+", re.VERBOSE)
_EDGE = re.compile(rf"({_TRIPLET}) | {_FLAT_LIST}", re.VERBOSE)
_STRING = re.compile(_QUOTED.removeprefix(r"\s*+"), re.VERBOSE)
_TAGS = re.compile(r"</?(?:thinking|answer|triplet)>")
_PERTURBATION = re.compile(r"\*\*Perturbation \((chemical|genetic)\):\*\*(.*)")
_REASONING_TAG = re.compile(r"<(/?)think(?:ing)?>")
_PERTURBED_GENES = re.compile(
    r"(?:(?P<down>knock-?(?:down|out))|over-?expression|activation) of "
    r"(?P<genes>[^\s(),;+]++(?:(?:,? and |, | ?\+ ?)[^\s(),;+]++)*+)"
)
_EFFECT_GENE = re.compile(r"\*\*Effect Gene:\*\*[ \t]*+([^\s(),;]++)")


def _outside_reasoning(completion: str, content: str | None = None) -> str:
    """A reply's content, without its `<thinking>` blocks. Empty if one of them never closes."""
    first, *pieces = _REASONING_TAG.split(completion if content is None else content)
    kept, is_open = [first], False
    for closes, text in zip(pieces[::2], pieces[1::2], strict=True):
        if closes:
            # With no tag to open it, the reasoning began in the prompt.
            kept = kept if is_open else []
            kept.append(text)
        is_open = not closes
    return "" if is_open else "".join(kept)


def _blocks(text: str, tag: str) -> Iterator[str]:
    """Yield the content of each closed `<tag>` block, last first."""
    for piece in reversed(text.split(f"</{tag}>")[:-1]):
        _, opened, inside = piece.rpartition(f"<{tag}>")
        if opened:
            yield inside.strip()


def _answer(text: str) -> str | None:
    """The label in the last `<answer>` block that holds one."""
    return next(filter(_ANSWERS.__contains__, map(_normalized, _blocks(text, "answer"))), None)


def _triplets(text: str) -> list[str]:
    """The triplets of the last valid block. A malformed list beside a triplet is skipped."""
    for block in _blocks(text, "triplet"):
        found = list(filter(None, _EDGE.findall(block))) if _FLAT_LISTS.fullmatch(block) else []
        if found or _TRIPLETS.fullmatch(block):
            return found
    return []


def _edges(text: str) -> set[_Edge]:
    """A reply's edges. A negated relation, such as "does not activate", is dropped as unknown."""
    edges = set()
    for triplet in _triplets(text):
        source, words, target = (_normalized(_unquoted(word)) for word in _STRING.findall(triplet))
        if known := _RELATION.fullmatch(re.sub("[-_ ]", "", words)):
            relation = next(filter(known.group, _STEMS))
            edges.add(
                (target, relation, source) if known["passive"] else (source, relation, target)
            )
    return edges


def _unquoted(word: str) -> str:
    with suppress(ValueError):
        return str(json.loads(word))
    return word.rstrip()[1:-1]


def _normalized(name: str) -> str:
    return " ".join(name.casefold().split())


def _question(prompt: str) -> _Question | None:
    """Parse a prompt's last question, since worked examples may come before that one."""
    perturbations, effects = _PERTURBATION.findall(prompt), _EFFECT_GENE.findall(prompt)
    if not (perturbations and effects):
        return None
    pert_type, name = perturbations[-1][0], _normalized(perturbations[-1][1])
    if pert_type == "chemical":
        return _Question((name,), 1, _normalized(effects[-1])) if name else None
    if (perturbed := _PERTURBED_GENES.search(name)) is None:
        return None
    genes = tuple(re.split(r",? and |, | ?\+ ?", perturbed["genes"]))
    return _Question(genes, -1 if perturbed["down"] else 1, _normalized(effects[-1]))


# Signs of paths

_Graph = dict[str, list[tuple[str, int]]]
_SEARCH_STEPS = 20_000
_ROOT = "\n"
"""The node that leads to every perturbed gene. No name in a reply holds a line break."""


def _implied_answer(edges: Collection[_Edge], question: _Question) -> str:
    """The direction that all signed paths to the effect gene imply, or else "unchanged"."""
    graph: _Graph = defaultdict(list)
    graph[_ROOT] = [(source, question.sign) for source in question.sources]
    perturbed = set(question.sources)
    for source, relation, target in sorted(edges):  # A set's order varies between processes.
        if _SIGNS[relation] and source != question.effect and target not in perturbed:
            graph[source].append((target, _SIGNS[relation]))
    signs = _signs_of_walks(graph, question)
    if len(signs) > 1:
        signs = _signs_of_paths(graph, question) or signs
    return _direction(signs.pop()) if len(signs) == 1 else "unchanged"


def _signs_of_walks(graph: _Graph, question: _Question) -> set[int]:
    """The signs of all walks to the effect gene, in linear time.

    A walk may go round a loop, and so can show a conflict that the simple paths lack.
    """
    pending = [(_ROOT, 1)]
    reached = set(pending)
    while pending:
        gene, sign = pending.pop()
        fresh = {(target, sign * factor) for target, factor in graph[gene]} - reached
        reached |= fresh
        pending += fresh
    return {sign for gene, sign in reached if gene == question.effect}


def _signs_of_paths(graph: _Graph, question: _Question) -> set[int] | None:
    """The signs of the paths that pass no gene twice. This is NP-hard, so None if it takes long."""
    signs: set[int] = set()
    path = [(_ROOT, 1, iter(graph[_ROOT]))]
    on_path = {_ROOT}
    for _ in range(_SEARCH_STEPS):
        if not path or len(signs) > 1:
            return signs
        gene, sign, untried = path[-1]
        target, factor = next(untried, (None, 0))
        if target is None:
            path.pop()
            on_path.remove(gene)
        elif target == question.effect:
            signs.add(sign * factor)
        elif target not in on_path:
            path.append((target, sign * factor, iter(graph[target])))
            on_path.add(target)
    return None


def _direction(sign: int) -> str:
    return "up" if sign > 0 else "down"


# Rewards
#
# In a run, `completion_content` is the reply without the model's native reasoning. A direct call
# may leave it out.


def accuracy(completion: str, answer: str, *, completion_content: str | None = None) -> float:
    """Reward: 1 if the reply's last valid `<answer>` block holds the gold label."""
    return float(_answer(_outside_reasoning(completion, completion_content)) == _normalized(answer))


def triplet_f1(
    completion: str, response: str | None, *, completion_content: str | None = None
) -> float | None:
    """Reward: the F1 of the reply's edges against the reference's. Two empty sets score 1."""
    if response is None:
        return None
    content = _outside_reasoning(completion, completion_content)
    given, wanted = _edges(content), _edges(_outside_reasoning(response))
    if not (given or wanted):
        return float(bool(content.strip()))
    return 2 * len(given & wanted) / (len(given) + len(wanted))


def chain(completion: str, prompt: str, *, completion_content: str | None = None) -> float | None:
    """Reward: 1 if the reply's edges imply the reply's answer. None if the prompt is unreadable."""
    if (question := _question(prompt)) is None:
        return None
    content = _outside_reasoning(completion, completion_content)
    answer, implied = _answer(content), _implied_answer(_edges(content), question)
    return float(implied in ("up", "down") if answer == "changed" else implied == answer)


def layout(completion: str, *, completion_content: str | None = None) -> float:
    """Reward: 1 for only a thinking block, a valid answer and valid triplets, in that order."""
    text = completion if completion_content is None else completion_content
    tags = "".join(_TAGS.findall(text))
    return float(
        tags == "<thinking></thinking><answer></answer><triplet></triplet>"
        and not "".join(_TAGS.split(text)[::2]).strip()
        and _answer(text) is not None
        and any(map(_TRIPLETS.fullmatch, _blocks(text, "triplet")))
    )


_MODES = {
    # The weights of accuracy, triplet_f1, chain and layout.
    "accuracy_only": (1, 0, 0, 0),
    "accuracy_triplet": (0.6, 0.4, 0, 0),
    "accuracy_triplet_chain": (0.45, 0.3, 0.25, 0),
    "composite": (0.45, 0.3, 0.25, 0.05),
}


class Blend:
    """Reward: the weighted sum of the four rewards above, with the weights of a named mode."""

    def __init__(self, mode: str = "accuracy_triplet") -> None:
        if mode == "multi":
            weights = (f"rewards.{i}.weight={w}" for i, w in enumerate((0, *_MODES["composite"])))
            raise InputError(
                "the mode 'multi' keeps the terms apart, so it is no blend. In its place, write: "
                f"algorithm.scale=gdpo {' '.join(weights)}"
            )
        _check_choice("mode", mode, [*_MODES, "multi"])
        self._weights = _MODES[mode]

    def __call__(
        self,
        completion: str,
        prompt: str,
        answer: str,
        response: str | None = None,
        *,
        completion_content: str | None = None,
    ) -> float:
        text = completion if completion_content is None else completion_content
        terms = (
            accuracy(text, answer),
            triplet_f1(text, response),
            chain(text, prompt),
            layout(text),
        )
        return sum(weight * (term or 0) for weight, term in zip(self._weights, terms, strict=True))


def _check_choice(name: str, value: Any, choices: Collection[str]) -> None:
    if value not in list(choices):
        raise InputError(f"{name} must be one of {', '.join(choices)}; not {brief(value)}.")


# Files


def rows(
    folder: str | Path, task: str = "3way", split: str = "train", pert_type: str | None = None
) -> Iterator[tuple[str, _Row]]:
    """Yield the place and the columns of each row of the task's files.

    `folder` holds the folders `noisy` and `hidden`, is one of them, or is a single file.
    """
    _check_choice("task", task, _LABELS)
    _check_choice("split", split, _SPLITS)
    if pert_type is not None:
        _check_choice("pert_type", pert_type, _START_SIGNS)
    unreadable = []
    for path, group in _files(Path(str(folder)).expanduser(), task, split):
        for place, given in _json_lines(path):
            row = _completed(given, place, task, _named_type(path), group)
            if pert_type in (None, row["pert_type"]):
                if _question(row["prompt"]) is None:
                    unreadable.append(place)
                yield place, row
    if unreadable:
        logging.getLogger("covey").warning(
            "%s: the prompt names no drug or perturbed gene, or no effect gene, so the reward "
            "'chain' is left out for it. %d row(s) are like this.",
            unreadable[0],
            len(unreadable),
        )


def _files(root: Path, task: str, split: str) -> Iterator[tuple[Path, str]]:
    """Yield each file of a task and split, with the value for its rows' `folder` column."""
    if not root.exists():
        raise InputError(
            f"there is no {root} (looked for {root.absolute()}). Set `folder` to the folder that "
            "holds noisy/ and hidden/, or to one merged file. With no data, try the recipe "
            "perturbreason-synthetic."
        )
    if root.is_file():
        if split == "train" and _is_held_out(root):
            raise InputError(f"{root} has cell_ood in its name, so it is only for data.eval.")
        yield root, "merged"
        return
    pattern = f"*train*task_{task}*.jsonl" if split == "train" else f"*task_{task}*.jsonl"
    for folder in [root / name for name in _FOLDERS if (root / name).is_dir()] or [root]:
        found = [path for path in folder.glob(pattern) if _is_held_out(path) == (split == "test")]
        if not found:
            fix = "Check `folder` and `task`" + (
                ", or set data.eval=null" if split == "test" else ""
            )
            rule = "with" if split == "test" else "without"
            raise InputError(f"{folder} holds no {pattern} {rule} cell_ood in its name. {fix}.")
        yield from ((path, folder.resolve().name) for path in sorted(found))


def _is_held_out(path: Path) -> bool:
    return _SPLITS["test"] in path.name.lower()


def _named_type(path: Path) -> str | None:
    """The `pert_type` in a file's name, if there is exactly one."""
    named = [pert_type for pert_type in _START_SIGNS if pert_type in path.name.lower()]
    return named[0] if len(named) == 1 else None


def _json_lines(path: Path) -> Iterator[tuple[str, Any]]:
    content = path.read_bytes()
    found = chardet.detect(content, include_encodings=_UNICODE, no_match_encoding="utf-8")
    try:
        text = content.decode(found["encoding"] or "utf-8")
    except UnicodeError as error:
        raise InputError(f"{path}: {error}. Save the file as UTF-8.") from None
    for number, line in enumerate(text.split("\n"), 1):
        place = f"{path}, line {number}"
        try:
            if line.strip():
                yield place, json.loads(line)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", error)
            raise InputError(f"{place}: this is not JSON ({cause}). Mend it.") from None


def _completed(given: Any, place: str, task: str, pert_type: str | None, folder: str) -> _Row:
    """Validate a row, and fill in its `pert_type`, `folder` and reference response."""
    if not isinstance(given, dict):
        raise InputError(f"{place}: a row must be a JSON object, not {brief(given)}.")
    row = _flattened(given, place)
    row |= {"pert_type": row.get("pert_type") or pert_type, "folder": row.get("folder") or folder}
    for column in ("prompt", "label", "pert_type"):
        if not isinstance(row.get(column), str):
            raise InputError(f"{place}: {column!r} must be text, not {brief(row.get(column))}.")
    row["pert_type"] = _RELEASED_TYPES.get(_normalized(row["pert_type"]), row["pert_type"])
    for column, choices in (("label", _LABELS[task]), ("pert_type", tuple(_START_SIGNS))):
        row[column] = _normalized(str(row[column]))
        _check_choice(f"{place}: for the task {task}, {column!r}", row[column], choices)
    edges = row.get("triplets_ref", row.get("triplets_cell_conditioned"))
    if row.get("response") is None and edges is not None:
        row["response"] = _released_response(row, edges, place)
    if row.get("id") is not None:  # Both folders may ask the same question under one id.
        row["id"] = f"{row['folder']}/{row['id']}"
    return row


def _flattened(row: _Row, place: str) -> _Row:
    """Lift the fields of a PertReasonQA row's `input` and `output` into columns."""
    if not isinstance(row.get("input"), dict):
        return dict(row)
    if row.get("prompt") is None:
        raise InputError(
            f"{place}: this PertReasonQA row has no 'prompt'. Add the prompts with its authors' "
            "script, model_prompt.py, or use their files that have prompts."
        )
    columns = {name: value for name, value in row.items() if value is not None}
    output = columns.pop("output") if isinstance(row.get("output"), dict) else {}
    return {**columns.pop("input"), **output, **columns}


def _released_response(row: _Row, edges: Any, place: str) -> str:
    """The reference response for a PertReasonQA row, which gives only its parts."""
    if not (isinstance(edges, list) and _TRIPLETS.fullmatch(json.dumps(edges))) or any(
        not isinstance(edge, list) for edge in edges
    ):
        raise InputError(
            f"{place}: 'triplets_ref' must be a list of [source, relation, target], not "
            f"{brief(edges)}."
        )
    thinking = row.get("reasoning_text") or " ".join(f"{' '.join(edge)}." for edge in edges)
    return _reply(thinking, row["label"], edges)


def _reply(thinking: str, label: str, edges: Collection[_Edge]) -> str:
    return (
        f"<thinking>{thinking}</thinking>\n<answer>{label}</answer>\n"
        f"<triplet>{json.dumps(edges, ensure_ascii=False)}</triplet>"
    )


# Synthetic networks

_GENES = [f"G{number}" for number in range(1, 10)]
_DRUGS = [f"D{number}" for number in range(1, 10)]
_MAX_EDGES = len(_GENES) - 2
"""A network has two roots, so that a drug need not reach every gene."""
_INSTRUCTIONS = (
    "In this synthetic gene network, predict the effect gene's change: {labels}. Reason in "
    "<thinking>, answer in <answer>, and list the causal path in <triplet> as JSON."
)

_Network = dict[str, tuple[str, str]]
"""Each regulated gene's one regulator, and the relation."""


def synthetic(
    size: int = 1200,
    task: str = "3way",
    split: str = "train",
    folder: str | None = None,
    edges: int = 3,
    seed: int = 0,
) -> Iterator[_Row]:
    """Yield rows about made-up networks, one for each. Labels, types and folders take turns."""
    _check_choice("task", task, _LABELS)
    _check_choice("split", split, _SPLITS)
    if folder is not None:
        _check_choice("folder", folder, _FOLDERS)
    if type(size) is not int or size < 1:
        raise InputError(f"size must be a whole number above 0, not {brief(size)}.")
    fewest = 1 if task == "dir" else 2  # "unchanged" needs an edge that is off the path.
    if type(edges) is not int or not fewest <= edges <= _MAX_EDGES:
        raise InputError(
            f"edges must be a whole number from {fewest} to {_MAX_EDGES}, not {brief(edges)}."
        )
    turns = list(product([folder] if folder else _FOLDERS, _START_SIGNS, _LABELS[task]))
    for number in range(size):
        name = f"synthetic-{split}-{number}"
        group, pert_type, label = turns[number % len(turns)]
        network, question = _sample_problem(f"{seed}/{name}", edges, split, pert_type, label)
        yield {
            "id": name,
            "label": label,
            "pert_type": pert_type,
            "prompt": _prompt(network if group == "noisy" else {}, pert_type, question, task),
            "response": _response(_path(network, question), question, label),
            "folder": group,
            "synthetic": True,
        }


def write_synthetic(
    folder: str | Path, size: int = 1200, held_out: int = 240, edges: int = 3, seed: int = 0
) -> None:
    """Write synthetic files for every task and split, named and laid out like the real data."""
    lines = defaultdict(list)
    for task, (split, mark) in product(_LABELS, _SPLITS.items()):
        split_size = size if split == "train" else held_out
        for row in synthetic(split_size, task, split, None, edges, seed):
            name = f"synthetic_{row['pert_type']}_{mark}_task_{task}.jsonl"
            lines[Path(folder, row.pop("folder"), name).expanduser()].append(json.dumps(row) + "\n")
    for path, contents in lines.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(contents), encoding="utf-8")


def _sample_problem(
    seed: str, edges: int, split: str, pert_type: str, label: str
) -> tuple[_Network, _Question]:
    """Draw networks and questions until one has the wanted label and split.

    The perturbation and the effect gene always have an edge, so only following the edges tells the
    label.
    """
    for attempt in count():
        random = Random(f"{seed}/{attempt}")
        network, source = _network(random, edges, pert_type)
        question = _Question((source,), _START_SIGNS[pert_type], random.choice(list(network)))
        path = _path(network, question)
        outcome = _levels(path, question)[-1] if path else "unchanged"
        fits = label == outcome or (label == "changed" and bool(path))
        if fits and source != question.effect and _split_of(network) == split:
            break
    return network, question


def _network(random: Random, edges: int, pert_type: str) -> tuple[_Network, str]:
    """Draw a forest of regulators in a random order, and the regulator that is perturbed."""
    names = random.sample(_GENES, edges + 2)
    if pert_type == "chemical":
        names[0] = random.choice(_DRUGS)
    regulated = random.sample(range(1, len(names)), edges)
    relations = ("activates", "inhibits")
    network = {names[i]: (random.choice(names[:i]), random.choice(relations)) for i in regulated}
    regulators = [regulator for regulator, _ in network.values()]
    if pert_type == "genetic":
        return network, random.choice(regulators)
    return (network, names[0]) if names[0] in regulators else _network(random, edges, pert_type)


def _split_of(network: _Network) -> str:
    """A network's split. Nothing else decides, so no size, seed or task can leak a held-out one."""
    return "test" if zlib.crc32(repr(sorted(network.items())).encode()) % 5 == 0 else "train"


def _path(network: _Network, question: _Question) -> list[_Edge]:
    """The edges from the perturbation to the effect gene. Empty if there is no such path."""
    path: list[_Edge] = []
    gene = question.effect
    while gene not in question.sources and gene in network:
        path.insert(0, (*network[gene], gene))
        gene = network[gene][0]
    return path if gene in question.sources else []


def _levels(path: list[_Edge], question: _Question) -> list[str]:
    """The direction, up or down, of each gene on the path, the perturbed one first."""
    signs = [question.sign]
    for _, relation, _ in path:
        signs.append(signs[-1] * _SIGNS[relation])
    return list(map(_direction, signs))


def _prompt(network: _Network, pert_type: str, question: _Question, task: str) -> str:
    [source] = question.sources
    if pert_type == "genetic":
        source = f"CRISPRi knockdown of {source} (CRISPRi represses {source})"
    listed = ", ".join(f"{by} {relation} {gene}" for gene, (by, relation) in network.items())
    lines = [
        _INSTRUCTIONS.format(labels=" or ".join(_LABELS[task])),
        f"- **Perturbation ({pert_type}):** {source}",
        f"- **Effect Gene:** {question.effect}",
    ]
    if listed:
        lines.append(f"- **Edges:** {listed}")
    return "\n".join(lines)


def _response(path: list[_Edge], question: _Question, label: str) -> str:
    levels = pairwise(_levels(path, question))
    steps = [
        f"{' '.join(edge)}: {'same as' if before == after else 'opposite of'} {before} is {after}."
        for edge, (before, after) in zip(path, levels, strict=True)
    ]
    no_path = f"No path leads from {question.sources[0]} to {question.effect}."
    return _reply(" ".join(steps) or no_path, label, path)
