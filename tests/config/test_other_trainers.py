import re

import pytest

from covey.config.loading import load
from covey.config.schema import all_keys
from covey.config.validation import COUNTERPARTS
from covey.errors import InputError


def test_every_target_is_a_real_setting_and_every_name_gets_its_own_answer():
    settings = set(all_keys())
    assert settings.isdisjoint(name for entry in COUNTERPARTS for name in entry.names.split())
    for names, setting, note in COUNTERPARTS:
        assert setting is None or setting in settings
        assert set(re.findall(r"[a-z]+(?:\.[a-z_]+)+", note)) <= settings
        for name in names.split():
            if not name.startswith("model."):  # covey's own `model` is no table.
                with pytest.raises(InputError, match=f"is '{setting}'" if setting else "no such"):
                    load({"model": "m"}, [f"{name}=1"])


@pytest.mark.parametrize(
    ("name", "answer"),
    [
        ("learning_rate", "'optimizer.lr'"),
        ("optimizer.learning_rate", "'optimizer.lr'"),
        ("num_generations", "'rollout.group_size'"),
        ("num_iterations", "'algorithm.epochs'"),
        ("actor_rollout_ref.actor.optim.lr", "'optimizer.lr'"),
        ("actor_rollout_ref.model.path", "'model'"),
        ("actor_rollout_ref.rollout.n", "'rollout.group_size'"),
        ("actor_rollout_ref.rollout.temperature", "'rollout.temperature'"),
        ("data.train_batch_size", "'rollout.prompts'"),
        ("algorithm.filter_groups.enable", "'algorithm.dynamic_sampling'"),
        ("gradient_accumulation_steps", "needs no such setting"),
    ],
)
def test_the_answer_is_the_same_wherever_the_name_is_given(tmp_path, name, answer):
    (path := tmp_path / "a.toml").write_text(f'model = "m"\n{name} = 1\n')
    for arguments in ([path], [{"model": "m"}, [f"{name}=1"]], [{"model": "m"}, [], {name: 1}]):
        with pytest.raises(InputError, match=answer):
            load(*arguments)
