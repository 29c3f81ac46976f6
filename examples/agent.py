"""Train an agent that is written on the `openai` package: python examples/agent.py

`tutor` knows nothing of covey, and runs against any OpenAI-compatible server. `solve` connects it.
"""

import re
import ssl

from openai import DefaultHttpxClient, OpenAI

import covey


def tutor(client: OpenAI, model: str, question: str, answer: str) -> int | None:
    """Ask until the model gives the answer. Return the number of tries, or None after three."""
    messages = [{"role": "user", "content": question}]
    for tries in (1, 2, 3):
        reply = client.chat.completions.create(model=model, messages=messages).choices[0].message
        if re.findall(r"-?\d+", reply.content)[-1:] == [answer]:
            return tries
        messages += [reply, {"role": "user", "content": "That is wrong. Try again."}]
    return None


TLS = ssl.create_default_context()  # Otherwise every new client loads the certificates again.


def solve(base_url: str, api_key: str, model: str, prompt: str, answer: str) -> float:
    """Run one episode with the address and key that covey gives, and return its reward."""
    http_client = DefaultHttpxClient(verify=TLS)
    with OpenAI(base_url=base_url, api_key=api_key, http_client=http_client) as client:
        tries = tutor(client, model, prompt, answer)
    return 1 / tries if tries else 0.0


if __name__ == "__main__":
    run = covey.train(
        model="HuggingFaceTB/SmolLM2-135M-Instruct",
        agent=solve,
        data={"train": "arithmetic", "eval": "arithmetic:test"},
        rollout={"max_tokens": 24},
        steps=8,
        out="runs/agent",
    )
    print("Held-out reward:", run.metrics[-1]["eval/reward"])
