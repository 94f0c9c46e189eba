"""The fine-tuning example on MiniLM itself, against the same training in PyTorch."""

import runpy
from pathlib import Path

import numpy as np
import torch
from tokenizers import Tokenizer
from transformers import AutoModel

import tensorkiln as kiln
from tensorkiln import nn

example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "finetune" / "finetune.py"))
STEPS = 6


def test_the_losses_and_the_saved_program_are_pytorchs(tmp_path):
    batch = example["encode"](Tokenizer.from_pretrained(example["REPOSITORY"]), example["PAIRS"])
    path = f"hf://{example['REPOSITORY']}/onnx/model.onnx"
    model = nn.ProgramModule(path, trainable=example["LAST_LAYER"])
    losses = example["train"](model, batch, STEPS)

    theirs = AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").eval()
    parameters = list(theirs.requires_grad_(False).encoder.layer[5].requires_grad_().parameters())
    assert sorted(x.numel() for x in parameters) == sorted(x.numel() for x in model.parameters())
    optimizer, expected = torch.optim.AdamW(parameters, lr=2e-5), []
    inputs = {name: torch.tensor(array) for name, array in batch.items()}
    for _ in range(STEPS):
        optimizer.zero_grad()
        states, mask = theirs(**inputs)[0], inputs["attention_mask"][..., None]
        pooled = torch.nn.functional.normalize((states * mask).sum(1) / mask.sum(1))
        questions, answers = pooled.chunk(2)
        scores = example["SHARPNESS"] * questions @ answers.T
        loss = torch.nn.functional.cross_entropy(scores, torch.arange(len(scores)))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        expected.append(loss.item())
    np.testing.assert_allclose(losses, expected, rtol=1e-4)
    assert losses[-1] < 0.9 * losses[0]

    kiln.save(model.to_program(), tmp_path / "tuned.kiln")
    fewer = {name: array[:3, :7] for name, array in batch.items()}
    [found] = kiln.compile(kiln.load(tmp_path / "tuned.kiln")).run(fewer)
    states = theirs(**{name: torch.tensor(array) for name, array in fewer.items()})[0]
    np.testing.assert_allclose(found, states.detach(), atol=1e-4)
