import numpy as np
import pytest
from text_models import softmax

from tensorkiln.text.options import Options
from tensorkiln.text.sampler import Sampler, kernels

SHARES = np.array([0.05, 0.4, 0.1, 0.25, 0.2])
LOGITS = np.log(SHARES).astype(np.float32)


def sampler(prompt=(), **options):
    return Sampler(Options().updated(options), prompt, len(LOGITS), None)


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, SHARES),
        ({"temperature": 0.5}, SHARES**2),
        ({"temperature": 1e-30}, [0, 1, 0, 0, 0]),
        ({"top_k": 2}, [0, 0.4, 0, 0.25, 0]),
        ({"top_k": 10**12}, SHARES),
        ({"top_p": 0.7}, [0, 0.4, 0, 0.25, 0.2]),
        ({"top_p": 0}, [0, 1, 0, 0, 0]),
        ({"top_k": 3, "top_p": 0.7}, [0, 0.4, 0, 0.25, 0]),
        ({"min_p": 0.2}, [0, 0.4, 0.1, 0.25, 0.2]),
        ({"logit_bias": {1: -100, 0: np.log(2)}}, [0.1, 0, 0.1, 0.25, 0.2]),
    ],
)
def test_each_token_takes_its_share_of_the_draws(options, weights):
    inputs, tokens = sampler(**options)._inputs | {"logits": LOGITS}, []
    for draw in (*(np.arange(400) + 0.5) / 400, 0, 1 - 2**-24):
        inputs["settings"][-1] = draw
        tokens.append(kernels().sampling.run(inputs)[0][0])
    expected = np.divide(weights, np.sum(weights))
    np.testing.assert_allclose(np.bincount(tokens[:400], minlength=5) / 400, expected, atol=1 / 400)
    assert expected[tokens].all()


def draws(chooser, count):
    return [chooser.choose(LOGITS, 1) for _ in range(count)]


def test_a_seed_fixes_the_draws():
    first, again, negative, unseeded = (draws(sampler(seed=x), 50) for x in (1, 1, -1, None))
    assert first == again and first not in (negative, unseeded)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"presence_penalty": 0.6}, [1, 3, 1, 1, 1]),
        ({"frequency_penalty": 0.6}, [1, 3, 1, 4, 3]),
        ({"repetition_penalty": 2}, [3, 4, 1, 1, 1]),
    ],
)
def test_only_the_repetition_penalty_counts_the_prompt(options, expected):
    assert draws(sampler(prompt=[1], temperature=0, **options), 5) == expected


def test_log_probabilities_are_the_models_own():
    chooser = sampler(temperature=0, logit_bias={0: 100}, logprobs=True, top_logprobs=2)
    assert draws(chooser, 1) == [0]
    ((tokens, values),) = chooser.logprobs
    assert tokens.tolist() == [0, 1, 3]
    np.testing.assert_allclose(np.exp(values), softmax(LOGITS)[tokens], rtol=1e-5)
