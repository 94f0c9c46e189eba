"""The Tensor methods that neural networks are made of. Each builds nodes, as a converter does."""

from tensorkiln.tensor.layers.activations import Activations
from tensorkiln.tensor.layers.losses import Losses
from tensorkiln.tensor.layers.norms import Norms
from tensorkiln.tensor.layers.products import Products
from tensorkiln.tensor.layers.windows import Windows


class Layers(Activations, Losses, Norms, Products, Windows):
    """Tensor inherits from this."""
