import io
import sys

import numpy as np
import pytest
from frontend.comparing import assert_agrees, call, results_of
from onnx import TensorProto
from PIL import Image

import tensorkiln as kiln

SENTENCES = ["abab c,  d", "", "é x_1 élan"]
TOKENIZER = {"mark": 0, "mincharnum": 1, "pad_value": "#"}


@pytest.mark.parametrize(
    ("values", "to"),
    [
        (np.float32([1, 0.1, 1e20, 1e-7, np.nan, -np.inf, 123456789]), TensorProto.STRING),
        (np.int64([-(2**63), 7]), TensorProto.STRING),
        ([True, False], TensorProto.STRING),
        (["1.9", " 2", "-3", "9007199254740993"], TensorProto.INT64),
        (["300", "-1"], TensorProto.UINT8),
        (["+INF", "nan", "1e5", "0.1"], TensorProto.FLOAT),
    ],
)
def test_casts(values, to):
    assert_agrees(*call("Cast", values, to=to))


@pytest.mark.parametrize(("text", "to"), [("six", TensorProto.FLOAT), ("1e99", TensorProto.INT32)])
def test_a_cast_names_the_text_that_is_no_number(text, to):
    with pytest.raises(kiln.InputError, match=f"Cast.*'{text}' is not a number"):
        results_of(*call("Cast", ["1", text], to=to), native=True)


def test_joining_broadcasts():
    assert_agrees(*call("StringConcat", [["a"], ["é"]], ["x", "", "z"]), native=True)


@pytest.mark.parametrize("options", [{}, {"delimiter": ","}, {"delimiter": " ", "maxsplit": 1}])
def test_splitting(options):
    assert_agrees(*call("StringSplit", SENTENCES, outputs=2, **options), native=not options)


def test_splitting_an_input_whose_size_is_fixed_at_zero():
    model, feeds = call("StringSplit", np.empty(0, object), outputs=2)
    pieces, counts = kiln.compile(model, shapes={"x0": [0]}).run(feeds)
    assert (pieces.shape, counts.shape) == ((0, 0), (0,))


@pytest.mark.parametrize(
    "options",
    [
        {"tokenexp": r"\w+"},
        {"tokenexp": r"\pL+", "mincharnum": 2},
        {"tokenexp": "a|ab", "mark": 1},
        {"tokenexp": "([a-z])*"},
        {"separators": [" ", "(,)"]},
        {"separators": [""], "mark": 1},
    ],
)
@pytest.mark.parametrize("text", [SENTENCES, [[""]]], ids=["words", "nothing"])
def test_tokenizing(text, options):
    assert_agrees(*call("com.microsoft.Tokenizer", text, **TOKENIZER | options))


@pytest.mark.parametrize("words", [["The", "Straße", "the", "É"], ["the", "the"]])
@pytest.mark.parametrize("locale", ["C", "C.UTF-8"])
@pytest.mark.parametrize("is_case_sensitive", [0, 1])
def test_normalizing(words, locale, is_case_sensitive):
    options = {"is_case_sensitive": is_case_sensitive, "locale": locale, "stopwords": ["the"]}
    model = call("StringNormalizer", words, case_change_action="UPPER", **options)
    assert_agrees(*model, native=locale == "C" and not is_case_sensitive)


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
@pytest.mark.parametrize(("shortest", "longest", "skips"), [(1, 3, 0), (2, 2, 2), (1, 3, 4)])
@pytest.mark.parametrize("shape", [(3, 40), (2,)])
def test_counting_ngrams(mode, shortest, longest, skips, shape):
    rng = np.random.default_rng(0)
    grams = [np.unique(rng.integers(0, 5, (30, length)), axis=0) for length in (1, 2, 3)]
    count = sum(map(len, grams))
    model = call(
        "TfIdfVectorizer",
        rng.integers(0, 6, shape),
        mode=mode,
        min_gram_length=shortest,
        max_gram_length=longest,
        max_skip_count=skips,
        ngram_counts=[0, grams[0].size, grams[0].size + grams[1].size],
        ngram_indexes=rng.permutation(count).tolist(),
        pool_int64s=np.concatenate(grams, axis=None).tolist(),
        weights=rng.random(count).tolist(),
    )
    assert_agrees(*model, native=mode == "TFIDF" and skips == 4)


def encoded(pixels, kind):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, kind)
    return np.frombuffer(file.getvalue(), np.uint8)


def test_one_executable_decodes_images_of_any_size():
    executable = kiln.compile(call("ImageDecoder", np.uint8([0]), pixel_format="BGR")[0])
    for shape, kind in [((5, 7, 3), "PNG"), ((40, 2, 3), "BMP")]:
        pixels = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
        (decoded,) = executable.run({"x0": encoded(pixels, kind)})
        np.testing.assert_array_equal(decoded, pixels[..., ::-1], strict=True)
    with pytest.raises(kiln.InputError, match="not an image"):
        executable.run({"x0": encoded(pixels, "GIF")})
    with pytest.raises(kiln.InputError, match="can't be decoded"):
        executable.run({"x0": encoded(pixels, "BMP")[:100]})


def test_decoding_without_pillow_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(kiln.UnsupportedError, match=r"tensorkiln\[image\]"):
        kiln.parse_onnx(call("ImageDecoder", np.uint8([0]))[0])
