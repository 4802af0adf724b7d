from .method import FinP

__all__ = ["FinP"]
