import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
from serving import eventually, negation, serving, write_model
from text_models import (
    END,
    bert_embedding,
    bert_score,
    script,
    write_bert,
    write_llama,
    write_reranker,
)

HELLO = [{"role": "user", "content": "Hello"}]
TOKEN = {"Authorization": "Bearer secret"}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    write_llama(folder / "llama")
    write_bert(folder / "bert")
    write_reranker(folder / "ranker")
    write_model(folder, "negation", negation())
    return folder


@pytest.fixture(scope="module")
def served(repository):
    with serving(repository, token="secret", max_body=1 << 20) as running:
        yield running


def client_of(served, key="secret"):
    address = f"http://127.0.0.1:{served.endpoints.http_port}/v1"
    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=address, api_key=key, max_retries=0, http_client=direct)


@pytest.fixture(scope="module")
def client(served):
    with client_of(served) as opened:
        yield opened


def generator_of(served):
    return served.server.model("llama").backend.model


def metrics_of(served):
    _, body = served.fetch("/metrics", headers=TOKEN, port=served.endpoints.metrics_port)
    lines = (x.rsplit(" ", 1) for x in body.decode().splitlines() if not x.startswith("#"))
    return {name: float(value) for name, value in lines}


def test_text_models_are_listed_and_share_the_server_with_others(served, client):
    assert [x.id for x in client.models.list()] == ["bert", "llama", "ranker"]
    assert client.models.retrieve("owner/llama").max_model_len == 1024
    x = {"name": "x", "datatype": "FP32", "shape": [1, 3], "data": [1, 2, 3]}
    _, body = served.fetch("/v2/models/negation/infer", {"inputs": [x]}, TOKEN)
    assert json.loads(body)["outputs"][0]["data"] == [-1, -2, -3]
    status, body = served.fetch("/v2/models/llama/infer", {"inputs": []}, TOKEN)
    assert status == 400 and b"/v1/chat/completions" in body


def test_a_chat_is_the_generators_whole_or_streamed(served, client):
    options = {"messages": HELLO, "max_tokens": 30, "seed": 5, "logprobs": True, "top_logprobs": 2}
    expected = generator_of(served).chat(**options)
    whole = client.chat.completions.create(model="llama", **options)
    (choice,), usage = whole.choices, whole.usage
    assert (choice.message.content, choice.finish_reason) == (expected.text, expected.finish_reason)
    assert [x.logprob for x in choice.logprobs.content] == [x.logprob for x in expected.logprobs]
    for entry, token in zip(choice.logprobs.content, expected.tokens, strict=True):
        assert len(entry.top_logprobs) == 2 and (token > 255 or entry.bytes == [token])
    assert (usage.prompt_tokens, usage.completion_tokens) == (23, len(expected.tokens))

    *chunks, last = client.chat.completions.create(
        model="llama", stream=True, stream_options={"include_usage": True}, **options
    )
    assert chunks[0].choices[0].delta.role == "assistant" and last.usage == usage
    assert "".join(x.choices[0].delta.content or "" for x in chunks) == expected.text
    assert chunks[-1].choices[0].finish_reason == expected.finish_reason


def test_completions_take_several_prompts_as_token_ids(served, client):
    prompts, options = [[1, 2, 3], [4]], {"max_tokens": 6, "extra_body": {"ignore_eos": True}}
    whole = client.completions.create(
        model="llama", prompt=prompts, n=2, seed=1, logprobs=1, **options
    )
    expected = [
        generator_of(served).generate(prompt, seed=seed, max_tokens=6, ignore_eos=True).text
        for prompt in prompts
        for seed in (1, 2)
    ]
    assert [x.text for x in whole.choices] == expected
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (4, 24)
    assert len(whole.choices[3].logprobs.token_logprobs) == 6
    chunks = client.completions.create(
        model="llama", prompt="\4", seed=1, echo=True, stream=True, **options
    )
    assert "".join(x.choices[0].text for x in chunks) == "\4" + expected[2]


def test_a_call_to_a_tool_streams(served, client, monkeypatch):
    call = b'<tool_call>{"name": "add", "arguments": {"x": 1}}</tool_call>'
    script(generator_of(served), monkeypatch, [*call, END])
    options = {"model": "llama", "messages": HELLO, "temperature": 0}
    options["tools"] = [{"type": "function", "function": {"name": "add"}}]
    with client.chat.completions.stream(**options) as stream:
        streamed = stream.get_final_completion()
    for (choice,) in (streamed.choices, client.chat.completions.create(**options).choices):
        (made,) = choice.message.tool_calls
        assert (made.function.name, made.function.arguments) == ("add", '{"x": 1}')
        assert choice.finish_reason == "tool_calls" and not choice.message.content


@pytest.mark.parametrize("form", [openai.omit, "float"])  # the client asks for base64 by itself
def test_embeddings(client, form):
    reply = client.embeddings.create(
        model="bert", input=["A", "Hello"] * 1000, encoding_format=form
    )
    expected = [bert_embedding("A"), bert_embedding("Hello")] * 1000
    np.testing.assert_allclose([x.embedding for x in reply.data], expected, atol=1e-5)
    assert reply.usage.prompt_tokens == 10_000 and reply.data[-1].index == 1999
    (one,) = client.embeddings.create(model="bert", input=[1, 2], dimensions=4).data
    assert len(one.embedding) == 4


def test_rerank(served):
    documents = ["A", "BB", "CCC"]
    request = {"query": "Why?", "documents": ["A", {"text": "BB"}, "CCC"], "top_n": 2}
    results = json.loads(served.fetch("/v1/rerank", request, TOKEN)[1])["results"]
    scores = 1 / (1 + np.exp([-bert_score("Why?", x) for x in documents]))
    best = np.argsort(-scores)[:2].tolist()
    assert [(x["index"], x["document"]["text"]) for x in results] == [
        (n, documents[n]) for n in best
    ]
    np.testing.assert_allclose([x["relevance_score"] for x in results], scores[best], atol=1e-5)


@pytest.mark.parametrize(
    ("route", "body", "status", "parameter", "code"),
    [
        ("completions", {"prompt": [1] * 2000}, 400, "prompt", "context_length_exceeded"),
        ("completions", {"prompt": [999], "stream": True}, 400, "prompt", None),
        ("completions", {"prompt": "a", "top_p": "high"}, 400, "top_p", None),
        ("completions", {"prompt": "a", "n": 129}, 400, "n", None),
        ("completions", {"prompt": "a", "suffix": "b"}, 400, "suffix", None),
        ("completions", {"prompt": "a", "model": "other"}, 404, "model", "model_not_found"),
        ("completions", {"prompt": "a", "model": "bert"}, 400, None, None),
        ("completions", {"prompt": "a", "model": "negation"}, 400, None, None),
        ("completions", b"{", 400, None, None),
        ("completions", None, 405, None, None),
        ("chat/completions", {}, 400, "messages", None),
        (
            "chat/completions",
            {"messages": HELLO, "response_format": 1},
            400,
            "response_format",
            None,
        ),
        ("embeddings", {"input": []}, 400, "input", None),
        ("embeddings", {"input": ["a"] * 16385}, 400, "input", None),
        ("rerank", {"query": 1, "documents": ["a"]}, 400, "query", None),
        ("nothing", {}, 404, None, None),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_errors_have_openais_shape(served, route, body, status, parameter, code):
    answered, reply = served.fetch(f"/v1/{route}", body, TOKEN)
    error = json.loads(reply)["error"]
    assert (answered, error["param"], error["code"]) == (status, parameter, code)
    assert error["type"] == "invalid_request_error" and (parameter or "") in error["message"]


def test_the_token_is_needed(served):
    with client_of(served, "wrong") as client, pytest.raises(openai.AuthenticationError) as raised:
        client.models.list()
    assert raised.value.code == "invalid_api_key"


def test_metrics(served, client):
    before = metrics_of(served)
    for _ in range(2):
        client.completions.create(model="llama", prompt=[9] * 40, extra_body={"ignore_eos": True})
    after = metrics_of(served)
    counts = {
        'kiln_text_prompt_tokens_total{model="llama"}': 80,
        'kiln_text_cached_prompt_tokens_total{model="llama"}': 32,
        'kiln_text_generated_tokens_total{model="llama"}': 32,
        'kiln_text_time_to_first_token_seconds_count{model="llama"}': 2,
        'kiln_text_cache_used_bytes{model="llama"}': 0,
        'nv_inference_request_success{model="llama",version="1"}': 2,
    }
    assert {name: after[name] - before[name] for name in counts} == counts
    assert after['kiln_text_tokens_per_second{model="llama"}'] > 0


def gated(generator, monkeypatch):
    """Each step takes a turn from the semaphore that this gives."""
    step, turns = generator._model.step, threading.Semaphore(0)
    monkeypatch.setattr(generator._model, "step", lambda x: turns.acquire() and step(x))
    return turns


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_pages_at_the_next_step(served, monkeypatch, stream):
    scheduler, turns = generator_of(served)._scheduler, gated(generator_of(served), monkeypatch)
    body = json.dumps({"prompt": "a", "max_tokens": 900, "ignore_eos": True, "stream": stream})
    head = "POST /v1/completions HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer secret\r\n"
    with socket.create_connection(("127.0.0.1", served.endpoints.http_port)) as connection:
        connection.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
        eventually(lambda: scheduler.pages.held)
    eventually(lambda: not served.server.model("llama").requests)
    turns.release()
    eventually(lambda: not scheduler.pages.held)


def test_a_full_queue_refuses_and_the_rest_are_answered(repository, monkeypatch):
    with serving(repository / "llama", max_queue=1) as served, ThreadPoolExecutor(2) as pool:
        turns, model = gated(generator_of(served), monkeypatch), served.server.model("llama")
        request = "/v1/completions", {"prompt": "a", "max_tokens": 1}
        first = pool.submit(served.fetch, *request)
        eventually(lambda: generator_of(served)._scheduler.running)
        second = pool.submit(served.fetch, *request)
        eventually(lambda: len(model.requests) == 2)
        status, body = served.fetch(*request)
        turns.release(2)
        assert (status, json.loads(body)["error"]["type"]) == (503, "server_error")
        assert first.result()[0] == second.result()[0] == 200


def test_a_failure_in_a_stream_is_an_event(served, client, monkeypatch):
    script(generator_of(served), monkeypatch, [65])
    with pytest.raises(openai.APIError, match="IndexError"):
        list(client.completions.create(model="llama", prompt="a", temperature=0, stream=True))
