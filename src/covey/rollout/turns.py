"""Tokenize what a conversation has besides sampled replies: its prompt, and each later turn."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain, repeat, takewhile
from typing import Any, NamedTuple

from covey.data.messages import SYSTEM_ROLES
from covey.envs import EnvError
from covey.errors import InputError
from covey.images import ImageSpan, images_in, text_of
from covey.rollout import references
from covey.rollout.generic_tools import (
    calls_as_content,
    calls_from_content,
    in_generic_format,
    results_as_user,
    with_tool_instructions,
)
from covey.rollout.roles import in_shown_roles, system_as_user
from covey.rollout.template import (
    ANSWERED,
    ASKED,
    CALLED,
    PROBE_NAME,
    QUESTION,
    REPLY,
    RETURNED,
    SEEN,
    Schemas,
    prefill,
)
from covey.rollout.tokenization import ChatTokenizer, Prompt, PromptTooLong, require_all_shown
from covey.rollout.transcript import Transcript
from covey.types import Example, Message

_MOST_CHARACTERS_PER_TOKEN = 128


class ObservationTokens(NamedTuple):
    """The tokens between two replies: an environment's messages, in the chat template's markup."""

    tokens: tuple[int, ...]
    replaces_end_token: bool = False
    """Whether the template ends an earlier reply with another token than the sampled one."""
    images: tuple[ImageSpan, ...] = ()


class TurnTokenizer:
    """Tokenizes an environment's or an agent's messages, and refuses any that cannot be shown."""

    def __init__(self, chat: ChatTokenizer) -> None:
        self._chat = chat
        self._escaper = chat.escaper
        self._shown: dict[tuple[str, bool], bool] = {}

    def opening(self, example: Example, messages: list[Message], tools: Schemas) -> Prompt:
        """Tokenize an environment's first messages, under `data.overlong`."""
        try:
            cut = self._chat.settings.overlong == "cut"
            return self.conversation(example, messages, tools, cut=cut)
        except InputError as error:
            fix = ". Shorten it, or set data.overlong=cut" if type(error) is PromptTooLong else ""
            raise EnvError("the opening cannot be a prompt", f"{error}{fix}") from None

    def conversation(
        self, example: Example, messages: list[Message], tools: Schemas, *, cut: bool = False
    ) -> Prompt:
        """Tokenize a whole conversation as a prompt, with the tools on offer. Raises `InputError`.

        The row's messages are tokenized as in any run. Special tokens in all others are escaped.
        """
        images, escape = images_in(messages), self._escaper.escape
        from_row = self._chat.row_escaper.escape if images else lambda value: value
        messages = [from_row(m) if m in example.messages else escape(m) for m in messages]
        offered = escape(tools)
        if offered and not self.template_has_tools:
            if refusal := self.tools_refusal:
                raise InputError(f"tools cannot be offered: {refusal}")
            messages, offered = with_tool_instructions(in_generic_format(messages), offered), []
        elif not offered:
            offered = from_row(example.tools)
        example = self._all_shown(replace(example, messages=messages), has_tools=bool(offered))
        text = self._chat.render(example, offered, subject="conversation")
        tokens = self._chat.escaped_prompt(text, images, cut=cut)
        return Prompt(tokens, self._chat.spans(tokens, messages))

    def _all_shown(self, example: Example, *, has_tools: bool) -> Example:
        """Rewrite the messages that the template would drop or refuse, as far as that helps."""
        if not self._chat.templated:
            return example
        template, said = self._chat.template, example.messages
        begun = said[-1:] if said and said[-1]["role"] == "assistant" else []
        history = said[: len(said) - len(begun)]
        shown = in_shown_roles(template, history, has_tools=has_tools)
        # Beside tools in the template's format, generic calls would teach one that is not run.
        if shown is None and not has_tools:
            shown = in_shown_roles(template, in_generic_format(history), has_tools=False)
        if shown is None:
            require_all_shown(example, template, has_tools=has_tools)
            return example
        return replace(example, messages=shown + begun)

    def observation(
        self, transcript: Transcript, messages: list[Message], tools: Schemas, room: int
    ) -> ObservationTokens | None:
        """Tokenize the messages between the transcript's last reply and the next.

        Returns None if they would use up `room`, the number of tokens that the episode has left.
        """
        images = images_in(messages)
        try:
            texts = [self._chat.image_tokens.text(image.size) for image in images]
        except InputError as error:
            raise EnvError("an image cannot be shown", str(error)) from None
        texts += [text_of(each["content"]) for each in messages]
        if sum(map(len, texts)) > room * _MOST_CHARACTERS_PER_TOKEN:
            return None  # Tokenizing it could take minutes.
        native_tools = self._escaper.escape(tools) if tools and self.template_has_tools else []
        history, reply, messages = self._stand_ins(transcript, messages, tools, native_tools)
        results = _leading_results(messages) if "tool_calls" in reply else []
        if any(
            each["role"] in SYSTEM_ROLES and not self._shows_role(each["role"], native_tools)
            for each in messages
        ):
            messages = system_as_user(messages)
        roles = [each["role"] for each in messages[len(results) :]]
        if unshown := [role for role in roles if not self._shows_role(role, native_tools)]:
            role = unshown[0]
            cause = "send the text as the user's, or set data.chat_template"
            raise EnvError(f"the chat template cannot show a {role} message after a reply", cause)
        try:
            text = self._after_reply(messages, native_tools, history, reply, rewrite=True)
            ids = self._chat.encode_escaped(text, images)
        except Exception as error:
            raise EnvError("the chat template fails on step's messages", str(error)) from None
        observation = self._spliced(transcript.tokens[-transcript.turns[-1].sampled :], ids)
        gained = len(observation.tokens) - observation.replaces_end_token
        spans = self._chat.spans(observation.tokens, messages)
        return observation._replace(images=spans) if gained < room else None

    def reference(
        self, example: Example, transcript: Transcript, reply: Message, tools: Schemas
    ) -> tuple[Message, references.Target]:
        """Tokenize a reference reply as the transcript's next, with its calls in the run's format.

        Returns the reply as it was given to the template, and its tokens.
        """
        native = bool(tools) and self.template_has_tools
        if tools:
            reply = calls_from_content(reply) if native else calls_as_content(reply)
        # The template writes a reply alike after any history, except that one after a tool's
        # result may go on with the turn of the call.
        history = [ASKED]
        if prefill(transcript.messages):
            history.append(transcript.messages[-1])
        elif native and transcript.messages[-1]["role"] == "tool":
            history += [CALLED, RETURNED]
        chat = self._chat
        target = references.target(chat, replace(example, messages=history, tools=()), reply)
        text = chat.parser.text(target.tokens)
        if (
            native
            and chat.call_end
            and chat.parser.parse((), target.tokens, text, "", tools).tool_calls
        ):
            # A template may end a conversation's last reply otherwise than one that results follow.
            target = target._replace(tokens=target.tokens[:-1] + chat.call_end)
        return reply, target

    def describe_call_format(self) -> str:
        """The format of tool calls, in words for the start-up summary."""
        if self.tools_refusal:
            return f"refused: {self.tools_refusal}"
        if self.template_has_tools:
            return "in the chat template's own format"
        return "in covey's generic format, since no chat template gives the model one"

    @cached_property
    def template_has_tools(self) -> bool:
        """Whether tools go through the chat template, and not in the generic format."""
        return self._template_writes_calls and not self.tools_refusal

    @cached_property
    def tools_refusal(self) -> str | None:
        """Why tools cannot be offered, if the template has a format that covey cannot follow."""
        chat = self._chat
        if not self._template_writes_calls:
            return None
        if not chat.parser.reads_template_calls:
            fault = "writes tool calls in a format that covey cannot parse back"
        elif SEEN not in chat.template.after_call:
            fault = "writes tool calls, but does not show their results"
        else:
            return None
        given = chat.settings.chat_template
        name = "data.chat_template" if given else f"the chat template of {chat.source.name}"
        return (
            f"{name} {fault}. Set data.chat_template to another. With one that leaves `tools` "
            "out, calls are in the generic format"
        )

    @property
    def _template_writes_calls(self) -> bool:
        """Whether the template shows the tools, and has a format of its own for calling them."""
        template = self._chat.template
        return bool(template.in_use and template.shows_tools and template.call_markup)

    def _stand_ins(
        self, transcript: Transcript, messages: list[Message], tools: Schemas, native_tools: Schemas
    ) -> tuple[list[Message], Message, list[Message]]:
        """What the template gets for the history, for the last reply, and for the new messages."""
        history = [self._placeholder(each) for each in transcript.messages[:-1]]
        added = self._escaper.escape(messages)
        if not self.template_has_tools:
            if tools or not self._shows_role("tool", ()):
                history, added = results_as_user(history), results_as_user(added)
            return history, ANSWERED, added
        # Templates look for the call that a result answers.
        for index, each in enumerate(history):
            if each["role"] == "assistant" and (results := _leading_results(history[index + 1 :])):
                history[index] = self._call_stand_in(results, [], QUESTION)
        results = _leading_results(added)
        if results and transcript.parts.tool_calls:
            names = _called_names(transcript, messages[: len(results)])
            return history, self._call_stand_in(results, names, REPLY), added
        shown = self._shows_role("tool", native_tools)
        return history, ANSWERED, added if shown else results_as_user(added)

    def _call_stand_in(self, results: list[Message], names: Sequence[str], value: str) -> Message:
        """A reply with a call for each result. Only its last call has an argument, `value`.

        `names` are those of the tools that were called, for results that do not name theirs.
        """
        unnamed = chain(self._escaper.escape(names), repeat(PROBE_NAME))
        calls: list[dict[str, Any]] = [
            {
                "type": "function",
                "id": result.get("tool_call_id", RETURNED["tool_call_id"]),
                "function": {"name": result.get("name") or name, "arguments": {}},
            }
            for result, name in zip(results, unnamed, strict=False)
        ]
        if not self._chat.template.takes_parallel_calls:
            calls = calls[:1]
        calls[-1]["function"]["arguments"] = {"x": value}
        return CALLED | {"tool_calls": calls}

    def _placeholder(self, message: Message) -> Message:
        """An earlier message without its text, so that rendering the history costs little.

        A system message keeps its text, since some templates repeat it before the last user
        message.
        """
        if message["role"] == "system":
            return dict(self._escaper.escape(message | {"content": text_of(message["content"])}))
        labels = {key: message[key] for key in ("role", "name", "tool_call_id") if key in message}
        return {**self._escaper.escape(labels), "content": QUESTION}

    def _after_reply(
        self,
        messages: list[Message],
        tools: Schemas,
        history: Sequence[Message] = (ASKED,),
        reply: Message = ANSWERED,
        *,
        rewrite: bool = False,
    ) -> str:
        """The template's text from the end of a reply, through `messages`, to the next reply.

        With `rewrite`, the conversation is first put in roles that the template shows.
        """
        if images_in(messages):
            messages = self._chat.image_tokens.for_template(messages, self._chat.template)
        if not self._chat.templated:
            return "\n\n".join(each["content"] for each in messages)
        template, conversation = self._chat.template, [*history, reply, *messages]
        if rewrite and (shown := in_shown_roles(template, conversation, has_tools=bool(tools))):
            conversation = shown
        text: str = template.render(conversation, tools, add_generation_prompt=True)
        ending = self._chat.parser.call_ending if "tool_calls" in reply else ""
        return text.partition(REPLY)[2].removeprefix(ending)

    def _spliced(self, reply: Sequence[int], ids: tuple[int, ...]) -> ObservationTokens:
        """Fit the template's `ids` onto a reply, without repeating closing tokens that it has."""
        chat = self._chat
        ends = chat.source.end_tokens
        ended = reply[-1] in ends
        body = tuple(reply[:-1] if ended else reply)
        [closing] = chat.encode([chat.template.closing if chat.templated else ""])
        written = max(n for n in range(len(closing) + 1) if not n or body[-n:] == ids[:n])
        ids = ids[written:]
        first_end = next((index for index, token in enumerate(ids) if token in ends), 0)
        if not chat.source.decode(ids[:first_end], chat.source.special_tokens).strip():
            ids = ids[first_end:]  # Some templates put a space before their end token.
        if ended and ids[:1] == (reply[-1],):
            return ObservationTokens(ids[1:])
        if chat.closing_ends or (ids and ids[0] in ends):
            return ObservationTokens(ids, replaces_end_token=ended)
        # The template knows none of the model's end tokens, but the model must go on using one.
        return ObservationTokens(ids if ended else chat.end + ids)

    def _shows_role(self, role: str, tools: Schemas) -> bool:
        """Whether the template shows a message of this role. Some silently drop unknown roles."""
        if (key := (role, bool(tools))) not in self._shown:
            message = RETURNED | {"role": role}
            try:
                self._shown[key] = SEEN in self._after_reply([message], tools)
            except Exception:
                self._shown[key] = False
        return self._shown[key]


def _called_names(transcript: Transcript, results: list[Message]) -> list[str]:
    """The name of the tool that gave each result of the last reply: by its id, else in order."""
    calls = transcript.messages[-1].get("tool_calls") or ()
    by_id = {call.get("id"): call["function"]["name"] for call in calls}
    in_order = [call["function"]["name"] for call in calls]
    return [by_id.get(r.get("tool_call_id"), n) for r, n in zip(results, in_order, strict=False)]


def _leading_results(messages: Sequence[Message]) -> list[Message]:
    return list(takewhile(lambda each: each["role"] == "tool", messages))
