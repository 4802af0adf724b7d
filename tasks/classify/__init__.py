"""Classification of tables, signals and images."""

from .task import Classify

__all__ = ["Classify"]
