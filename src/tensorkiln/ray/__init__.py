"""Runs models on a Ray cluster. It needs the `ray` extra."""

from tensorkiln.ray.datasets import infer
from tensorkiln.ray.deployments import deployment

__all__ = ["deployment", "infer"]
