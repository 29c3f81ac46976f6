import os

import pytest

from covey.errors import InputError
from covey.run import RunFolder, load_settings, resuming
from covey.runtime import credentials
from covey.runtime.credentials import MARK, redact, secrets_in
from tests import runs
from tests.monitor.watched import train
from tests.run.folders import contents, groups, record, write_weights


@pytest.mark.parametrize(
    "text",
    [
        "https://{}@host:8000/v1",
        "https://host/v1?page=2&api_key={}&n=1",
        "https://host/rows.jsonl?X-Amz-Signature={}",
        "HF_TOKEN={} vllm serve m --api-key {} --port 8000",
        "serve --api-key={} --proxy socks5://{}@host",
        "DB_PASSWORD={} sh -c 'serve --password {} --tokenizer t' -H {}",
        "user: me, password: {}",
        "Server=db;Pwd={};Timeout=3",
    ],
)
@pytest.mark.parametrize("secret", ["hunter2", "me:p@ss%20word"])
def test_only_the_credential_is_taken_out(text, secret):
    expected = text.replace("{}", MARK)
    assert redact(text.replace("{}", secret)) == redact(expected) == expected


def test_all_else_stays():
    values = {
        "urls": ["http://node1:8000/a@b?page=2", "runs/a@300", "me@example.org"],
        "options": {"stop_token": "</s>", "max_tokens": 5, "use_auth": True, "api_key": None},
        "launch": "vllm serve m --tokenizer t --max-num-batched-tokens 9",
        "data": {"system": "Write key=value.", "balance": {"kind": {"secret": 1.0}}},
        "stages": [{"data": {"template": "Try --password {prompt}"}}],
    }
    assert redact(values) == values


NAMES = """
token password pwd db_pass secret key auth cookie bearer credentials signature passphrase dsn
connection_string apiKey APIKey openai_key judgeToken X-Auth X-Api-Key AWS_SECRET_ACCESS_KEY
aws_access_key_id api_keys Authorization extra_headers clientsecret
reward_key score_token
"""


@pytest.mark.parametrize("name", NAMES.split())
@pytest.mark.parametrize("value", ["text", ["me", "text"], {"X-Team": "text"}])
def test_a_value_with_a_credentials_name_is_hidden(name, value):
    shown = {"X-Team": MARK} if isinstance(value, dict) else MARK
    expected = {"options": [{"client": {name: shown}}]}
    assert redact({"options": [{"client": {name: value}}]}) == redact(expected) == expected


@pytest.mark.parametrize(
    "value",
    [
        [["X-Api-Key", "4321"]],
        {"name": "api_key", "value": "4321"},
        {"password": 4321},
        "postgres://u:a/4321@h/db",
    ],
)
def test_a_credential_of_another_shape_is_hidden(value):
    assert "4321" not in str(redact(value))


def test_a_number_with_an_ambiguous_name_stays():
    values = {"pass_mark": 3, "scores": {"pass": 1, "fail": 0}, "labels": ["pass", "fail"]}
    assert redact(values) == values


def test_harmless_names_stay():
    names = (
        "max_tokens tokenizer stop_token eos_token_id answer_key keywords author monkey pass_rate "
        "token_budget api_key_env sort_keys passage path"
    )
    values = dict.fromkeys(names.split(), "text")
    assert redact(values) == values


def test_the_secrets_are_what_is_hidden():
    values = {
        "headers": {"A": "Bearer abcdef"},
        "run": "x --password 'ghijkl' -n 123456",
        "key": "a",
    }
    assert secrets_in(values) == {"Bearer abcdef", "abcdef", "ghijkl"}


def test_an_exception_that_quotes_a_secret_reaches_no_file_or_warning(
    tiny_model, tmp_path, caplog, monkeypatch
):
    monkeypatch.setattr(credentials, "_remembered", set())
    monkeypatch.setenv("JUDGE_API_KEY", "made-up-2")
    calls = []

    def judge(completion, password, note):
        calls.append(completion)
        if len(calls) % 2:
            raise PermissionError(f"{password} and {os.environ['JUDGE_API_KEY']} were refused")
        return 1.0

    options = {"password": "made-up-1", "note": "private text"}
    rewards = [{"name": judge, "options": options, "in_process": True}]
    run = train(tiny_model(), tmp_path / "run", steps=1, rewards=rewards)
    errors = {line["errors"]["judge"] for line in runs.rollouts(run, 1) if "errors" in line}
    assert errors == {f"PermissionError: {MARK} and {MARK} were refused"}
    assert "were refused" in caplog.text
    assert "made-up" not in caplog.text
    assert not any(b"made-up" in content for content in contents(run.path).values())
    assert "private text" not in (run.path / "report.html").read_text()


def given(secret):
    return {
        "sampler": {"urls": [f"http://me:{secret}@node:8000"]},
        "teachers": [{"url": f"http://me:{secret}@teacher"}],
        "rewards": [
            {"name": "j.py:f", "options": {"api_key": secret, "at": f"x://a?key={secret}"}}
        ],
    }


def test_a_run_stores_no_credential_and_resumes_with_a_new_one(tmp_path):
    facts = {"engine": {"servers": ["http://me:hunter2@node"]}}
    with resuming.open_run(RunFolder(tmp_path), record(**given("hunter2")) | facts) as folder:
        folder.commit(1, groups(), {}, [])
        folder.save_checkpoint(1, {}, write_weights)
    assert not any(b"hunter2" in content for content in contents(tmp_path).values())
    assert resuming.check(folder, record(**given("rotated")))
    with pytest.raises(InputError, match=r"rewards\[0\]\.options\.api_key: .*never stores"):
        load_settings.for_training(tmp_path)
    assert load_settings.for_training(tmp_path, [], given("rotated"))
    assert load_settings.for_inference(tmp_path, grades=False)
