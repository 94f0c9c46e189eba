import gc
import json
import math
import threading
import weakref

import numpy as np
import pytest
from serving import eventually
from text_models import END, VOCABULARY, llama_logits, softmax, write_json, write_llama

import tensorkiln as kiln
from tensorkiln import text
from tensorkiln.api import compilation
from tensorkiln.api.model_cache import CachedModel
from tensorkiln.passes.quantization import quantizer

PROMPT = list(b"The quick brown fox jumps over the lazy dog")


def assert_follows_reference(model, prompt, **reference):
    reply = model.generate(prompt, max_tokens=24, temperature=0, ignore_eos=True, logprobs=True)
    logits = llama_logits(prompt + reply.tokens, **reference)[len(prompt) - 1 : -1]
    assert reply.tokens == logits.argmax(1).tolist()
    expected = np.log(softmax(logits).max(1))
    np.testing.assert_allclose([x.logprob for x in reply.logprobs], expected, atol=1e-4)
    assert (reply.finish_reason, reply.prompt_tokens) == ("length", len(prompt))


@pytest.mark.parametrize("length", [1, 15, 16, 17, 600])
def test_greedy_tokens_are_the_models(generator, length):
    assert_follows_reference(generator, (PROMPT * 20)[:length])


def test_a_sliding_window_hides_older_tokens(tmp_path):
    write_llama(tmp_path, model_type="mistral", sliding_window=20)
    assert_follows_reference(text.Generator(tmp_path), PROMPT, window=20)


def test_a_text_its_tokens_and_a_stream_give_one_reply(generator):
    options = {"max_tokens": 40, "seed": 3}
    reply = generator.generate(bytes(PROMPT).decode(), **options)
    assert generator.generate(np.array(PROMPT), **options).tokens == reply.tokens
    assert "".join(generator.stream(PROMPT, **options)) == reply.text
    assert generator.encode("fox") == list(b"fox") and generator.decode([102, END]) == "f<|end|>"


def test_the_end_token_ends_a_reply_unless_it_is_ignored(generator):
    options = {"max_tokens": 3, "logit_bias": {END: 100}}
    reply = generator.generate("a", **options)
    assert (reply.text, reply.tokens, reply.finish_reason) == ("", [END], "stop")
    assert generator.generate("a", ignore_eos=True, **options).tokens == [END] * 3


def test_a_reply_ends_with_the_context(generator):
    reply = generator.generate([7] * 1020, max_tokens=100, ignore_eos=True)
    assert (len(reply.tokens), reply.finish_reason) == (4, "length")


def test_the_models_defaults_hold_until_they_are_overridden(generator, tmp_path):
    defaults = {"do_sample": False, "max_new_tokens": 5, "eos_token_id": [END, 65]}
    write_json(write_llama(tmp_path), {"generation_config.json": defaults})
    model = text.Generator(tmp_path)
    assert model.generate(PROMPT) == generator.generate(PROMPT, temperature=0, max_tokens=5)
    assert model.generate(PROMPT, logit_bias={"65": 100}, max_tokens=9).tokens == [65]


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("", {}, "'prompt': it has no tokens"),
        ([1] * 1024, {}, "1024 tokens leave no room .* context of 1024"),
        ("x" * 100_000, {}, "100000 characters don't fit"),
        ([1, VOCABULARY], {}, "it has 272, but a token id is from 0 to 271"),
        ([-1], {}, "it has -1"),
        ([1.5], {}, "it has 1.5"),
        (b"raw", {}, "not bytes"),
        ("\ud800", {}, "not valid Unicode"),
        ("a", {"temprature": 1}, "did you mean 'temperature'"),
        ("a", {"temperature": math.nan}, "'temperature'"),
        ("a", {"top_p": 1.5}, "'top_p'"),
        ("a", {"max_tokens": 0}, "'max_tokens'"),
        ("a", {"stop": [""]}, "'stop'"),
        ("a", {"logit_bias": {999: 1}}, "'logit_bias': it has 999"),
        ("a", {"tools": [{"x": json.loads("[" * 70 + "]" * 70)}]}, "nests more than 64 deep"),
        ("a", {"top_logprobs": 2}, "needs logprobs"),
        ("a", {"response_format": {"type": "json_schema"}}, "lacks its json_schema"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_bad_input_is_refused_by_name(generator, prompt, options, message):
    with pytest.raises(kiln.InputError, match=message):
        generator.stream(prompt, **options)


def test_a_reply_follows_its_schema(generator):
    fields = {"n": {"type": "integer", "minimum": 3, "maximum": 9}, "x": {"enum": ["é", "b"]}}
    schema = {"properties": fields, "required": [*fields], "additionalProperties": False}
    wanted = {"type": "json_schema", "json_schema": {"schema": {"type": "object", **schema}}}
    for seed in range(5):
        reply = generator.generate("a", response_format=wanted, seed=seed)
        value = json.loads(reply.text)
        assert reply.finish_reason == "stop" and value.keys() == fields.keys()
        assert 3 <= value["n"] <= 9 and value["x"] in ("é", "b")


@pytest.mark.parametrize("schema", [{"type": "nothing"}, {"$ref": "#/missing"}, {"pattern": "("}])
def test_a_bad_schema_is_refused(generator, schema):
    wanted = {"type": "json_schema", "json_schema": {"schema": schema}}
    with pytest.raises(kiln.InputError, match="'response_format': its schema"):
        generator.generate("a", response_format=wanted)


def test_no_step_copies_the_cache(generator):
    steps = generator._model.executable._image.steps
    over_pools = {step.kernel.rpartition("_")[0] for step in steps if str(step.shape[0]) == "P"}
    assert over_pools == {"scatter"}


def test_a_first_start_keeps_only_the_packed_copy_of_quantized_weights(tmp_path, monkeypatch):
    def to_packed_blocks(*arguments, original=quantizer.to_packed_blocks):
        rounded = original(*arguments)
        codes.append(weakref.ref(rounded.codes.base))
        return rounded

    codes = []
    monkeypatch.setattr(quantizer, "to_packed_blocks", to_packed_blocks)
    monkeypatch.setattr(CachedModel, "find", lambda _: None)
    gc.disable()
    try:
        with text.Generator(write_llama(tmp_path), quantize="w4a8", threads=1):
            assert {reference() is None for reference in codes} == {True}
    finally:
        gc.enable()


def test_a_second_start_compiles_nothing_unless_the_weights_change(tmp_path, monkeypatch):
    options = {"max_tokens": 8, "temperature": 0, "logprobs": True}
    first = text.Generator(write_llama(tmp_path), quantize="w8a8").generate(PROMPT, **options)
    exact = np.log(softmax(llama_logits(PROMPT)[-1]))
    assert 0 < abs(first.logprobs[0].logprob - exact[first.tokens[0]]) < 0.2

    monkeypatch.setattr(compilation, "_compiled", lambda *_: 1 / 0)
    assert text.Generator(tmp_path, quantize="w8a8").generate(PROMPT, **options) == first
    shard = tmp_path / "model-1.safetensors"
    shard.write_bytes(shard.read_bytes()[:-4] + bytes(4))
    with pytest.raises(ZeroDivisionError):
        text.Generator(tmp_path, quantize="w8a8")


@pytest.mark.parametrize(
    ("config", "error", "message"),
    [
        ({"model_type": "mamba"}, kiln.UnsupportedError, "'mamba'"),
        ({"hidden_act": "xielu"}, kiln.UnsupportedError, "hidden_act to 'xielu'"),
        ({"rope_scaling": {"type": "spiral"}}, kiln.UnsupportedError, "rope_type to 'spiral'"),
        ({"rope_scaling": {"type": "linear"}}, kiln.ModelError, "valid factor"),
        ({"quantization_config": {"bits": 4}}, kiln.UnsupportedError, "quantization_config"),
        ({"partial_rotary_factor": 0.5}, kiln.UnsupportedError, "partial_rotary_factor"),
        ({"layer_types": ["linear_attention"] * 2}, kiln.UnsupportedError, "layer_types"),
        ({"hidden_size": "wide"}, kiln.ModelError, "hidden_size"),
        ({"intermediate_size": 80}, kiln.ModelError, r"gate_proj.weight' has shape \(96, 64\)"),
        ({"attention_bias": True}, kiln.ModelError, "no tensor .*_proj.bias"),
    ],
)
def test_a_config_that_cant_be_honoured_is_refused_by_name(tmp_path, config, error, message):
    with pytest.raises(error, match=message):
        text.Generator(write_llama(tmp_path, **config))


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model-0.safetensors"])
def test_a_damaged_or_missing_file_is_named(tmp_path, name):
    file = write_llama(tmp_path) / name
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(kiln.ModelError, match=name):
        text.Generator(tmp_path)
    file.unlink()
    with pytest.raises(kiln.ModelError, match=f"has no {name}"):
        text.Generator(tmp_path)


def test_a_shard_must_be_inside_the_folder(tmp_path):
    index = {"weight_map": {"lm_head.weight": "../other.safetensors"}}
    write_json(write_llama(tmp_path), {"model.safetensors.index.json": index})
    with pytest.raises(kiln.ModelError, match="outside"):
        text.Generator(tmp_path)


def test_an_idle_generator_has_no_thread_and_a_closed_one_refuses(generator):
    generator.generate("a", max_tokens=2)
    eventually(lambda: "tensorkiln generator" not in [x.name for x in threading.enumerate()])
    generator.close()
    with pytest.raises(kiln.KilnError, match="closed"):
        generator.generate("a")
