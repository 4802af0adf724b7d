"""FedMedian (Yin et al., 2018): each coordinate's median, which for an even count is the mean of the middle two."""

from collections.abc import Iterable

from .base import Aggregator, Method, Outcome, Site, Update
from .trimmed_mean import trim


class Median(Aggregator):
    name = "median"

    def combine(self, site: Site, updates: Iterable[Update]) -> Outcome:
        return trim(site, updates, 0.5)


class FedMedian(Median, Method):
    name = "fedmedian"
