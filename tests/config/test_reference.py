from pathlib import Path

from covey.config.reference import render


def test_the_settings_reference_is_current():
    page = Path(__file__).parents[2] / "docs" / "settings.md"
    assert page.read_text(encoding="utf-8") == render(), "Run `make docs`."


def test_every_setting_is_described():
    rows = [line for line in render().splitlines() if line.startswith("| `")]
    assert any(row.startswith("| `lr` | a number |") for row in rows)
    assert [row for row in rows if row.endswith("|  |")] == []


def test_the_keys_that_stages_take_again_are_listed_once():
    page = render()
    assert page.count("| `group_size` |") == page.count("| `preset` |") == 1
    assert "## `stages`" in page and "## `stages.optimizer`" in page
    assert all(f"## `{name}`" in page for name in ("data", "rollout", "algorithm"))
