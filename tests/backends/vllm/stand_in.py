"""What covey uses of vLLM's server, on plain `transformers`. `test_sampler.py` holds it true."""

import base64
import copy
import io
import json
import re
import threading
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import PIL.Image
import torch
import transformers as hf
from safetensors.torch import load_file

from covey.models.source import inspect_model
from tests.backends.vllm import gloo
from tests.backends.vllm.with_images import WithImages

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
    lora_target_modules: tuple[str, ...] | None = None
    mixed_moe_lora_format: bool = True
    return_routed_experts: bool = False
    sleep_mode: bool = False
    log_stats: bool = True
    nccl_workers: int = 0
    """With any, it takes weights by vLLM's transfer interface, with gloo in NCCL's place."""
    weight_versions: bool = False
    """Whether it knows `return_weight_versions`, as vLLM 0.36 does."""
    scale_out: bool = True
    mm_processor_kwargs: dict = field(default_factory=dict)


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
            config = hf.AutoConfig.from_pretrained(self.folder)
            is_text = config.get_text_config() is config
            auto_class = hf.AutoModelForCausalLM if is_text else hf.AutoModelForMultimodalLM
            self.model = auto_class.from_pretrained(self.folder)
        self.adapters, self.label, self.config = {}, "default", config.get_text_config()
        self.asleep, self.tokens, self.received, self._groups = False, 0, None, []
        self.context = self.flags.max_model_len or self.config.max_position_embeddings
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
            "/metrics": self._metrics,
            "/v1/models": self._models,
            "/v1/completions": self._batched,
            "/inference/v1/generate": self._generate,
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
            routes["/server_info?config_format=json"] = self._server_info
            routes["/sleep?level=1&mode=wait"] = lambda _: self._set_asleep(True)
            routes["/wake_up"] = lambda _: self._set_asleep(False)
            routes["/is_sleeping"] = lambda _: {"is_sleeping": not self.running.is_set()}
            routes["/get_world_size"] = lambda _: {"world_size": self.flags.nccl_workers or 1}
            routes["/init_weight_transfer_engine"] = self._join
            routes["/start_weight_update"] = self._start_update
            routes["/update_weights"] = self._receive
            routes["/finish_weight_update"] = self._finish_update
            routes["/shutdown_weight_transfer_engine"] = lambda _: self._groups.clear()
        if self.asleep and re.search("/resume|/v1/(completions|load)|/collective_rpc", path):
            raise Failure(400, "On a GPU, vLLM dies of using the memory that it has given up.")
        if path not in routes:
            raise Failure(404, "Not Found")
        self.asked.append(path)
        return routes[path](body)

    def _models(self, _):
        own = {"id": self.folder, "root": self.folder, "max_model_len": self.context}
        return {"data": [own, *({"id": name} for name in self.adapters)]}

    def _metrics(self, _):
        counter = f'vllm:generation_tokens_total{{engine="0"}} {self.tokens}.0\n'
        return b"# HELP vllm:generation_tokens_total\n" + counter.encode() * self.flags.log_stats

    def _server_info(self, _):
        config = {
            "model_config": {"enable_sleep_mode": self.flags.sleep_mode},
            "weight_transfer_config": {"backend": "nccl"} if self.flags.nccl_workers else None,
        }
        return {"vllm_config": config}

    def _set_asleep(self, asleep):
        self.asleep = asleep
        (self.running.clear if asleep else self.running.set)()

    def _load_adapter(self, body):
        name, path = body["lora_name"], Path(body["lora_path"])
        if name in self.adapters:
            raise Failure(400, f"The lora adapter '{name}' has already been loaded.")
        if not self.flags.enable_lora:
            raise Failure(500, "LoRA is not enabled. Use --enable-lora to enable LoRA.")
        if not path.is_dir():
            raise Failure(404, f"No adapter found for {path}")
        config = json.loads((path / "adapter_config.json").read_text())
        if (rank := config["r"]) > (most := self.flags.max_lora_rank):
            raise Failure(500, f"LoRA rank {rank} is greater than max_lora_rank {most}.")
        tensors, model = load_file(path / "adapter_model.safetensors"), copy.deepcopy(self.model)
        weights, scale = model.state_dict(), config["lora_alpha"] / rank
        for key in (key for key in tensors if key.endswith(".lora_A.weight")):
            down, up = tensors[key].float(), tensors[key.replace("lora_A", "lora_B")].float()
            layer = key.removeprefix("base_model.model.").removesuffix(".lora_A.weight")
            targets = self.flags.lora_target_modules
            if targets and not layer.removesuffix(".base_layer").endswith(targets):
                continue
            if layer.endswith((".experts", ".experts.base_layer")):
                if not (self.flags.mixed_moe_lora_format and body.get("is_3d_lora_weight")):
                    raise Failure(500, "Start the engine with (--enable-mixed-moe-lora-format)")
                experts = layer.removesuffix(".base_layer")
                weight = weights[f"{experts}.{'down' if layer == experts else 'gate_up'}_proj"]
                by_expert = up.unflatten(1, (rank, -1)).permute(2, 0, 1)
                weight += scale * by_expert @ down.unflatten(0, (-1, rank))
            elif f"{layer}.weight" in weights:  # vLLM says nothing of a name that is no layer's.
                weights[f"{layer}.weight"] += scale * up @ down
        self.adapters[name] = model

    def _unload_adapter(self, body):
        if "lora_name" not in body:
            raise Failure(400, "Field required")
        if self.adapters.pop(body["lora_name"], None) is None:
            raise Failure(404, "The lora adapter cannot be found.")

    def _reload(self, body):
        assert body["method"] == "reload_weights" and not self.running.is_set()
        files = list(Path(body["kwargs"]["weights_path"]).glob("*.safetensors"))
        if not files:
            raise Failure(500, "Cannot find any model weights")
        self.load_weights({name: t for file in files for name, t in load_file(file).items()})

    def load_weights(self, tensors):
        try:
            if not tensors.keys() <= self.model.state_dict().keys():  # The files' names differ.
                with _COMPUTING:
                    given = {"config": self.model.config, "state_dict": tensors}
                    tensors = type(self.model).from_pretrained(None, **given).state_dict()
            self.model.load_state_dict(tensors, strict=False)
        except RuntimeError as error:
            raise Failure(500, str(error)) from None

    def _join(self, body):
        info = body["init_info"]
        assert info.keys() == {"nccl_unique_id_b64", "rank_offset", "world_size", "packed"}
        unique_id = base64.b64decode(info["nccl_unique_id_b64"], validate=True)
        assert len(unique_id) == 128 and not info["packed"]
        ranks = range(info["rank_offset"], info["rank_offset"] + self.flags.nccl_workers)
        self._groups = gloo.join(unique_id, ranks, info["world_size"])

    def _start_update(self, _):
        assert not self.running.is_set()
        if self.received is not None:
            raise Failure(500, "start_weight_update called while a weight update is already active")
        self.received = {}

    def _receive(self, body):
        info = body["update_info"]
        assert info.keys() == {"names", "dtype_names", "shapes"}
        for name, dtype, shape in zip(*info.values(), strict=True):
            self.received[name] = gloo.receive(self._groups, shape, getattr(torch, dtype))

    def _finish_update(self, _):
        received, self.received = self.received, None
        self.load_weights(received)

    @cached_property
    def _processor(self):
        options = self.flags.mm_processor_kwargs
        return replace(inspect_model(self.folder), processor_options=options).processor

    def _generate(self, body):
        """Tokens in and out. Each image takes the place of the next marker in the prompt."""
        if not self.flags.scale_out:
            raise Failure(403, "Restart vllm serve with --enable-scale-out to enable them.")
        processor, rest, prompt, pictures = self._processor, body["token_ids"], [], []
        marker = self.tokenizer.convert_tokens_to_ids(processor.image_token)
        for part in body["content_parts"]:
            content = base64.b64decode(part["url"].partition(";base64,")[2], validate=True)
            pictures.append(PIL.Image.open(io.BytesIO(content)).convert("RGB"))
            alone = {"text": [processor.image_token], "images": [pictures[-1:]]}
            [written] = processor(**alone, add_special_tokens=False)["input_ids"]
            at = rest.index(marker)
            prompt, rest = [*prompt, *rest[:at], *map(int, written)], rest[at + 1 :]
        asked = body["sampling_params"] | {"model": body["model"], "prompt": prompt + rest}
        reply = self._batched(asked, lambda model: WithImages(model, processor, pictures))
        [choice] = reply["choices"]
        rows = [
            [{"token_id": int(name[len("token_id:") :]), "logprob": row[name]} for name in row]
            for row in choice["logprobs"]["top_logprobs"]
        ]
        # The sampled token comes first, and counts towards the number that was asked for.
        count = max(asked.get("logprobs", 0), 1)
        choice["logprobs"] = {"content": [row[0] | {"top_logprobs": row[:count]} for row in rows]}
        return reply | {
            key: choice.pop(key, None) for key in ("prompt_token_ids", "prompt_logprobs")
        }

    def _batched(self, body, wrap=lambda model: model):
        if "prompt_logprobs" not in body or not self.flags.enable_lora:
            return self._completions(body, wrap)
        if not self._scoring.acquire(blocking=False):
            raise Failure(400, "On a CPU, vLLM dies of scoring several prompts at once under LoRA.")
        try:
            return self._completions(body, wrap)
        finally:
            self._scoring.release()

    def _completions(self, body, wrap):
        name, prompt = body["model"], body["prompt"]
        if name != self.folder and name not in self.adapters:
            raise Failure(404, f"The model `{name}` does not exist.")
        if body.get("logprobs", 0) > self.flags.max_logprobs:
            raise Failure(400, "Requested sample logprobs, which is greater than max allowed")
        if len(body.get("stop", ())) > 4 or body.get("temperature", 1) > 2:
            raise Failure(400, "A value is out of range.")
        if max(prompt) >= self.config.vocab_size:
            raise Failure(400, f"Token id {max(prompt)} is out of vocabulary")
        if len(prompt) + body["max_tokens"] > self.context:
            raise Failure(400, f"This model's maximum context length is {self.context} tokens.")
        self.running.wait()
        model = wrap(self.adapters.get(name, self.model))
        with _COMPUTING, torch.no_grad():
            choice = self._sample(model, body) | {"prompt_token_ids": list(prompt)}
            if "prompt_logprobs" in body:
                rows = model(torch.tensor([prompt])).logits[0].log_softmax(-1)
                own = ({str(t): {"logprob": float(rows[i, t])}} for i, t in enumerate(prompt[1:]))
                choice["prompt_logprobs"] = [None, *own]
            if self.flags.return_routed_experts:
                choice["routed_experts"] = self._routes(model, prompt + choice["token_ids"][:-1])
        if self.flags.weight_versions and body.get("return_weight_versions"):
            span = {"version": self.label, "start": 0, "end": len(choice["token_ids"])}
            choice["weight_versions"] = [span]
        self.tokens += len(choice["token_ids"])
        usage = {"completion_tokens": len(choice["token_ids"])}
        reply = {"model": name, "choices": [choice], "usage": usage}
        self.tamper(body, reply)
        return reply

    def _routes(self, model, tokens):
        """A .npy file of [tokens, layers, experts per token], with zeros for a dense layer."""
        shape = len(tokens), self.config.num_hidden_layers, self.config.num_experts_per_tok
        routes, file = np.zeros(shape, np.uint8), io.BytesIO()
        with ExitStack() as hooks:
            for at, layer in enumerate(model.model.layers):
                if hasattr(layer.mlp, "experts"):

                    def record(_, inputs, at=at):
                        routes[:, at] = inputs[1].numpy()

                    hooks.enter_context(layer.mlp.experts.register_forward_pre_hook(record))
            model(torch.tensor([tokens]), use_cache=False)
        np.save(file, routes)
        return base64.b64encode(file.getvalue()).decode()

    def _sample(self, model, body):
        defaults = {} if self.flags.neutral_defaults else model.generation_config.to_diff_dict()
        given, dice = NEUTRAL | defaults | body, torch.Generator().manual_seed(body.get("seed", 0))
        process = hf.LogitsProcessorList(
            [
                hf.RepetitionPenaltyLogitsProcessor(float(given["repetition_penalty"])),
                hf.TemperatureLogitsWarper(float(given["temperature"] or 1)),
                hf.TopKLogitsWarper(given["top_k"] or self.config.vocab_size),
                *([hf.TopPLogitsWarper(given["top_p"])] if given["top_p"] < 1 else []),
            ]
        )
        tokens, rows, finish, stop = [], [], "length", None
        while len(tokens) < body["max_tokens"] and finish == "length":
            ids = torch.tensor([body["prompt"] + tokens])
            raw = model(ids, use_cache=False).logits[:, -1].float()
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
        is_text = isinstance(reply, bytes)
        content = reply if is_text else json.dumps(reply, separators=(",", ":")).encode()
        with suppress(ConnectionError):  # The client has given up.
            self.send_response(status)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

    do_GET = do_POST

    def log_message(self, *_):
        pass
