"""Spaces of architectures: named choices, and a function that builds the network for each combination."""

from gramian.workflows.spaces.model import Space
from gramian.workflows.spaces.sources import space

__all__ = ["Space", "space"]
