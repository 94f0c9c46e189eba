import re
import shutil
from pathlib import Path

from cli.samples import DIGITS

KERNEL_INFO = Path(__file__).parents[2] / "docs" / "guides" / "tensors.md"


def test_the_manuals_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(DIGITS / "digits.onnx", tmp_path)
    exec("\n".join(re.findall(r"```python\n(.*?)```", KERNEL_INFO.read_text(), re.DOTALL)), {})
    assert (tmp_path / "classify.kiln").exists()
