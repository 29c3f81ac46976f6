"""What covey uses of vLLM's server, on plain `transformers`. `test_server.py` holds it true."""

import json
import threading
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import torch
import transformers as hf
from peft import PeftModel
from safetensors.torch import load_file

NEUTRAL = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "repetition_penalty": 1.0}
_COMPUTING = threading.Lock()
"""Loading a model patches `transformers` for all threads."""


@dataclass(frozen=True)
class Flags:
    processed_logprobs: bool = True
    neutral_defaults: bool = True
    max_logprobs: int = 128
    enable_lora: bool = True
    max_lora_rank: int = 8
    lora_updating: bool = True
    development_mode: bool = True
    api_key: str | None = None
    max_model_len: int | None = None


class Failure(Exception):
    """Its arguments are a status and a message."""


class Timeout(Exception):
    """Closes the connection with no reply."""


class StandIn:
    """`tamper(body, reply)` may change a completion, or raise. `asked` has each call's path."""

    def __init__(self, folder, **flags):
        self.folder, self.flags, self.port = folder, Flags(**flags), 0
        self.tokenizer = hf.AutoTokenizer.from_pretrained(folder)
        self.tamper, self.asked = lambda body, reply: None, []
        self._scoring = threading.Lock()
        self.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        """As a new process would: with its own model's weights, and no adapter."""
        with _COMPUTING:
            self.model = hf.AutoModelForCausalLM.from_pretrained(self.folder)
        self.adapters, self.label = {}, "default"
        self.context = self.flags.max_model_len or self.model.config.max_position_embeddings
        self.running = threading.Event()
        self.running.set()
        self._http = _Http(("127.0.0.1", self.port), _Handler)
        self._http.stand_in, self.port = self, self._http.server_port
        self.url = f"http://127.0.0.1:{self.port}"
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self._http.stand_in = None
        self._http.shutdown()
        self._http.server_close()

    def answer(self, path, body):
        routes = {
            "/health": lambda _: None,
            "/v1/models": self._models,
            "/v1/completions": self._batched,
            "/detokenize": lambda body: {"prompt": self.tokenizer.decode(body["tokens"])},
        }
        if self.flags.lora_updating:
            routes["/v1/load_lora_adapter"] = self._load_adapter
            routes["/v1/unload_lora_adapter"] = self._unload_adapter
        if self.flags.development_mode:
            routes["/pause?mode=wait"] = lambda _: self.running.clear()
            routes["/resume"] = lambda _: self.running.set()
            routes["/collective_rpc"] = self._reload
            routes["/weight_info"] = lambda _: {"weight_version": self.label}
            routes["/update_weight_version"] = lambda b: setattr(self, "label", b["new_version"])
        if path not in routes:
            raise Failure(404, "Not Found")
        self.asked.append(path)
        return routes[path](body)

    def _models(self, _):
        own = {"id": self.folder, "root": self.folder, "max_model_len": self.context}
        return {"data": [own, *({"id": name} for name in self.adapters)]}

    def _load_adapter(self, body):
        name, path = body["lora_name"], Path(body["lora_path"])
        if name in self.adapters:
            raise Failure(400, f"The lora adapter '{name}' has already been loaded.")
        if not self.flags.enable_lora:
            raise Failure(500, "LoRA is not enabled. Use --enable-lora to enable LoRA.")
        if not path.is_dir():
            raise Failure(404, f"No adapter found for {path}")
        rank, most = (
            json.loads((path / "adapter_config.json").read_text())["r"],
            self.flags.max_lora_rank,
        )
        if rank > most:
            raise Failure(500, f"LoRA rank {rank} is greater than max_lora_rank {most}.")
        with _COMPUTING:
            base = hf.AutoModelForCausalLM.from_config(self.model.config)
            base.load_state_dict(self.model.state_dict())
            self.adapters[name] = PeftModel.from_pretrained(base, path).merge_and_unload().eval()

    def _unload_adapter(self, body):
        if "lora_name" not in body:
            raise Failure(400, "Field required")
        if self.adapters.pop(body["lora_name"], None) is None:
            raise Failure(404, "The lora adapter cannot be found.")

    def _reload(self, body):
        assert body["method"] == "reload_weights" and not self.running.is_set()
        try:
            tensors = load_file(Path(body["kwargs"]["weights_path"], "model.safetensors"))
            self.model.load_state_dict(tensors, strict=False)
        except (OSError, RuntimeError) as error:
            raise Failure(500, str(error)) from None

    def _batched(self, body):
        if "prompt_logprobs" not in body or not self.flags.enable_lora:
            return self._completions(body)
        if not self._scoring.acquire(blocking=False):
            raise Failure(400, "On a CPU, vLLM dies of scoring several prompts at once under LoRA.")
        try:
            return self._completions(body)
        finally:
            self._scoring.release()

    def _completions(self, body):
        name, prompt = body["model"], body["prompt"]
        if name != self.folder and name not in self.adapters:
            raise Failure(404, f"The model `{name}` does not exist.")
        if body.get("logprobs", 0) > self.flags.max_logprobs:
            raise Failure(400, "Requested sample logprobs, which is greater than max allowed")
        if len(body.get("stop", ())) > 4 or body.get("temperature", 1) > 2:
            raise Failure(400, "A value is out of range.")
        if max(prompt) >= self.model.config.vocab_size:
            raise Failure(400, f"Token id {max(prompt)} is out of vocabulary")
        if len(prompt) + body["max_tokens"] > self.context:
            raise Failure(400, f"This model's maximum context length is {self.context} tokens.")
        self.running.wait()
        model = self.adapters.get(name, self.model)
        with _COMPUTING, torch.no_grad():
            choice = self._sample(model, body) | {"prompt_token_ids": list(prompt)}
            if "prompt_logprobs" in body:
                rows = model(torch.tensor([prompt])).logits[0].log_softmax(-1)
                own = ({str(t): {"logprob": float(rows[i, t])}} for i, t in enumerate(prompt[1:]))
                choice["prompt_logprobs"] = [None, *own]
        usage = {"completion_tokens": len(choice["token_ids"])}
        reply = {"model": name, "choices": [choice], "usage": usage}
        self.tamper(body, reply)
        return reply

    def _sample(self, model, body):
        defaults = {} if self.flags.neutral_defaults else model.generation_config.to_diff_dict()
        given, dice = NEUTRAL | defaults | body, torch.Generator().manual_seed(body.get("seed", 0))
        process = hf.LogitsProcessorList(
            [
                hf.RepetitionPenaltyLogitsProcessor(float(given["repetition_penalty"])),
                hf.TemperatureLogitsWarper(float(given["temperature"] or 1)),
                hf.TopKLogitsWarper(given["top_k"] or model.config.vocab_size),
                *([hf.TopPLogitsWarper(given["top_p"])] if given["top_p"] < 1 else []),
            ]
        )
        tokens, rows, finish, stop = [], [], "length", None
        while len(tokens) < body["max_tokens"] and finish == "length":
            ids = torch.tensor([body["prompt"] + tokens])
            raw = model(ids, use_cache=False).logits[:, -1]
            logits = process(ids, raw.clone())[0]
            drawn = logits.softmax(0).multinomial(1, generator=dice)
            tokens.append(int(drawn if given["temperature"] else logits.argmax()))
            shown = (logits if self.flags.processed_logprobs else raw[0]).log_softmax(0)
            listed = [tokens[-1], *shown.topk(body.get("logprobs", 0)).indices.tolist()]
            values = shown[listed].clamp(min=-9999).tolist()
            rows.append({f"token_id:{t}": value for t, value in zip(listed, values, strict=True)})
            text = self.tokenizer.decode(tokens, skip_special_tokens=True)
            stop = next((string for string in body.get("stop", ()) if string in text), None)
            if stop or tokens[-1] in body.get("stop_token_ids", ()):
                finish = "stop"
        names = [f"token_id:{token}" for token in tokens]
        own = [row[name] for row, name in zip(rows, names, strict=True)]
        logprobs = {"tokens": names, "token_logprobs": own, "top_logprobs": rows}
        return {
            "token_ids": tokens,
            "logprobs": logprobs,
            "finish_reason": finish,
            "stop_reason": stop,
        }


class _Http(ThreadingHTTPServer):
    request_queue_size = 1024
    block_on_close = False

    def handle_error(self, request, client_address):
        if self.stand_in:
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if (stand_in := self.server.stand_in) is None:
            return
        try:
            key = stand_in.flags.api_key
            if (
                key
                and self.path.startswith("/v1")
                and self.headers["Authorization"] != f"Bearer {key}"
            ):
                raise Failure(401, "Unauthorized")
            status, reply = 200, stand_in.answer(self.path, json.loads(body or "null"))
        except Failure as failure:
            status, reply = failure.args[0], {"error": {"message": failure.args[1]}}
        except Timeout:
            return
        if self.server.stand_in is None:
            return
        content = json.dumps(reply).encode()
        with suppress(ConnectionError):  # The client has given up.
            self.send_response(status)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

    do_GET = do_POST

    def log_message(self, *_):
        pass
