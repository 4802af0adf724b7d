"""FedMedian (Yin et al., 2018): each coordinate's median, which for an even count is the mean of the middle two."""

from collections.abc import Iterable

from .base import Method, Outcome, Site, Update
from .trimmed_mean import trim


class FedMedian(Method):
    name = "fedmedian"

    def combine(self, site: Site, updates: Iterable[Update]) -> Outcome:
        return trim(site, updates, 0.5)
