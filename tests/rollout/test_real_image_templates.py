"""The vision-language chat templates that TRL ships, against the processor itself."""

import pytest

from covey.config.sections import DataSettings
from covey.images import as_image, images_in
from covey.rollout.tokenization import ChatTokenizer
from covey.rollout.transcript import Transcript
from covey.rollout.turns import TurnTokenizer
from covey.types import Example, ReplyParts
from tests import tiny_vision
from tests.rollout.seeing import expected, source_for, user
from tests.rollout.test_real_templates import CALL, FOLDER, MARKER, RESULT, SYSTEM, TOOLS

pytestmark = pytest.mark.backends
A, B = (as_image(tiny_vision.picture(seed, (24, 16 + seed))) for seed in (0, 20))
TEMPLATES = {
    "gemma3": "gemma3",
    "idefics3": "smolvlm",
    "smolvlm": "smolvlm",
    "qwen2_5_vl": "qwen2_5_vl",
    "qwen3_vl": "qwen3_vl",
    "qwen3_5_think": "qwen3_5",
    "qwen3_5_nothink": "qwen3_5",
}


@pytest.fixture(params=TEMPLATES)
def chat(request):
    template = (FOLDER / f"{request.param}.jinja").read_text()
    added = [*MARKER.findall(template), *"{}[]\"'"]
    source = source_for(TEMPLATES[request.param], added=added)
    source.tokenizer.chat_template = source.processor.chat_template = template
    return ChatTokenizer(source, DataSettings())


@pytest.mark.parametrize(
    "messages",
    [
        [user(A, "Q")],
        [SYSTEM, user("Compare", A, " and\n", B)],
        [user(A, "Q"), {"role": "assistant", "content": "R"}, user("More")],
    ],
)
def test_a_prompt_has_the_processors_tokens(chat, messages):
    [prompt] = chat.prompts(chat.fit([Example("1", messages)], "data.train").examples)
    assert list(prompt) == expected(chat, messages, add_generation_prompt=True)


@pytest.mark.parametrize("role", ["system", "user", "tool"])
def test_an_image_of_any_role_is_shown_in_the_models_markup(chat, role):
    turns, message = TurnTokenizer(chat), user("See", A, "there") | {"role": role}
    if role == "system":
        tokens, spans = turns.conversation(Example("1", []), [message, user("Q")], ())
    else:
        transcript = Transcript(0, sampled=False)
        transcript.add_context(chat.prompts([Example("1", [user("Q")])])[0], [user("Q")])
        calls = [CALL] if role == "tool" else []
        transcript.add_reply(chat.encode(["R"])[0], "R", ReplyParts("", tool_calls=calls))
        message = RESULT | message if calls else message
        tokens, _, spans = turns.observation(transcript, [message], TOOLS if calls else (), 999)
    [span] = spans
    alone = expected(chat, [user("See", A, "there")])
    [inside] = chat.spans(alone, [message])
    assert [span.image] == images_in([message])
    assert list(tokens[span.start - 4 : span.end + 4]) == alone[inside.start - 4 : inside.end + 4]
