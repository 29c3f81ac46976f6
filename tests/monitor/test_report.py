"""What the report holds, and when it is written. `test_browser.py` opens it."""

import json
import shutil
from statistics import fmean

import pytest

from covey.images import as_image
from covey.monitor import report
from covey.monitor.diagnosis import RunHistory
from covey.monitor.live import Throttle
from covey.run import RunFolder
from covey.types import Example, Group
from tests import runs
from tests.monitor.watched import (
    embedded,
    lengthened,
    reported,
    train,
    write_branched_rollout,
    write_rollout,
)
from tests.run.folders import group_with_images, groups, picture, showing

UNRULY = "</script><!-- <b>$data ${library} \u2028"


@pytest.fixture(scope="module")
def finished(tiny_model, tmp_path_factory):
    data = {"train": [row | {"answer": UNRULY} for row in runs.ROWS], "eval": runs.ROWS}
    return train(tiny_model(), tmp_path_factory.mktemp("runs") / "one", steps=3, data=data)


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished.path, tmp_path / "copy")


def run_data(folder):
    report.write([RunHistory.read(RunFolder(folder))], folder / "report.html")
    return embedded(folder / "report.html")["runs"][0]


def test_it_holds_the_folders_figures_and_groups(finished):
    data, metrics = reported(finished), finished.metrics
    assert data["curves"]["steps"] == [1, 2, 3]
    for key in ("reward", "entropy", "length/mean", "gap/abs_mean"):
        assert data["curves"]["values"][key] == pytest.approx([m[key] for m in metrics], rel=1e-4)
    assert data["seconds"]["learn"] == pytest.approx(sum(m["time/learn"] for m in metrics))
    evaluations = runs.lines(finished.path / "evals.jsonl")
    assert [e["interval"] for e in data["evaluations"]] == [e["interval"] for e in evaluations]
    groups = data["rollouts"][-1]["groups"]
    episodes = [episode for group in groups for episode in group["episodes"]]
    shown = [(e["branches"][0]["turns"][0][1], e["reward"], e["advantage"]) for e in episodes]
    assert shown == [(e["text"], e["reward"], e["advantage"]) for e in runs.rollouts(finished, 3)]
    assert groups[0]["prompt"][0][1] in [row["prompt"] for row in runs.ROWS]
    assert groups[0]["answer"] == UNRULY  # `embedded` also finds no "<" in the data.


def test_each_branch_is_shown_from_where_it_leaves_the_earlier_ones(copy):
    write_branched_rollout(copy, 3)
    [group] = run_data(copy)["rollouts"][-1]["groups"]
    branches, [single] = (episode["branches"] for episode in group["episodes"])
    assert [(each["parent"], each["shared"], each["tokens"]) for each in branches] == [
        (None, 1, 4 + 5),
        (0, 2, 2),
        (None, 1, 3),
        (None, 1, 4),
        (None, 0, 6),
    ]
    assert branches[1]["turns"] == [["tool", "busy"], ["assistant", "No idea."]]
    [[_, call]] = branches[2]["turns"]
    assert call.startswith("A sum.\nLet me add.\n") and '"name": "add"' in call
    assert single["turns"] == [["", "Five."]]


def test_thumbnails_are_bounded_and_go_to_prompts_first(copy):
    asked = [picture(n, (320, 200)) for n in range(3)]
    seen = [picture(n, (160, 160)) for n in range(40)]
    write_rollout(copy, 3, [group_with_images(image, *seen) for image in asked])
    (copy / "images" / f"{asked[1].digest}.png").write_bytes(b"damaged")
    shown = run_data(copy)["rollouts"][-1]
    links = [f"../images/{image.digest}.png" for image in asked]
    assert [group["prompt"] for group in shown["groups"]] == [
        [["user", "How many?", link]] for link in links
    ]
    thumbnails = shown["thumbnails"]
    assert list(thumbnails)[:2] == links[::2] and len(thumbnails) > 2
    assert as_image(thumbnails[links[0]]).size == (160, 100)
    assert len(json.dumps(thumbnails)) < 200_000


def test_a_log_cannot_put_a_file_from_outside_the_folder_in_the_report(copy):
    image = picture(0)
    (outside := copy.parent / f"{image.digest}.png").write_bytes(image.read())
    write_rollout(copy, 3, [Group(Example("q", showing(str(outside))), groups()[0].episodes)])
    assert run_data(copy)["rollouts"][-1]["thumbnails"] == {}


def test_secrets_that_an_older_run_stored_are_left_out(copy):
    record = json.loads((copy / "config.json").read_text())
    options = {"token": "made-up-1", "note": {"made-up-2": "made-up-3"}, "limit": 3}
    record["rewards"][0]["options"] = options
    record["sampler"] |= {"launch": "serve made-up-4", "urls": ["http://me:made-up-5@node"]}
    (copy / "config.json").write_text(json.dumps(record))
    line = {"group": 0, "errors": {"judge": "KeyError: made-up-1"}}
    (copy / "rollouts/step-000001.jsonl").write_text(json.dumps(line) + "\n")
    assert run_data(copy)["settings"]["rewards.0.options.limit"] == 3
    assert "made-up" not in (copy / "report.html").read_text()


def test_half_written_and_damaged_lines_and_pruned_steps_are_left_out(copy):
    first, _, third = (copy / "metrics.jsonl").read_text().splitlines()
    (copy / "metrics.jsonl").write_text(f"{first}\n\0\0\0\n{third}\n{third[:50]}")
    (copy / "rollouts/step-000001.jsonl").unlink()
    (copy / "rollouts/step-000002.jsonl").write_text('{"group": 0, "te')
    shutil.copy(copy / "rollouts/step-000003.jsonl", copy / "rollouts/step-000004.jsonl")
    data = run_data(copy)
    assert data["curves"]["steps"] == [1, 3]
    assert [step["step"] for step in data["rollouts"]] == [3]


def test_the_data_of_a_huge_run_is_small(finished, tmp_path):
    folder = lengthened(finished.path, tmp_path / "long", 10_000)
    line = runs.rollouts(finished, 1)[0] | {"text": "start" + "x" * 100_000 + "end"}
    lines = "".join(json.dumps(line | {"group": index // 4}) + "\n" for index in range(80))
    (folder / "rollouts/step-009000.jsonl").write_text(lines)
    data = run_data(folder)
    assert len(json.dumps(data)) < 600_000
    assert data["curves"]["steps"] == list(range(20, 10_001, 20))
    assert data["curves"]["values"]["reward"][0] == pytest.approx(fmean(range(1, 21)) / 10_000)
    assert data["curves"]["values"]["length/max"][0] == max(
        m["length/max"] for m in finished.metrics
    )
    [[_, text]] = data["rollouts"][-1]["groups"][0]["episodes"][0]["branches"][0]["turns"]
    assert text.startswith("start") and text.endswith("end") and "96,008 characters" in text


def test_it_is_there_during_a_run_and_current_after_a_failure_and_a_resume(tiny_model, tmp_path):
    out, seen = tmp_path / "run", []

    def fail_at_3(metrics, groups):
        seen.append(embedded(out / "report.html")["runs"][0]["step"])
        if metrics["step"] == 3:
            raise KeyError

    with pytest.raises(KeyError):
        train(tiny_model(), out, steps=4, callbacks=[fail_at_3], checkpoint={"every": 1})
    assert seen[0] == 1
    assert embedded(out / "report.html")["runs"][0]["step"] == 3
    shutil.rmtree(out / "checkpoints/step-000003")  # As if it had been killed before that.
    run = train(tiny_model(), out, steps=4)
    assert reported(run)["curves"]["steps"] == [1, 2, 3, 4]


def test_a_report_that_cannot_be_written_costs_one_warning(tiny_model, tmp_path, caplog):
    train(tiny_model(), tmp_path / "run", steps=1)
    (tmp_path / "run/report.html").unlink()
    (tmp_path / "run/report.html").mkdir()
    run = train(tiny_model(), tmp_path / "run", steps=3)
    assert len(run.metrics) == 3
    [warning] = caplog.messages
    assert warning.startswith("The report failed, and training goes on: IsADirectoryError")
    assert not list(run.path.glob(".*.partial"))


def test_refreshing_takes_a_bounded_share_however_slow_it_gets():
    now, spent, times = [0.0], 0.0, 0
    throttle = Throttle(clock=lambda: now[0])
    for step in range(10_000):
        now[0] += 1
        if throttle.due:
            with throttle.timing():
                now[0] += (cost := 0.01 + step / 5_000)
            spent, times = spent + cost, times + 1
    assert spent - cost <= 0.01 * now[0]
    assert times > 100
