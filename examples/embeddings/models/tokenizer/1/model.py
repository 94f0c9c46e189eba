"""Turns text into MiniLM's inputs."""

import json
from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb_utils
from tokenizers import Tokenizer

MOST_TOKENS = 256  # sentence-transformers cuts this model's text off here too
FIELDS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}


class TritonPythonModel:
    def initialize(self, args):
        settings = json.loads(Path(__file__).with_name("tokenizer.json").read_bytes())
        settings["truncation"]["max_length"] = MOST_TOKENS
        # Only requests of one length can share a batch, so few lengths make for full batches.
        settings["padding"] |= {"strategy": "BatchLongest", "pad_to_multiple_of": 8}
        self.tokenizer = Tokenizer.from_str(json.dumps(settings))
        if hasattr(self.tokenizer, "compile"):  # from tokenizers 1.0 on
            self.tokenizer = self.tokenizer.compile()

    def execute(self, requests):
        return [self.tokenize(request) for request in requests]

    def tokenize(self, request):
        rows = pb_utils.get_input_tensor_by_name(request, "text").as_numpy()
        try:
            encodings = self.tokenizer.encode_batch([text.decode() for [text] in rows])
        except UnicodeDecodeError as error:
            message = f"The text isn't UTF-8: {error}"
            fault = pb_utils.TritonError(message, pb_utils.TritonError.INVALID_ARG)
            return pb_utils.InferenceResponse(error=fault)
        tensors = [
            pb_utils.Tensor(
                name, np.array([getattr(x, field) for x in encodings], np.int64, ndmin=2)
            )
            for name, field in FIELDS.items()
        ]
        return pb_utils.InferenceResponse(tensors)
