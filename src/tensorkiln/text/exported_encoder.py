"""An encoder that was exported to ONNX."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from tensorkiln import dtypes, ops
from tensorkiln.dtypes import Array
from tensorkiln.errors import UnsupportedError
from tensorkiln.frontend.transformer.encoder import PackedTexts
from tensorkiln.frontend.transformer.layers import graph_of, tensor
from tensorkiln.graph import Node
from tensorkiln.signature import TensorSpec
from tensorkiln.snapshots import Snapshot
from tensorkiln.text.compiling import Compiler
from tensorkiln.text.folder import ModelFolder

# What feeds each input of the graph. The mask is all ones.
FEEDS = {"input_ids": "tokens", "token_type_ids": "token_types"}


class _Results(PackedTexts):
    """What the graph gave for each text, end to end, as an input of the head's own graph."""

    def __init__(self, output: TensorSpec) -> None:
        super().__init__()
        self._output = output

    def states(self, only: Node | None = None) -> Node:
        states = self._given(3, self.positions)
        return ops.gather(states, [only]) if only else states

    def class_logits(self, labels: int) -> Node:
        return self._given(2, self.lengths)

    def _given(self, rank: int, like: Node) -> Node:
        *_, width = shape = self._output.shape
        if len(shape) != rank or not isinstance(width, int):
            raise UnsupportedError(f"the export's first output doesn't suit this: {self._output}")
        results = tensor("results", like.shape[0], width, dtype=self._output.dtype)
        return ops.cast(results, dtypes.float32)


class ExportedEncoder:
    """The graph would need texts padded to one length, so it is given them one at a time."""

    def __init__(
        self,
        folder: ModelFolder,
        compiler: Compiler,
        head: Callable[[PackedTexts], Node],
        settings: object,
        files: Sequence[Snapshot],
    ) -> None:
        self.executable = compiler.compile_export(folder)
        self._inputs, output = self.executable.inputs, self.executable.outputs[0]
        for spec in self._inputs:
            if spec.name not in (*FEEDS, "attention_mask"):
                raise UnsupportedError(
                    f"{folder.export} has an input '{spec.name}' that can't be fed"
                )
        texts = _Results(output)
        self.head = compiler.compile(
            lambda: graph_of({"rows": head(texts)}, also=[texts.lengths]),
            (str(output), settings),
            files,
        )

    def results(self, packed: Mapping[str, Array]) -> Array:
        rows = []
        for first, length in zip(packed["firsts"], packed["lengths"], strict=True):
            own = {name: packed[x][None, first : first + length] for name, x in FEEDS.items()}
            own["attention_mask"] = np.ones((1, length), bool)
            result = self.executable.run(
                {x.name: own[x.name].astype(x.dtype) for x in self._inputs}
            )[0]
            rows.append(result.reshape(-1, result.shape[-1]))
        return np.concatenate(rows)
