"""Agents as their authors write them. Each asks, answers any calls of `add`, and goes on."""

import asyncio
import json
import os
import subprocess
import sys

import pytest

os.environ["OPENAI_AGENTS_DISABLE_TRACING"] = "1"  # The framework would send traces to OpenAI.
openai = pytest.importorskip("openai")
agents = pytest.importorskip("agents")

NUMBERS = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": NUMBERS}}]


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


def results(message):
    def result(call):
        total = add(**json.loads(call.function.arguments))
        return {"role": "tool", "tool_call_id": call.id, "content": str(total)}

    return list(map(result, message.tool_calls))


def plain(base_url, api_key, model, prompt):
    client = openai.OpenAI(base_url=base_url, api_key=api_key)
    messages = [{"role": "user", "content": prompt}]
    while True:
        response = client.chat.completions.create(model=model, messages=messages, tools=TOOLS)
        if not (message := response.choices[0].message).tool_calls:
            return message.content
        messages += [message, *results(message)]


async def asynchronous(base_url, api_key, model, prompt):
    messages = [{"role": "user", "content": prompt}]
    async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        while True:
            asked = client.chat.completions.create(model=model, messages=messages, tools=TOOLS)
            if not (message := (await asked).choices[0].message).tool_calls:
                return message.content
            messages += [message.model_dump(), *results(message)]


def streaming(base_url, api_key, model, prompt):
    client = openai.OpenAI(base_url=base_url, api_key=api_key)
    messages = [{"role": "user", "content": prompt}]
    while True:
        with client.chat.completions.stream(model=model, messages=messages, tools=TOOLS) as stream:
            message = stream.until_done().current_completion_snapshot.choices[0].message
        if not message.tool_calls:
            return message.content or ""
        messages += [message, *results(message)]


PROGRAM = """
import json, sys
from openai import OpenAI

client, messages = OpenAI(), [{"role": "user", "content": sys.argv[1]}]
request = {"model": client.models.list().data[0].id, "tools": json.loads(sys.argv[2])}
while True:
    message = client.chat.completions.create(messages=messages, **request).choices[0].message
    if not message.tool_calls:
        break
    [call] = message.tool_calls
    total = sum(json.loads(call.function.arguments).values())
    messages += [message, {"role": "tool", "tool_call_id": call.id, "content": str(total)}]
print(json.dumps(message.content))
"""


def program(base_url, api_key, model, prompt):
    environment = os.environ | {"OPENAI_BASE_URL": base_url, "OPENAI_API_KEY": api_key}
    command = [sys.executable, "-c", PROGRAM, prompt, json.dumps(TOOLS)]
    return json.loads(subprocess.check_output(command, env=environment))


def framework_agent(base_url, api_key, model):
    client = openai.AsyncOpenAI(base_url=base_url, api_key=api_key)
    policy = agents.OpenAIChatCompletionsModel(model, client)
    return agents.Agent("adder", model=policy, tools=[agents.function_tool(add)])


async def framework(base_url, api_key, model, prompt):
    return (await agents.Runner.run(framework_agent(base_url, api_key, model), prompt)).final_output


async def framework_streaming(base_url, api_key, model, prompt):
    result = agents.Runner.run_streamed(framework_agent(base_url, api_key, model), prompt)
    async for _ in result.stream_events():
        pass
    return result.final_output


def framework_plain(base_url, api_key, model, prompt):
    return agents.Runner.run_sync(framework_agent(base_url, api_key, model), prompt).final_output


AGENTS = [plain, asynchronous, streaming, program, framework, framework_streaming, framework_plain]


def scored(agent, score):
    """The function that covey calls: it runs the agent, and scores the text that it returns."""

    def solve(base_url, api_key, model, prompt):
        return score(agent(base_url, api_key, model, prompt))

    async def solve_async(base_url, api_key, model, prompt):
        return score(await agent(base_url, api_key, model, prompt))

    return solve_async if asyncio.iscoroutinefunction(agent) else solve
