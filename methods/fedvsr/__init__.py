"""FedVSR: federated video super-resolution."""

from .method import FedVsr

__all__ = ["FedVsr"]
