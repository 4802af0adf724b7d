from .method import FedArks

__all__ = ["FedArks"]
