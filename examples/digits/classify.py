"""Compile a small convolutional network, and read handwritten digits with it."""

from pathlib import Path

import numpy as np

import tensorkiln as kiln

HERE = Path(__file__).parent
SHADES = " .:+#"
DIGITS_DRAWN = 4


def draw(row: np.ndarray) -> str:
    return "".join(2 * SHADES[round(ink * (len(SHADES) - 1))] for ink in row)


def main() -> None:
    images, labels = np.load(HERE / "images.npy"), np.load(HERE / "labels.npy")

    executable = kiln.compile(HERE / "digits.onnx")
    probabilities = executable.run({"images": images})["probabilities"]

    for rows in zip(*images[:DIGITS_DRAWN, 0], strict=True):
        print("  ".join(map(draw, rows)))
    captions = (f"{p.argmax()} ({p.max():.1%})" for p in probabilities[:DIGITS_DRAWN])
    print("  ".join(caption.center(16) for caption in captions))
    right = np.sum(probabilities.argmax(axis=1) == labels)
    print(f"\nRead {right} of {len(labels)} held-out digits correctly.")


if __name__ == "__main__":
    main()
