"""Video super-resolution: four times the width and height, learned from each node's own videos."""

from .task import Vsr

__all__ = ["Vsr"]
