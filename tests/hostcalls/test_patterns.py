import pytest
from frontend.comparing import assert_agrees, call

from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.hostcalls.patterns import compile_pattern

TEXTS = ["", "abc", "Élan", "éLAN", "a\n", "a.b", "a b", "12", "٣", "]", "[", "&", "$", "a_1"]


@pytest.mark.parametrize(
    "pattern",
    [
        r"\w+",
        r"[^\W\d]+",
        r"\d+|\S\s\S",
        r"[[:alpha:][:punct:]]*",
        r"\p{Lu}\p{Ll}+",
        r"(?i)élan",
        r"\x{c9}.*\z",
        r"\Qa.b\E",
        r"[]&&[$]",
        r"a$\s",
        r"(?<first>a)\b.*",
    ],
)
def test_a_pattern_means_what_it_does_in_re2(pattern):
    assert_agrees(*call("RegexFullMatch", TEXTS, pattern=pattern))


@pytest.mark.parametrize("pattern", ["(", "[[:wide:]]", r"\x{zz}", "\\"])
def test_an_invalid_pattern_is_the_models_fault(pattern):
    with pytest.raises(ModelError, match="is invalid"):
        compile_pattern(pattern)


@pytest.mark.parametrize("pattern", [r"\p{Greek}", "(?U)a*", "a(?i)b"])
def test_what_python_lacks_is_refused(pattern):
    with pytest.raises(UnsupportedError):
        compile_pattern(pattern)
