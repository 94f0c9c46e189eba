from textwrap import dedent

from tensorkiln import dtypes
from tensorkiln.loops import Builder, format_function, pointer_to


def assert_prints(b, text):
    assert format_function(b.function) == dedent(text).strip()


def test_a_value_is_named_only_if_it_is_used_twice():
    b = Builder("square")
    data = b.parameter("data", pointer_to(dtypes.float32))
    with b.range(b.size_parameter("n")) as i:
        x = b.load(data, i)
        b.store(data, i, x * x + 1)
    assert_prints(
        b,
        """
        def square(data: float32*, n: int64):
            for i1 in range(n):
                v2: float32* = data + i1
                v3: float32 = load(v2)
                store(((v3 * v3) + 1.0), v2)
        """,
    )


def test_control_flow_prints_as_nested_blocks():
    b = Builder("wait")
    flag = b.parameter("flag", pointer_to(dtypes.int64))
    with b.when(b.parameter("patient").differs(0)), b.repeat():
        b.break_if(b.atomic_load(flag, 0) > 0)
    with b.otherwise():
        b.return_(1)
    assert_prints(
        b,
        """
        def wait(flag: int64*, patient: int64):
            if (patient != 0):
                repeat:
                    v1: int64 = atomic_load(flag)
                    if (0 < v1):
                        break()
            else:
                return(1)
        """,
    )
