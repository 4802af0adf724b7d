"""Person re-identification: an embedding in which images of one person lie close, whichever camera took them."""

from .task import Reid

__all__ = ["Reid"]
