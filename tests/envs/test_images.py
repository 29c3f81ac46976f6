"""Images in the observations of environments, tools and agents."""

import base64
import io
import json
from urllib.error import HTTPError

import PIL.Image
import pytest

from covey import Step
from covey.config import load
from covey.images import as_image, images_in, text_of
from covey.training import components
from covey.types import Example
from tests import tiny_vision
from tests.agent_functions import Client
from tests.envs import playing
from tests.rollout.seeing import Says, chat_for, expected, parts, user

PICTURES = [tiny_vision.picture(seed) for seed in range(3)]
A, B, C = map(as_image, PICTURES)
CALL = '<tool_call>{"name": "look", "arguments": {}}</tool_call>'
TEMPLATE = tiny_vision.chat_template("qwen2_5_vl").replace("<turn>", "</s>")


def play(*replies, rows=(), chat=None, **settings):
    """One episode for each row, the chat tokenizer, and the sampler's requests."""
    chat = chat or chat_for("qwen2_5_vl", added=tuple('{}"'), chat_template=TEMPLATE)
    sampler = Says(chat, *replies or ["a"])
    rows = rows or [Example("1", [user("Q")])]
    with components.open_job() as job:
        generator = components.episode_generator(load({"model": "m", **settings}), chat, 1, 1, job)
        groups = job.wait(generator.generate(sampler, rows, 0, (0,)))
    return [group.episodes[0] for group in groups], chat, sampler.requests


def seen(episode):
    return [span.image for span in episode.images]


def showing(observation):
    return lambda completion, turn: observation if turn == 1 else None


def png(picture):
    picture.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def url_part(url):
    return {"type": "image_url", "image_url": {"url": url}}


def inline(data):
    return url_part(f"data:image/png;base64,{base64.b64encode(data).decode()}")


@pytest.mark.parametrize("family", ["smolvlm", "qwen2_5_vl", "gemma3"])
def test_an_episode_with_images_in_each_turn_is_what_the_processor_would_write(family):
    class Gallery:
        def reset(self, example):
            self.turn = 0
            return [*example.messages, {"role": "user", "content": ["and", PICTURES[1]]}]

        def step(self, reply):
            self.turn += 1
            return Step([PICTURES[2], "\nnext", PICTURES[0]], done=self.turn == 3)

    template = tiny_vision.chat_template(family).replace("<turn>", "</s>")
    rows = [Example("1", [user(A, "Q")])]
    [episode], chat, requests = play(
        rows=rows, chat=chat_for(family, chat_template=template), env=Gallery
    )
    assert episode.tokens == expected(chat, episode.messages, chat_template=template)
    assert seen(episode) == images_in(episode.messages) == [A, B, C, A, C, A]
    assert episode.images == chat.spans(episode.tokens, episode.messages)
    assert [request.images for request in requests] == [episode.images[:n] for n in (2, 4, 6)]
    assert chat.source.decode(episode.completion_ids) == "aaa"


def test_a_placeholder_that_is_sampled_or_spelt_is_no_image():
    [episode], chat, _ = play("<|image_pad|>", env=showing(["<|image_pad|>", PICTURES[0]]))
    [span] = episode.images
    placeholder = chat.source.config.image_token_id
    assert episode.tokens.count(placeholder) == span.end - span.start + 2  # One in each reply.
    assert not any(episode.mask[span.start : span.end])


def test_a_file_that_each_turn_writes_over_is_read_at_once(tmp_path):
    def camera(completion, turn):
        PICTURES[turn - 1].save(tmp_path / "frame.png")
        return {"role": "user", "content": [{"type": "image", "path": str(tmp_path / "frame.png")}]}

    [episode], _, _ = play(env=camera, rollout={"max_turns": 3})
    assert [image.open().tobytes() for image in seen(episode)] == [
        picture.tobytes() for picture in PICTURES[:2]
    ]


@pytest.mark.parametrize(
    ("result", "text"),
    [
        (PICTURES[0], "@"),
        (["Here", PICTURES[0]], "Here\n@"),
        (parts(PICTURES[0], "Here"), "@\nHere"),
        ({"n": 1, "view": PICTURES[0]}, '{"n": 1, "view": \n@\n}'),
    ],
)
def test_a_tool_returns_an_image(result, text):
    def look():
        return result

    [episode], chat, _ = play(CALL, "done", tools=[look])
    assert seen(episode) == [A] and text_of(episode.messages[2]["content"], "@") == text
    [span] = episode.images
    around = chat.source.tokenizer.decode(
        [episode.tokens[span.start - 1], episode.tokens[span.end]]
    )
    assert around == "<|vision_start|><|vision_end|>"


@pytest.mark.parametrize(
    "result",
    [
        [{"name": "a.txt", "type": "text"}, {"name": "b.png", "type": "image"}],
        [{"name": "a.txt", "type": "file"}],
        [{"type": "text", "text": "Hello", "page": 3}],
        {"type": "image", "title": "cat", "url": "http://127.0.0.1:9/cat.png"},
        [{"type": "image", "bytes": 512}],
    ],
)
def test_a_tools_json_that_has_a_type_is_text(result):
    class Files:
        def reset(self, **kwargs):
            return None

        def look(self) -> list:
            """Look."""
            return result

    def look():
        return result

    for settings, write in (({"tools": [look]}, json.dumps), ({"env": Files}, str)):
        [episode], _, _ = play(CALL, "done", **settings)
        assert (episode.failure, episode.messages[2]["content"]) == (None, write(result))


def test_a_class_written_for_trl_gets_and_returns_images():
    class Viewer:
        def reset(self, image, **kwargs):
            return [{"type": "image", "image": image.convert("RGB")}, *parts("!")]

        def look(self) -> list:
            """Look."""
            return [{"type": "image", "image": PICTURES[1]}]

    row = Example("1", [user("Q")], columns={"image": A})
    [episode], _, _ = play(CALL, "done", rows=[row], env=Viewer)
    assert episode.messages[0] == user("Q", A, "!") and seen(episode) == [A, B]


def test_gymnasium_observes_an_image():
    class Game:
        def reset(self, seed):
            return PICTURES[0], {}

        def step(self, action):
            return {"screen": PICTURES[1]}, 0, False, False, {}

    [episode], _, _ = play(env=Game, rollout={"max_turns": 2})
    assert episode.messages[0] == user("Q\n\n", A) and seen(episode) == [A, B]


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ([{"type": "image", "image": png(PICTURES[0])[:99]}], "damaged"),
        ([{"type": "image", "image": "no/such.png"}], "no image file"),
        ([url_part("http://127.0.0.1:9/a.png")], "URL"),
        (PIL.Image.new("RGB", (300, 1)), "300x1"),
    ],
)
@pytest.mark.parametrize("through", ["step", "tool"])
def test_a_bad_image_fails_only_its_episode(bad, cause, through):
    class Sometimes:
        def reset(self, example):
            self.shown = bad if example.id == "bad" else PICTURES[0]
            self.tools = [self.look] if through == "tool" else []
            return "Q"

        def look(self):
            return self.shown

        def step(self, reply):
            return Step(self.shown)

    rows = [Example("bad", []), Example("good", [])]
    (failed, fine), _, _ = play(CALL, rows=rows, env=Sometimes, rollout={"max_turns": 2})
    assert cause in failed.failure and (fine.failure, seen(fine)) == (None, [A])


def test_an_image_that_does_not_fit_ends_the_episode_and_is_not_cut():
    [episode], _, _ = play(env=showing(PICTURES[0]), rollout={"max_episode_tokens": 12})
    assert (episode.images, episode.unfinished, len(episode.turns)) == ((), True, 1)


def test_a_model_for_text_is_named_when_an_image_arrives():
    [episode] = playing.play("a", env=showing(PICTURES[0]))
    assert "bytes has no vision tower" in episode.failure


def test_an_agents_requests_that_differ_only_in_an_image_are_different_contexts():
    def agent(base_url, api_key, messages):
        client = Client(base_url, api_key)
        reply = client.ask(*messages)
        other = {"role": "user", "content": [inline(B.read()), *parts("Q")]}
        client.ask(other, reply, user("more"))
        client.ask(*messages, reply, {"role": "user", "content": [inline(C.read())]})

    [episode], chat, requests = play(rows=[Example("1", [user(A, "Q")])], agent=agent)
    first, changed, continued = requests
    assert changed.prompt[: len(first.prompt)] == first.prompt
    assert [[span.image for span in each.images] for each in requests] == [[A], [B], [A, C]]
    assert (changed.shared_prefix_len, continued.shared_prefix_len) == (0, len(first.prompt))
    assert episode.failure is None and len(episode.branches) == 2
    messages = [message for branch in episode.branch_messages for message in branch]
    assert episode.images == chat.spans(episode.tokens, messages)


@pytest.mark.parametrize("sends", [True, False])
def test_an_agent_that_never_sends_the_rows_image_gets_a_warning(sends, caplog):
    def agent(base_url, api_key, messages, prompt):
        Client(base_url, api_key).ask(messages[0] if sends else user(prompt))

    play(rows=[Example("1", [user(A, "Q")])], agent=agent)
    assert ("sent the model no image" in caplog.text) != sends


def test_requests_with_other_images_get_other_seeds_whichever_comes_first():
    def seeds(*images):
        def agent(base_url, api_key):
            for image in images:
                Client(base_url, api_key).ask({"role": "user", "content": [inline(image.read())]})

        return {request.images[0].image: request.seed for request in play(agent=agent)[2]}

    found = seeds(A, B)
    assert found == seeds(B, A) and found[A] != found[B]


def test_the_endpoint_reads_no_file_and_refuses_a_bad_image(tmp_path):
    PICTURES[0].save(file := tmp_path / "secret.png")
    refusals = []

    def agent(base_url, api_key):
        client = Client(base_url, api_key)
        contents = [[url_part(url)] for url in (str(file), file.as_uri(), f"{base_url}/models")]
        contents += [[{"type": "image", "path": str(file)}], [inline(A.read()[:99])]]
        messages = [{"role": "user", "content": content} for content in contents]
        messages += [{"role": "assistant", "content": [inline(A.read())]}]
        messages += [{"role": "user", "content": [inline(b"")] * 1025}]
        for message in messages:
            with pytest.raises(HTTPError) as caught:
                client.ask(message)
            with caught.value as response:
                refusals.append((response.code, json.load(response)["error"]["message"]))
        client.ask(user("Q"))

    [episode], _, _ = play(agent=agent)
    assert (episode.failure, episode.images) == (None, ())
    causes = [*["must be a data URL"] * 3, "or an image_url", "damaged", "assistant", "1024 images"]
    for (status, message), cause in zip(refusals, causes, strict=True):
        assert status == 400 and cause in message


@pytest.mark.backends
def test_an_agents_messages_can_be_sent_with_the_openai_package():
    from openai import OpenAI

    def agent(base_url, api_key, model, messages):
        with OpenAI(base_url=base_url, api_key=api_key) as client:
            client.chat.completions.create(model=model, messages=messages)

    messages = [user(A, "Q", B)]
    [episode], chat, [request] = play(rows=[Example("1", messages)], agent=agent)
    assert list(request.prompt) == expected(chat, messages, chat_template=TEMPLATE)
    assert seen(episode) == [A, B]
