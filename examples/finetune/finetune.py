"""Fine-tunes MiniLM's last layer from its ONNX file, so that questions find their answers."""

import argparse

import numpy as np
from tokenizers import Tokenizer

import tensorkiln as kiln
from tensorkiln import Tensor, jit, nn

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
LAST_LAYER = "*layer.5*"
SHARPNESS = 20  # what cosines are multiplied by, as in sentence-transformers

PAIRS = [
    ("Why did my mug crack?", "Cool the kiln slowly through 573 degrees."),
    ("Why did my bowl burst?", "Let greenware get bone dry first."),
    ("Why is the surface full of tiny holes?", "Fire the bisque hotter, to let gases out."),
    ("Why does it stick to the shelf?", "Wipe the foot ring clean."),
    ("Why is there a net of fine lines?", "The glaze shrinks more than the body does."),
    ("Why did the handle come off?", "Score both sides, and join them with slip."),
    ("Why is my plate warped?", "Dry it evenly, under plastic."),
    ("Why are there bare patches?", "Dust or grease made the glaze crawl."),
]


def encode(tokenizer, pairs):
    """The model's inputs, for all the questions and then all the answers."""
    tokenizer.enable_padding()
    rows = tokenizer.encode_batch([text for texts in zip(*pairs, strict=True) for text in texts])
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    return {name: np.int64([getattr(x, field) for x in rows]) for name, field in fields.items()}


def train(model, batch, steps, lr=2e-5):
    """Gives each step's loss. A question's wrong answers are those of the other questions."""
    optimizer = nn.AdamW(model.parameters(), lr=lr)

    @jit
    def step(inputs):
        optimizer.zero_grad()
        states, mask = model(inputs)[0], inputs["attention_mask"][..., None]
        questions, answers = ((states * mask).sum(1) / mask.sum(1)).normalize().chunk(2)
        loss = (SHARPNESS * questions @ answers.T).cross_entropy(Tensor.arange(len(questions)))
        loss.backward()
        nn.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss

    inputs = {name: Tensor(array) for name, array in batch.items()}
    return [step(inputs).item() for _ in range(steps)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--save", default="minilm-tuned.kiln")
    options = parser.parse_args()

    model = nn.ProgramModule(f"hf://{REPOSITORY}/onnx/model.onnx", trainable=LAST_LAYER)
    print(f"Training {sum(x.numel() for x in model.parameters()):,} weights")
    batch = encode(Tokenizer.from_pretrained(REPOSITORY), PAIRS)
    for number, loss in enumerate(train(model, batch, options.steps), 1):
        print(f"step {number}: loss {loss:.4f}")
    kiln.save(model.to_program(), options.save)


if __name__ == "__main__":
    main()
