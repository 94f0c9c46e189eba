"""What MIGraphX has and the stand-in lacks. Each is there so that using it fails by name."""

from typing import Any, NoReturn

from tensorkiln.errors import UnsupportedError

USE_THE_BUILDER = "Read the model with parse_onnx, or make it with tensorkiln.Builder."


class Unsupported:
    def __init__(self, name: str, advice: str) -> None:
        self._name, self._advice = name, advice

    def __call__(self, *arguments: Any, **options: Any) -> NoReturn:
        raise UnsupportedError(f"migraphx.{self._name} isn't supported.\n  {self._advice}")

    def __getattr__(self, member: str) -> "Unsupported":
        """As in `op.pooling_mode.max`, which is only ever given to `op`."""
        if member.startswith("_"):
            raise AttributeError(member)
        return Unsupported(f"{self._name}.{member}", self._advice)


instruction_ref = Unsupported("instruction_ref", USE_THE_BUILDER)
module = Unsupported("module", USE_THE_BUILDER)
op = Unsupported("op", USE_THE_BUILDER)
parse_tf = Unsupported("parse_tf", "Convert the model to ONNX, as tf2onnx does.")
autocast_fp8 = Unsupported("autocast_fp8", "Give the parameters in their own 8-bit types.")
quantize_fp8 = Unsupported("quantize_fp8", "Use quantize_fp16, quantize_bf16 or quantize_int8.")
