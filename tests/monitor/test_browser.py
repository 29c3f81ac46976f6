"""The report in a real browser: used as a person would, with no error and no request."""

from contextlib import contextmanager

import numpy as np
import pytest

from covey.monitor import report
from covey.monitor.diagnosis import RunHistory
from covey.run import RunFolder
from tests import runs
from tests.monitor import browser as browsers
from tests.monitor.watched import Twice, lengthened, train, write_branched_rollout, write_rollout
from tests.run.folders import group_with_images, picture

pytestmark = pytest.mark.backends

MARKUP = '</script><img id="made" src="missing.png"><b>bold</b>'


@pytest.fixture(scope="module")
def folders(tiny_model, tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    data = {"train": [row | {"prompt": row["prompt"] + MARKUP} for row in runs.ROWS]}
    data |= {"eval": runs.ROWS, "eval_sets": {"few": runs.ROWS[:2]}}
    settings = {"data": data, "eval": {"every": 2}, "algorithm": {"kl": 0.1}}
    train(tiny_model(), root / "sound", **settings)
    train(tiny_model(), root / "<i>seed", **settings, seed=1, steps=4)
    train(tiny_model(), root / "<i>cut", rollout={"stop": [], "max_tokens": 3})
    train(tiny_model(), root / "turns", steps=2, env=Twice, rewards=[], rollout={"max_turns": 2})
    train(tiny_model(), root / "taught", steps=2, rewards=[], teachers=[{"base": True}])
    train(tiny_model(), root / "sft", steps=1, rewards=[], algorithm={"preset": "sft"})
    return root


@pytest.fixture(scope="module")
def browser(folders):
    pytest.importorskip("playwright")
    if browsers.executable() is None:
        pytest.skip("there is no chromium on the PATH")
    with browsers.chromium() as started:
        yield started


@contextmanager
def opened(browser, file, **options):
    context = browser.new_context(offline=True, **options)
    page, errors, requests = context.new_page(), [], []
    page.set_default_timeout(120_000)
    page.on("console", lambda message: errors.append(message.text))
    page.on("pageerror", lambda error: errors.append(str(error)))
    page.on("request", lambda request: requests.append(request.url))
    page.goto(file.as_uri())
    yield page
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    context.close()
    assert errors == []
    assert requests == [file.as_uri()]


def written(file, *folders):
    report.write([RunHistory.read(RunFolder(folder)) for folder in folders], file)
    return file


def plot(page, title):
    heading = page.get_by_role("heading", name=title, exact=True)
    return page.locator(".chart", has=heading).locator(".plot")


def drawn(page, title):
    return plot(page, title).evaluate("plot => plot.data.map(trace => trace.y)")


def test_a_run_is_read_zoomed_and_browsed(browser, folders):
    folder = RunFolder(folders / "sound")
    metrics, evaluations = folder.metrics(), folder.evaluations()
    with opened(browser, folder.path / "report.html") as page:
        assert "No known problem" in page.inner_text("#diagnosis")
        page.uncheck("#smooth")
        titles = {
            "Training reward": "reward",
            "Entropy": "entropy",
            "Sampler's gap": "gap/abs_mean",
        }
        titles |= {"Length in tokens": "length/mean", "KL to the starting model": "kl"}
        page.select_option("#more", "time/learn")
        for title, key in (titles | {"time/learn": "time/learn"}).items():
            assert drawn(page, title)[0] == pytest.approx([m[key] for m in metrics], rel=1e-4)
        low, high, centre = drawn(page, "Held-out reward")
        assert centre == [each["reward"] for each in evaluations]
        assert list(map(list, zip(low, high, strict=True))) == [e["interval"] for e in evaluations]
        named = [each["sets"]["few"]["reward"] for each in evaluations]
        assert drawn(page, "Held-out reward: few")[-1] == named
        assert "sampling" in page.inner_text("#time")

        reward = plot(page, "Training reward")
        reward.hover()
        reward.locator(".hoverlayer .legend").wait_for()
        page.mouse.down()
        reward.hover(position={"x": 90, "y": 90}, force=True)
        page.mouse.up()
        page.wait_for_selector(".dragcover", state="detached")
        start, end = reward.evaluate("plot => plot.layout.xaxis.range")
        assert 1 < start < end < 4

        page.select_option("#group-step", label="Step 2")
        page.locator(".group summary").nth(3).click()
        lines = [line for line in runs.rollouts(folder, 2) if line["group"] == 3]
        group = page.locator(".group").nth(3)
        assert group.locator(".advantage").all_inner_texts() == [
            f"{line['advantage']:+.3f}" for line in lines
        ]
        assert group.locator(".episode .turn").all_text_contents() == [e["text"] for e in lines]
        assert MARKUP in group.locator(".prompt").inner_text()
        assert page.locator("#made").count() == 0
        page.fill("#group-search", "100 + 3")
        assert 1 <= page.locator(".group").count() <= 2
        page.select_option("#group-kind", "flat")
        assert "No group" in page.inner_text("#group-list")


def test_runs_are_compared_on_a_narrow_dark_screen(browser, folders, tmp_path):
    file = written(tmp_path / "both.html", folders / "sound", folders / "<i>cut")
    phone = {"viewport": {"width": 380, "height": 800}, "color_scheme": "dark"}
    with opened(browser, file, **phone) as page:
        first = page.locator(".finding").first.inner_text()
        assert "cut off" in first and "<i>cut" in first and "rollout.max_tokens (3)" in first
        page.uncheck("#smooth")
        assert len(drawn(page, "Training reward")) == 2
        plot(page, "Training reward").hover()
        assert "<i>cut" in page.locator(".hoverlayer .legend").text_content()
        page.select_option("#group-run", label="<i>cut")
        assert page.locator(".group[open] .tag").first.inner_text() == "cut off"
        differing = page.locator("#settings td:first-child").all_inner_texts()
        assert "rollout.max_tokens" in differing and "seed" not in differing
        background = "plot => plot.layout.plot_bgcolor"
        dark = plot(page, "Entropy").evaluate(background)
        page.emulate_media(color_scheme="light")
        page.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")
        assert plot(page, "Entropy").evaluate(background) != dark


def test_seeds_are_one_curve_with_a_band_and_each_can_be_drawn(browser, folders, tmp_path):
    both = [RunFolder(folders / name) for name in ("sound", "<i>seed")]
    long, short = ([m["reward"] for m in folder.metrics()] for folder in both)
    mean, spread = np.mean([long[:4], short], 0), np.std([long[:4], short], 0, ddof=1)
    held_out = [folder.evaluations()[2]["reward"] for folder in both]
    with opened(browser, written(tmp_path / "seeds.html", *(f.path for f in both))) as page:
        summary = page.inner_text("#summary")
        assert f"{np.mean(held_out):.3f} ± {np.std(held_out, ddof=1):.3f}\t" in summary
        assert "{sound,<i>seed}" in summary and "2 seeds" in summary and "<i>seed does" in summary
        assert "standard deviation" in page.inner_text("#band-note")
        page.uncheck("#smooth")
        *curves, rest = drawn(page, "Training reward")
        np.testing.assert_allclose(curves, [mean - spread, mean + spread, mean], rtol=1e-3)
        assert rest == [None] * 4 + [pytest.approx(each, rel=1e-4) for each in long[4:]]
        named = [[e["sets"]["few"]["reward"] for e in f.evaluations()[:3]] for f in both]
        assert drawn(page, "Held-out reward: few")[2] == pytest.approx(np.mean(named, 0))
        plot(page, "Entropy").hover()
        assert "<i>seed" in page.locator(".hoverlayer .legend").text_content()

        page.select_option("#seeds", label="Every run")
        assert list(map(len, drawn(page, "Training reward"))) == [6, 4]
        page.select_option("#seeds", label="Only <i>seed")
        page.select_option("#axis", label="By time")
        [trace] = plot(page, "Training reward").evaluate("plot => plot.data")
        assert trace["y"] == pytest.approx(short, rel=1e-4)
        elapsed = np.cumsum([m["time/step"] for m in both[1].metrics()])
        assert trace["x"] == pytest.approx(elapsed, rel=1e-4)


@pytest.mark.parametrize(
    ("name", "place", "text"),
    [("turns", "#groups", "again"), ("taught", "#summary", "teacher"), ("sft", "#groups", "it is")],
)
def test_other_kinds_of_run(browser, folders, name, place, text):
    with opened(browser, folders / name / "report.html") as page:
        assert text in page.inner_text(place)
        assert not {"NaN", "undefined", "null"} & set(page.inner_text("main").split())


def test_an_episodes_branches_are_shown_and_searched(browser, folders, tmp_path):
    folder = lengthened(folders / "turns", tmp_path / "branched", 2)
    write_branched_rollout(folder, 2, MARKUP)
    with opened(browser, written(tmp_path / "branched.html", folder)) as page:
        episode = page.locator(".episode", has_text="5 branches")
        origins = episode.locator(".origin").all_inner_texts()
        assert origins[:2] == [
            "Branch 1, after the prompt: 9 tokens",
            "Branch 2, after 2 messages of branch 1: 2 tokens",
        ]
        assert origins[4:] == ["Branch 5, from the start: 6 tokens"]
        assert MARKUP in episode.inner_text() and page.locator("#made").count() == 0
        for text, groups in [("no idea", 1), ("no such words", 0)]:
            page.fill("#group-search", text)
            assert page.locator(".group").count() == groups


@pytest.mark.parametrize("width", [1200, 380])
def test_images_are_shown_as_thumbnails(browser, folders, tmp_path, width):
    folder = lengthened(folders / "turns", tmp_path / "images", 2)
    seen = [picture(n, (40, 30)) for n in range(35)]
    write_rollout(folder, 2, [group_with_images(picture(0, (640, 320), "TIFF"), *seen)])
    file, viewport = written(tmp_path / "images.html", folder), {"width": width, "height": 800}
    with opened(browser, file, viewport=viewport) as page:
        sizes = "images => images.map(image => [image.naturalWidth, image.naturalHeight])"
        assert page.locator("summary img, .prompt img").evaluate_all(sizes) == [[160, 80]] * 2
        assert page.locator(".episode img").evaluate_all(sizes) == [[40, 30]] * 31
        assert page.locator(".images .tag").all_inner_texts() == ["image"] * 4


def test_a_long_run_beside_one_with_no_step(browser, folders, tmp_path):
    long = lengthened(folders / "sound", tmp_path / "long", 10_000)
    empty = lengthened(folders / "sft", tmp_path / "empty", 1)
    (empty / "metrics.jsonl").unlink()
    with opened(browser, written(tmp_path / "long.html", long, empty)) as page:
        assert {len(values) for values in drawn(page, "Training reward")} == {500}
    with opened(browser, written(tmp_path / "empty.html", empty)) as page:
        assert "so far" in page.inner_text("#diagnosis")
