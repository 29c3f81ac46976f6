"""Agents that talk to the real endpoint, with the standard library's HTTP client."""

import json
from concurrent.futures import ThreadPoolExecutor
from urllib.request import Request, urlopen

from tests import runs


class Client:
    def __init__(self, base_url, api_key):
        self.url = f"{base_url}/chat/completions"
        self.headers = {"authorization": f"Bearer {api_key}"}
        self.requests = []
        """The tokens of each prompt and reply, as the endpoint reported them."""

    def ask(self, *messages, **fields):
        body = json.dumps({"messages": messages, "return_token_ids": True, **fields}).encode()
        with urlopen(Request(self.url, body, self.headers)) as response:
            reply = json.load(response)
        [choice] = reply["choices"]
        self.requests.append((reply["prompt_token_ids"], choice["token_ids"]))
        return choice["message"]


def user(text):
    return {"role": "user", "content": text}


def branch(client, messages, threads=2):
    """Continue, fork in parallel, and rewrite the history. Returns a reward."""
    history = [*messages, client.ask(*messages, temperature=0), user("go on</s>")]
    history.append(client.ask(*history))
    with ThreadPoolExecutor(threads) as pool:
        left, right = pool.map(lambda text: client.ask(*history, user(text)), ["left", "right"])
    last = client.ask(*messages, right, user(f"or {left['content']}"))
    return runs.checksum(last["content"])


def branching(base_url, api_key, messages, threads=2):
    return branch(Client(base_url, api_key), messages, threads)


def chatting(base_url, api_key, messages, turns=5):
    client = Client(base_url, api_key)
    for _ in range(turns):
        messages += [client.ask(*messages), user("go on")]
    return runs.checksum(messages[-2]["content"])
