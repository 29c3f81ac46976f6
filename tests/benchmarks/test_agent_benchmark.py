import pytest

pytestmark = pytest.mark.backends


def test_each_form_of_the_task_plays_all_its_tries(tiny_model):
    from benchmarks import agent

    small = [f"model={tiny_model()}", "rollout.prompts=1", "rollout.group_size=2", "data.eval=null"]
    for form in agent.FORMS.values():
        [line], _ = agent.train(small, form | {"steps": 1})
        assert (line["turns/max"], line["env/unfinished"], line["failed"]) == (agent.TRIES, 0, 0)
