"""The endpoint, over plain HTTP."""

import asyncio
import http.client
import json
import os
import threading
from urllib.parse import urlsplit

import httpx
import pytest

from covey.agents import ChatRequest, RequestError
from covey.agents.endpoint import MAX_BODY_BYTES, Endpoint
from covey.agents.http_clients import bypass_proxies
from covey.runtime.event_loop import EventLoopThread
from covey.runtime.notices import warning_once
from tests.agents.scripted import LONG, QUESTION, Replies, calling, reply

TOOL = {"type": "function", "function": {"parameters": {"z": 1, "a": 2}, "name": "add"}}


@pytest.fixture(scope="module")
def server():
    endpoint, sampler = Endpoint("tiny"), EventLoopThread()
    with httpx.Client(base_url=endpoint.base_url, trust_env=False, verify=False) as client:
        client.timeout = LONG
        yield endpoint, sampler, client
    sampler.close()
    endpoint.close()


class Episode:
    """A running episode, and a client that has its key."""

    def __init__(self, server, complete):
        endpoint, self._sampler, self.client = server
        self._block = endpoint.session(complete)
        self.session = self._sampler.run(self._block.__aenter__())
        self.headers = {"authorization": f"Bearer {self.session.key}"}

    def post(self, **content):
        return self.client.post("chat/completions", headers=self.headers, **content)

    def ask(self, **fields):
        return self.post(json={"model": "any", "messages": QUESTION, **fields})

    def connect(self):
        """A connection on which a request has begun."""
        url = urlsplit(str(self.client.base_url))
        connection = http.client.HTTPConnection(url.netloc, timeout=LONG)
        connection.putrequest("POST", "/v1/chat/completions")
        connection.putheader("authorization", self.headers["authorization"])
        return connection

    def end(self):
        if not self.session.ended.done():
            self._sampler.run(self._block.__aexit__(None, None, None))


@pytest.fixture
def episode(server):
    started = []

    def start(complete=None):
        started.append(Episode(server, complete or Replies()))
        return started[-1]

    yield start
    for each in started:
        each.end()


class Endless:
    """A sampler that never answers."""

    def __init__(self):
        self.began, self.cancelled = threading.Event(), threading.Event()

    async def __call__(self, request):
        self.began.set()
        try:
            await asyncio.sleep(LONG)
        finally:
            self.cancelled.set()


def refusal(response):
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return response.status_code, error["code"], error["param"]


def test_a_completion_has_usage_logprobs_and_token_ids(episode):
    body = episode().ask(logprobs=True, return_token_ids=True, n=2).json()
    assert (body["object"], body["model"]) == ("chat.completion", "tiny")
    assert body["usage"] == {"prompt_tokens": 3, "completion_tokens": 4, "total_tokens": 7}
    assert body["prompt_token_ids"] == [1, 2, 3]
    assert [choice["index"] for choice in body["choices"]] == [0, 1]
    choice = body["choices"][0]
    assert choice["message"] == {"role": "assistant", "content": "hi"}
    assert (choice["finish_reason"], choice["token_ids"]) == ("stop", [4, 5])
    second = {"token": "é", "logprob": -1.5, "bytes": [195, 169], "top_logprobs": []}
    assert choice["logprobs"]["content"][1] == second


def test_a_stream_holds_the_same_reply(episode):
    options = {"return_token_ids": True, "stream_options": {"include_usage": True}}
    response = episode(Replies(reply("a\n\ndata: b", "length"))).ask(stream=True, **options)
    assert response.headers["content-type"] == "text/event-stream"
    *events, done = (line.removeprefix("data: ") for line in response.text.strip().split("\n\n"))
    *chunks, usage = map(json.loads, events)
    choices = [chunk["choices"][0] for chunk in chunks]
    assert "".join(choice["delta"].get("content", "") for choice in choices) == "a\n\ndata: b"
    assert [token for choice in choices for token in choice.get("token_ids", ())] == [4, 5]
    assert (chunks[0]["prompt_token_ids"], choices[-1]["finish_reason"]) == ([1, 2, 3], "length")
    assert (usage["choices"], usage["usage"]["total_tokens"], done) == ([], 5, "[DONE]")


def test_a_conversation_reaches_the_sampler_in_the_form_of_chat_templates(episode):
    playing = episode(replies := Replies(called := calling("add", a=1)))
    [choice] = playing.ask(tools=[TOOL]).json()["choices"]
    assert (choice["finish_reason"], choice["message"]["content"]) == ("tool_calls", None)
    parts = [{"type": "text", "text": "Be"}, {"type": "text", "text": "brief"}]
    result = {"role": "tool", "tool_call_id": "a1b2c3d4e", "content": "2"}
    said = choice["message"] | {"refusal": None, "reasoning": "hm"}
    messages = [{"role": "developer", "content": parts}, said, result]
    playing.ask(messages=messages, tools=[TOOL], stop="x", max_completion_tokens=9, n=None)
    expected = [
        {"role": "system", "content": "Be\nbrief"},
        called.message | {"reasoning_content": "hm"},
        result | {"name": "add"},
    ]
    assert replies.requests[1] == ChatRequest(expected, [TOOL], 9, ("x",))
    assert json.dumps(replies.requests[1].tools) == json.dumps([TOOL])


def test_a_clients_sampling_settings_change_nothing_and_are_named_once(episode, caplog):
    playing = episode(replies := Replies())
    with warning_once():
        for _ in range(2):
            playing.ask(temperature=0, seed=1, presence_penalty=0, tool_choice="required", user="u")
    assert replies.requests == [ChatRequest(QUESTION)] * 2
    named = [record.message.split()[4] for record in caplog.records]
    assert named == ["temperature,", "seed,", "tool_choice,"]


def test_a_key_serves_its_own_episode_and_only_while_that_runs(episode):
    first, second = episode(Replies(reply("1"))), episode(Replies(reply("2")))
    said = [each.ask().json()["choices"][0]["message"]["content"] for each in (first, second)]
    assert said == ["1", "2"]
    first.end()
    assert refusal(first.ask()) == (401, "invalid_api_key", None)
    assert second.client.get("models", headers=second.headers).json()["data"][0]["id"] == "tiny"
    assert refusal(second.client.get("models")) == (401, "invalid_api_key", None)


def test_a_key_that_a_message_quotes_is_not_kept(episode):
    playing = episode(replies := Replies())
    playing.ask(messages=[{"role": "user", "content": f"KEY={playing.session.key}"}])
    assert replies.requests[0].messages[0]["content"] == "KEY=NOT-STORED"


def user(content):
    return {"messages": [{"role": "user", "content": content}]}


BROKEN_CALL = {"id": "1", "function": {"name": "add", "arguments": "{"}}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": []}, "messages"),
        ({"messages": None}, "messages"),
        ({"messages": QUESTION * 10_001}, "messages"),
        ({"messages": [{"role": "robot"}]}, "messages.0.role"),
        (user(7), "messages.0.content"),
        (user([{"type": "image_url", "image_url": {"url": "data:,"}}]), "messages.0.content"),
        (
            {"messages": [{"role": "assistant", "tool_calls": [BROKEN_CALL]}]},
            "messages.0.tool_calls.0.function.arguments",
        ),
        ({"tools": [{"type": "web_search"}]}, "tools.0.type"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"n": 1000}, "n"),
        ({"stop": [""]}, "stop.0"),
        (
            {"messages": [calling("add").message], "continue_final_message": True},
            "continue_final_message",
        ),
    ],
)
def test_a_bad_field_is_named(episode, fields, param):
    response = episode(replies := Replies()).ask(**fields)
    assert (refusal(response), replies.requests) == ((400, "invalid_value", param), [])


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b"\xff", b"[" * 100_000, json.dumps(user("\ud800")), b'{"n": NaN}'],
    ids=range(7),
)
def test_a_body_that_is_no_json_object_is_refused(episode, body):
    assert refusal(episode().post(content=body)) == (400, "invalid_json", None)


def test_an_oversized_request_is_refused_before_it_is_sent(episode):
    connection = episode().connect()
    connection.putheader("content-length", str(MAX_BODY_BYTES + 1))
    connection.endheaders()
    response = connection.getresponse()
    assert (response.status, json.load(response)["error"]["code"]) == (413, "request_too_large")
    connection.close()


def test_an_oversized_request_of_unknown_length_is_refused(episode):
    playing = episode()
    chunks = (b" " * 2**20 for _ in range(MAX_BODY_BYTES // 2**20 + 4))
    assert refusal(playing.post(content=chunks)) == (413, "request_too_large", None)
    assert playing.ask().status_code == 200


def test_the_responses_api_is_refused_with_what_to_use(episode):
    playing = episode()
    response = playing.client.post("responses", headers=playing.headers, json={})
    assert refusal(response)[0] == 404 and "chat.completions" in response.text


def test_the_samplers_refusal_reaches_the_client(episode):
    full = RequestError(400, "context_length_exceeded", "Too long.", "messages")
    playing = episode(replies := Replies(reply(), full))
    assert len(playing.ask(n=2).json()["choices"]) == 2
    assert replies.requests == [ChatRequest(QUESTION, n=2)]
    assert refusal(playing.ask(stream=True)) == (400, "context_length_exceeded", "messages")


def test_sampling_stops_when_the_client_leaves(episode):
    connection = episode(sampler := Endless()).connect()
    body = json.dumps({"messages": QUESTION}).encode()
    connection.putheader("content-length", str(len(body)))
    connection.endheaders(body)
    assert sampler.began.wait(LONG)
    connection.close()
    assert sampler.cancelled.wait(LONG)


def test_a_request_that_outlives_its_episode_is_cancelled_and_refused(episode):
    playing = episode(sampler := Endless())
    ending = threading.Thread(target=lambda: sampler.began.wait(LONG) and playing.end())
    ending.start()
    assert refusal(playing.ask())[0] == 401
    ending.join()
    assert sampler.cancelled.is_set()


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({}, None),
        ({"HTTP_PROXY": "http://127.0.0.1:9"}, "127.0.0.1"),
        ({"all_proxy": "http://127.0.0.1:9", "NO_PROXY": "a, b"}, "a,b,127.0.0.1"),
        ({"http_proxy": "http://127.0.0.1:9", "no_proxy": "*"}, "*"),
    ],
)
def test_loopback_is_exempt_from_a_proxy(monkeypatch, before, after):
    monkeypatch.setattr(os, "environ", dict(before))
    bypass_proxies()
    assert (os.environ.get("no_proxy"), os.environ.get("NO_PROXY")) == (after, after)
