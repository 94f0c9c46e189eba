import time

import openai
import pytest
from ray import serve
from text_models import bert_embedding, write_bert, write_llama

from tensorkiln.ray import deployment

PORT = 8000  # the network namespace is the tests' own


@pytest.fixture(scope="module")
def client(cluster, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    write_llama(folder / "llama", max_position_embeddings=200_000)
    write_bert(folder / "bert")
    serve.start(proxy_location="HeadOnly", http_options={"host": "127.0.0.1", "port": PORT})
    serve.run(deployment(folder, cache_bytes=128 << 20), route_prefix="/kiln")
    direct = openai.DefaultHttpxClient(trust_env=False)
    address = f"http://127.0.0.1:{PORT}/kiln/v1"
    with openai.OpenAI(base_url=address, api_key="none", http_client=direct) as client:
        yield client
    serve.shutdown()


def chat(client, **options):
    messages = [{"role": "user", "content": "Hello"}]
    return client.chat.completions.create(model="llama", messages=messages, seed=1, **options)


def test_openais_client_reaches_the_same_routes(client):
    pieces = [x.choices[0].delta.content or "" for x in chat(client, max_tokens=30, stream=True)]
    assert "".join(pieces) == chat(client, max_tokens=30).choices[0].message.content != ""
    (row,) = client.embeddings.create(model="bert", input="Hello").data
    assert row.embedding == pytest.approx(bert_embedding("Hello"), abs=1e-5)
    with pytest.raises(openai.BadRequestError) as raised:
        chat(client, top_p=2)
    assert raised.value.param == "top_p"


def test_a_stream_arrives_as_it_is_made_and_ends_when_its_client_leaves(client):
    def cancelled():
        reply = client.get(str(client.base_url.join("../v2/models/llama/stats")), cast_to=object)
        return reply["model_stats"][0]["inference_stats"]["fail"]["count"]

    before, deadline = cancelled(), time.monotonic() + 60
    with chat(client, stream=True, extra_body={"ignore_eos": True}) as stream:
        assert next(stream).choices[0].delta.role == "assistant"
    while cancelled() == before:
        assert time.monotonic() < deadline, "it was never cancelled"
        time.sleep(0.1)
