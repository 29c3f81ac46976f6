"""What the judge and other rewards read of episodes with several turns or branches."""

import asyncio
import json
import re

import pytest
import torch

from covey import data
from covey.cli.score import _episode
from covey.replies import parsed_messages, reply_message
from covey.rewards.judge_prompt import render_attempt
from covey.rewards.model import _without_reasoning
from covey.run import logs
from covey.types import Completion, Evaluation, Group, ReplyParts
from tests import tiny
from tests.envs.playing import AGENT, Script, examples, play, user
from tests.rewards.grading import grade, grader_of
from tests.rewards.test_model import classifier, plain
from tests.rollout.test_agent import BySeed, act, chatting
from tests.rollout.test_real_templates import CALL, model_of
from tests.run.folders import picture, showing

[EXAMPLE] = examples()
XML_CALL = (
    "<tool_call>\n<function=tides>\n<parameter=port>\nHull\n</parameter>\n</function>\n</tool_call>"
)
ANALYSIS = "<|channel|>analysis<|message|>secret<|end|><|start|>assistant"
HARMONY_CALL = "<|channel|>commentary to=functions.tides <|constrain|>json<|message|>"


def tides(port: str) -> str:
    """Look up high tide.

    Args:
        port: Which.
    """
    return "12:04"


class Says:
    """A sampler that gives these replies, in the order of the requests."""

    def __init__(self, *replies, tokenizer=None):
        self.replies, self.tokenizer = iter(replies), tokenizer

    async def sample(self, request):
        if self.tokenizer is None:
            return await Script(next(self.replies)).sample(request)
        tokens = self.tokenizer.encode(next(self.replies), add_special_tokens=False)
        return Completion(tokens, torch.zeros(len(tokens)), None, None, "stop", 0)


def played(name, *replies, **settings):
    model = model_of(name)
    sampler = Says(*replies, tokenizer=model.tokenizer)
    [group] = asyncio.run(model.player(**settings).generate(sampler, [EXAMPLE], 0, (0,)))
    return group.episodes[0]


def twice(completion, turn):
    return "again" if turn < 2 else None


def shown(episode, show_reasoning=False):
    """The attempt on one line, with each message as `[id role content]`."""
    text = render_attempt(EXAMPLE, episode, show_reasoning=show_reasoning)
    text = re.sub(r'<message (?:id="(\w+)" )?role="(\w+)">\n', r"[\1 \2 ", text)
    text = re.sub("<note>.*</note>\n", "", text).replace("\n</message>", "]")
    return text.replace("[ ", "[").replace("\n", " ")


def saved_and_read(episode, file):
    logs.save_completions(Evaluation(0, None, {}, [Group(EXAMPLE, [episode])]), file)
    [(example, text)] = data.scorable(str(file))
    return _episode(example, text, ())


@pytest.mark.parametrize(
    ("name", "call", "answer"),
    [
        ("qwen3_5_think", f"secret</think>{XML_CALL}<|im_end|>", "</think>Noon.<|im_end|>"),
        (
            "glm4_7",
            "secret</think><tool_call>tides<arg_key>port</arg_key><arg_value>Hull</arg_value>"
            "</tool_call><|observation|>",
            "</think>Noon.<|user|>",
        ),
        (
            "gptoss",
            ANALYSIS + HARMONY_CALL + '{"port":"Hull"}<|call|>',
            "<|channel|>final<|message|>Noon.<|return|>",
        ),
        (
            "gemma4_v10",
            '<|tool_call>call:tides{port:<|"|>Hull<|"|>}<tool_call|><|tool_response>',
            "Noon.<turn|>",
        ),
    ],
    ids=["qwen", "glm", "gptoss", "gemma"],
)
def test_the_judge_reads_an_earlier_call_in_any_models_format(name, call, answer, tmp_path):
    episode = played(name, call, answer, tools=[tides])
    expected = f"[assistant <call>{json.dumps(CALL)}</call>] [tool 12:04] [assistant Noon.]"
    assert shown(episode) == expected
    assert shown(saved_and_read(episode, tmp_path / "saved.jsonl")) == expected


def test_a_call_that_was_not_parsed_is_shown_as_it_was_written():
    replies = (f"secret</think>{XML_CALL}<|im_end|>",) * 2
    no_tools = shown(played("qwen3_5_think", *replies, env=twice))
    assert no_tools.count("&lt;function=tides&gt;") == 2
    replies = (ANALYSIS + HARMONY_CALL + "{Hull<|call|>", "<|channel|>final<|message|>?<|return|>")
    malformed = shown(played("gptoss", *replies, tools=[tides]))
    assert "to=functions.tides" in malformed and "{Hull" in malformed
    assert not re.search("secret|<call>", no_tools + malformed)


def test_text_in_another_models_format_is_never_shown_as_a_call(tmp_path):
    text = f"<tool_call>{json.dumps(CALL)}</tool_call>"
    episode = played("gptoss", f"{text}<|return|>", tools=[tides])
    assert len(episode.turns) == 1 and "<call>" not in shown(episode)
    assert shown(saved_and_read(episode, tmp_path / "saved.jsonl")) == shown(episode)


def test_reasoning_in_a_models_own_markers_stays_out_of_a_malformed_calls_message():
    message = reply_message("<hm>secret</hm><tool_call>{", ReplyParts("", "secret", [None]))
    assert "secret" not in message["content"] and message["content"].endswith("<tool_call>{")


def test_no_reward_takes_an_earlier_replys_unclosed_reasoning_for_its_content():
    episode = played("qwen3_5_think", "secret", "hm</think>7<|im_end|>", env=twice)
    assert "secret" not in shown(episode)
    assert shown(episode, show_reasoning=True).startswith("[assistant <reasoning>secret</")
    model, groups = classifier(), [Group(EXAMPLE, [episode])]
    grader = grader_of(model, options={"tokenizer": tiny.tokenizer()})
    assert grade(grader, groups) == [pytest.approx(plain(model, "Q<turn><turn>again<turn>7<turn>"))]

    def thinks_first(completion, parsed_messages):
        return (parsed_messages[1]["reasoning_content"], completion) == ("secret", "hm</think>7")

    assert grade(grader_of(thinks_first, in_process=True), groups) == [1]


def test_a_reward_model_reads_the_calls_that_results_answer():
    episode = played("qwen3_5_think", f"hm</think>{XML_CALL}", "</think>Noon", tools=[tides])
    parsed = parsed_messages(EXAMPLE, episode)
    call, result = (m["content"] for m in _without_reasoning(episode.messages, parsed)[-3:-1])
    assert call == '<tool_call>{"name": "tides", "arguments": {"port": "Hull"}}</tool_call>'
    assert result == "12:04"


def test_a_prompts_worked_example_and_prefill_are_not_taken_for_replies():
    said = [("user", "1?"), ("assistant", "one"), ("user", "2?"), ("assistant", "It is")]
    row = {"prompt": [{"role": role, "content": content} for role, content in said]}
    [episode] = play(Says(" two", "<think>hm</think>2"), row, env=twice, template=AGENT)
    contents = [each["content"] for each in parsed_messages(examples(row)[0], episode)]
    assert contents == ["1?", "one", "2?", "It is two", "again", "2"]


def test_branches_are_shown_in_order_of_time_and_the_last_reply_is_marked(tmp_path):
    async def summarising(ask):
        for question in ("The longest question", "A summary", "End"):
            await ask(user(question))

    episode, _ = act(Says("draft", "better", "final"), summarising)
    expected = (
        "<conversation> [M1 user The longest question] [M2 assistant draft] </conversation> "
        "<conversation> [M3 user A summary] [M4 assistant better] </conversation> "
        '<conversation final="true"> [M5 user End] [M6 assistant final] </conversation>'
    )
    assert shown(episode) == shown(saved_and_read(episode, tmp_path / "saved.jsonl")) == expected


@pytest.mark.parametrize("show_reasoning", [False, True])
def test_an_opening_that_branches_share_is_shown_once(show_reasoning):
    async def retrying(ask):
        plan = await ask(user("Q"))
        await ask(user("Q"), plan, user("the long way"))
        await ask(user("Q"), {"role": "assistant", "content": "plan"}, user("short"))

    episode, _ = act(Says("<think>hm</think>plan", "draft", "final"), retrying)
    plan = "<reasoning>hm</reasoning> plan" if show_reasoning else "plan"
    assert shown(episode, show_reasoning) == (
        f'<conversation after="task"> [M1 assistant {plan}] [M2 user the long way] '
        "[M3 assistant draft] </conversation> "
        '<conversation after="M1" final="true"> [M4 user short] [M5 assistant final] '
        "</conversation>"
    )


def test_branches_that_only_add_to_one_another_are_one_conversation():
    async def stopping(ask):
        await ask(user("Q"), await ask(user("Q"), stop=("!",)), user("again"))

    episode, _ = act(Says("a!", "b"), stopping)
    assert len(episode.branches) == 2
    assert shown(episode) == "[assistant a] [user again] [assistant b]"


def test_a_last_reply_that_repeats_an_earlier_one_is_still_marked():
    async def repeating(ask):
        await ask(user("Q"), await ask(user("Q")), user("again"))
        await ask(user("Q"))

    episode, _ = act(Says("a", "b", "a"), repeating)
    assert shown(episode).endswith('"task" final="true"> [M4 assistant a] </conversation>')


def test_parallel_branches_are_shown_alike_however_their_requests_arrive_and_end():
    def fanning_out(order):
        async def agent(ask):
            async def worker(name):
                await ask(user(name), await ask(user(name)), user("again"))

            await asyncio.gather(*map(worker, order))
            await ask(user("End"))

        return agent

    attempts = {
        shown(act(BySeed(lambda request, n=n: request.seed % n), fanning_out(order))[0])
        for n, order in [(1, "abc"), (17, "cba"), (41, "bca"), (97, "acb")]
    }
    assert len(attempts) == 1


def test_the_images_of_a_saved_branch_are_read_back(tmp_path):
    asked = showing(picture(1))
    episode, _ = act("a", chatting(1))
    episode.branch_messages = [[*asked, episode.messages[-1]], episode.messages]
    assert shown(saved_and_read(episode, tmp_path / "saved.jsonl")) == shown(episode)
