import gc
import random
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from serving import eventually

import tensorkiln as kiln
from tensorkiln import text
from tensorkiln.text.pages import Pages
from tensorkiln.text.scheduler import PREFILL_TOKENS_BESIDE_REPLIES

PAGE_BYTES = 16 * 2 * 2 * 32 * 4  # tokens, keys and values, layers, features, bytes


def requests(count):
    """Many share the start of their prompts."""
    rng = random.Random(0)
    stem = rng.choices(range(256), k=200)
    for seed in range(count):
        prompt = stem[: rng.choice([0, 16, 40, 200])] + rng.choices(
            range(256), k=rng.randint(1, 40)
        )
        options = {"max_tokens": rng.randint(1, 50), "temperature": seed % 3 / 2, "seed": seed}
        yield prompt, options | {"top_p": 0.9, "logprobs": True, "ignore_eos": True}


def run_together(model, jobs):
    """They all arrive before the first step. Gives their replies, and the chunks of each step."""
    steps, step, gate = [], model._model.step, threading.Event()

    def watched(chunks):
        gate.wait()
        steps.append([(x.prompt_length, size) for x, size in chunks])
        return step(chunks)

    model._model.step, scheduler = watched, model._scheduler
    with ThreadPoolExecutor(len(jobs)) as pool:
        futures = []
        for prompt, options in jobs:
            futures.append(pool.submit(model.generate, prompt, **options))
            queues = scheduler._arrivals, scheduler.waiting, scheduler.running
            eventually(lambda queues=queues: sum(map(len, queues)) == len(futures))
        gate.set()
    return [future.result() for future in futures], steps


@pytest.mark.parametrize("quantize", [None, "w4a8"])
def test_a_reply_is_the_same_to_the_bit_alone_or_among_others(llama, quantize):
    jobs, alone = list(requests(16)), []
    model = text.Generator(llama, quantize=quantize, threads=1)
    for prompt, options in jobs:
        model._scheduler.pages = Pages(64, max_idle=0)  # so that no prefix is known
        alone.append(model.generate(prompt, **options))
    assert not any(reply.cached_tokens for reply in alone)
    for cache_bytes in (None, 20 * PAGE_BYTES // (2 if quantize else 1)):
        model = text.Generator(llama, quantize=quantize, threads=2, cache_bytes=cache_bytes)
        together, steps = run_together(model, jobs)
        assert [x.logprobs for x in together] == [x.logprobs for x in alone]
        assert max(map(len, steps)) > 2 and any(x.cached_tokens for x in together)
        assert bool(model._scheduler.preemptions) == bool(cache_bytes)
        assert model._scheduler.pages.held == 0


def test_a_long_prompt_stalls_neither_replies_nor_short_prompts(generator):
    options = {"max_tokens": 20, "ignore_eos": True}
    _, steps = run_together(generator, [([1], options), ([2] * 900, options), ([3] * 9, options)])
    sizes = [dict(step).get(900, 0) for step in steps]
    assert max(sizes) <= PREFILL_TOKENS_BESIDE_REPLIES and sum(sizes) == 900 + 19
    assert all(1 in dict(step) for step in steps[:20]) and (9, 9) in steps[1]


def test_only_whole_pages_of_the_same_prefix_are_reused(generator):
    def reused(prompt):
        return generator.generate(prompt, max_tokens=1).cached_tokens

    prompt = list(range(48))
    assert [reused(prompt), reused(prompt), reused([*prompt, 0])] == [0, 32, 48]
    assert [reused([*prompt[:20], 0, *prompt[21:]]), reused(prompt[16:])] == [16, 0]


def test_the_cache_limits_the_context(llama):
    model = text.Generator(llama, cache_bytes=3 * PAGE_BYTES)
    assert model.context_length == 48
    assert len(model.generate([1] * 40, ignore_eos=True).tokens) == 8
    with pytest.raises(kiln.InputError, match="key/value cache's context of 48"):
        model.generate([1] * 48)
    with pytest.raises(kiln.InputError, match=f"at least {PAGE_BYTES}"):
        text.Generator(llama, cache_bytes=100)


def test_a_dropped_stream_frees_its_pages_at_the_next_step(generator):
    step, turns = generator._model.step, threading.Semaphore(1)
    generator._model.step = lambda chunks: turns.acquire() and step(chunks)
    stream = generator.stream("a", logit_bias={65: 100})
    assert next(stream) == "A" and generator._scheduler.pages.held
    del stream
    turns.release()
    eventually(lambda: not generator._scheduler.pages.held)
    assert generator._scheduler.generated_tokens <= 2


def test_a_step_that_fails_is_reported_and_leaves_the_model_usable(generator, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(generator._model, "step", lambda chunks: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            generator.generate("a")
    assert len(generator.generate("a", max_tokens=1).tokens) == 1
    assert generator._scheduler.pages.held == 0


def test_a_dropped_generator_frees_its_memory_without_a_collection(llama):
    """A server freezes what it has loaded, so no cycle in that is ever collected."""
    model = text.Generator(llama)
    model.generate("a", max_tokens=2)
    references = weakref.ref(model._model), weakref.ref(model._model.executable)
    gc.disable()
    try:
        del model
        eventually(lambda: not any(reference() for reference in references))
    finally:
        gc.enable()


def test_a_prefix_counts_as_held_only_up_to_its_first_missing_page():
    pages = Pages(count=4, max_idle=4)
    for key in (b"first", b"third"):
        pages.publish(pages.take(), key)
    assert pages.held_of([b"first", b"second", b"third"]) == 1


def test_fresh_pages_come_after_free_ones_and_surplus_prefixes():
    pages = Pages(count=100, max_idle=2)
    for round in range(50):
        taken = [pages.take() for _ in range(3)]
        for page in taken[:2]:
            pages.publish(page, b"%d %d" % (round, page))
        pages.release(taken)
    assert pages.touched <= 5 and pages.held == 0
    assert pages.share(b"0 0") is None and pages.share(b"49 %d" % taken[0]) == taken[0]
