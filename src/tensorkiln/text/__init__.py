"""Generating, embedding and reranking text, with models from a folder or the Hugging Face hub.

    from tensorkiln import text

    model = text.Generator("hf://HuggingFaceTB/SmolLM2-135M-Instruct", quantize="w4a8")
    print(model.chat([{"role": "user", "content": "Hi"}]).text)

It needs the `text` extra. The names in `__all__` are public, and every submodule is internal.
"""

try:
    from tensorkiln.text.encoders import Embedder, Reranker
    from tensorkiln.text.generator import Generator
except ModuleNotFoundError as error:
    error.add_note("Text models need tensorkiln's `text` extra: pip install 'tensorkiln[text]'")
    raise
from tensorkiln.text.replies import Reply

__all__ = ["Embedder", "Generator", "Reply", "Reranker"]
