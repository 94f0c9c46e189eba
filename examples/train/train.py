"""Train a small convolutional network on handwritten digits. Each step is one native call."""

import argparse
from collections.abc import Callable, Iterator

import numpy as np

from tensorkiln import Tensor, jit, nn, no_grad

BATCH, CLASSES = 64, 10
FULL_INK = 16
HELD_OUT = 300


def make_network(side: int, channels: int = 32) -> nn.Module:
    """For grey images of `side` by `side` pixels."""
    return nn.Sequential(
        nn.Conv2d(1, channels, 3, padding=1),
        Tensor.relu,
        Tensor.max_pool2d,
        nn.Conv2d(channels, 2 * channels, 3, padding=1),
        nn.BatchNorm2d(2 * channels),
        Tensor.relu,
        Tensor.max_pool2d,
        lambda x: x.flatten(1),
        nn.Linear(2 * channels * (side // 4) ** 2, 4 * channels),
        Tensor.relu,
        nn.Linear(4 * channels, CLASSES),
    )


def make_step(network: nn.Module, optimizer: nn.AdamW) -> Callable[[Tensor, Tensor], Tensor]:
    @jit
    def step(images: Tensor, labels: Tensor) -> Tensor:
        optimizer.zero_grad()
        loss = network(images).cross_entropy(labels)
        loss.backward()
        optimizer.step()
        return loss

    return step


def train(
    network: nn.Module, images: np.ndarray, labels: np.ndarray, epochs: int, lr: float = 3e-3
) -> Iterator[float]:
    """Gives the mean loss of each epoch."""
    optimizer, rng = nn.AdamW(network.parameters()), np.random.default_rng(0)
    step = make_step(network.train(), optimizer)
    for epoch in range(epochs):
        optimizer.lr = lr * (1 - epoch / epochs)
        # Batches of one size need only one compile.
        batches = rng.permutation(len(images))[: len(images) // BATCH * BATCH].reshape(-1, BATCH)
        yield np.mean([step(Tensor(images[n]), Tensor(labels[n])).item() for n in batches])


@no_grad()
def accuracy(network: nn.Module, images: np.ndarray, labels: np.ndarray) -> float:
    guesses = network.eval()(Tensor(images)).argmax(1)
    return float((guesses.numpy() == labels).mean())


def main() -> None:
    from sklearn.datasets import load_digits

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--save", metavar="FILE.safetensors", help="where to write the weights")
    arguments = parser.parse_args()

    digits = load_digits()
    images, labels = (digits.images[:, None] / FULL_INK).astype(np.float32), digits.target
    Tensor.manual_seed(0)
    network = make_network(images.shape[-1])
    losses = train(network, images[HELD_OUT:], labels[HELD_OUT:], arguments.epochs)
    for epoch, loss in enumerate(losses, 1):
        print(f"epoch {epoch}: loss {loss:.4f}")
    share = accuracy(network, images[:HELD_OUT], labels[:HELD_OUT])
    print(f"{share:.1%} of {HELD_OUT} held-out images are read correctly")
    if arguments.save:
        nn.save_safetensors(network.state_dict(), arguments.save)


if __name__ == "__main__":
    main()
