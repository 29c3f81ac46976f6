"""A body that would be costly to parse gets a short 400 before it reaches a parser."""

import gzip
import json

import pytest

from tests.serve.calls import TOKENS, sample, scores, tinker

pytestmark = pytest.mark.backends

MANY = 50_000


def prompt(tokens):
    return {"prompt": {"chunks": [{"type": "encoded_text", "tokens": tokens}]}}


def field(number, payload):
    """A length-delimited protobuf field."""
    length, size = bytearray(), len(payload)
    while size >= 0x80:
        length.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([number << 3 | 2, *length, size]) + payload


@pytest.fixture(scope="module")
def roomy(connect):
    with connect() as served:
        yield served


def assert_refused(reply, words):
    assert reply.status_code == 400
    assert words in reply.json()["detail"] and len(reply.content) < 2000


def test_json(roomy):
    cases = [
        ("asample", prompt(["a"] * 1_000_000), "too large"),
        ("asample", prompt([100_000] * 5_000_000), "may have 256 tokens"),
        ("asample", prompt(["a"] * 100_000), "too many strings"),
        ("asample", prompt([1] * 200_000), "too many values"),
        ("asample", prompt([None] * MANY), "only token ids"),
        ("asample", prompt([0.5] * MANY), "only token ids"),
        ("asample", {"prompt": {"chunks": [1] * MANY}}, "prompt.chunks"),
        ("asample", {"sampling_params": {"stop": [None] * MANY}}, "sampling_params is too large"),
        ("optim_step", dict.fromkeys(range(MANY), 0), "The body is too large"),
        ("save_weights_external", {"age_encryption_recipients": [0] * MANY}, "recipients is too"),
        ("create_sampling_session", {"session_id": "x" * 500_000}, "session_id is too large"),
        ("create_model", {"x" * 500_000: 0}, "too large"),
    ]
    for route, body, words in cases:
        assert_refused(roomy.http.post(route, json=body), words)
    assert_refused(roomy.http.post("get_info", content=b"[" * MANY), "not valid JSON")


def test_protobuf(roomy):
    cases = [
        (field(3, b"") * 2_000_000, "ForwardBackwardRequest has too many"),
        (field(3, field(1, b"") * 2_000_000), "Datum has too many"),
        (field(3, field(2, field(2, field(4, b"\1" * 2_000_000)))), "Tensor has too many"),
        (field(3, field(1, field(1, field(1, bytes(40_000_000))))), "10000000 tokens"),
        (field(4, b"x" * 2_000_000), "loss_fn has more than"),
        (b"\x80" * 100, "not a ForwardBackwardRequest"),
    ]
    for body, words in cases:
        assert_refused(roomy.http.post("forward_backward", content=body), words)
    assert len(scores(roomy.trainer())) == len(TOKENS) - 1


def test_a_compressed_body_is_never_inflated(roomy):
    body = gzip.compress(json.dumps(prompt([1] * MANY)).encode())
    for route in ("asample", "forward_backward"):
        reply = roomy.http.post(route, content=body, headers={"content-encoding": "gzip"})
        assert_refused(reply, "compressed")


def test_a_prompt_in_many_chunks_is_the_same_prompt(roomy):
    sampler = roomy.service.create_sampling_client(base_model=roomy.model).result(60)
    chunked = tinker.ModelInput.empty()
    for token in TOKENS:
        chunked = chunked.append_int(token)
    found = sampler.sample(chunked, 1, tinker.SamplingParams(max_tokens=8, seed=0)).result(60)
    assert found.sequences[0].tokens == sample(sampler).sequences[0].tokens
