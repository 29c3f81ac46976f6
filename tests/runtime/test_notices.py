from covey.runtime.notices import warn, warning_once


def test_each_job_shows_each_kind_of_warning_once(caplog):
    for _ in range(2):
        with warning_once():
            warn("a", "100% first")
            warn("a", "second")
            warn("b", "third")
    assert caplog.messages == ["100% first", "third"] * 2
