"""DP-SGD: training with differential privacy for each record."""

from .method import DpSgd

__all__ = ["DpSgd"]
