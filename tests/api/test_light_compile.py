import subprocess
import sys
from pathlib import Path

DIGITS = Path(__file__).parents[2] / "examples/digits/digits.onnx"


def test_compiling_a_plain_model_imports_no_slow_library():
    script = (
        "import sys, tensorkiln as kiln;"
        f"kiln.compile(kiln.parse_onnx({str(DIGITS)!r}));"
        "print(*sorted({'ml_dtypes', 'onnx', 'rich'} & sys.modules.keys()))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == []
