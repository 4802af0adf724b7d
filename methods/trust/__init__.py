"""The default method: graded trust, from scoring other models on the own data."""

from .method import Trust

__all__ = ["Trust"]
