"""What a program takes and gives."""

from dataclasses import dataclass

from tensorkiln.dtypes import DType
from tensorkiln.symbolic import Shape, format_shape


@dataclass(frozen=True)
class TensorSpec:
    """An input or an output, as users see it. A size that varies is a string, such as "batch"."""

    name: str
    dtype: DType
    shape: tuple[int | str, ...]

    def __str__(self) -> str:
        return f"{self.name}: {self.dtype} {format_shape(self.shape)}"


@dataclass(frozen=True)
class Port:
    """An input or an output, with its sizes as expressions."""

    name: str
    dtype: DType
    shape: Shape

    @property
    def spec(self) -> TensorSpec:
        sizes = tuple(size if isinstance(size, int) else str(size) for size in self.shape)
        return TensorSpec(self.name, self.dtype, sizes)
