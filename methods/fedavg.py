"""FedAvg (McMahan et al., 2017): theta = sum_k n_k theta_k / sum_k n_k."""

import re

from pydantic import field_validator

from .base import Aggregator, Method, Site, Update


class WeightedMean(Aggregator):
    by_size: bool = True
    """Weigh each model by the size of its training set."""

    def weigh(self, site: Site, update: Update) -> float:
        return update.mixing * (update.samples if self.by_size else min(update.samples, 1))


class FedAvg(WeightedMean, Method):
    name = "fedavg"

    keep_local: str = ""
    """A regular expression for the names of tensors that stay on the node, such as `running_`."""

    @field_validator("keep_local")
    @classmethod
    def _compiles(cls, pattern: str) -> str:
        try:
            re.compile(pattern)
        except re.error as error:
            raise ValueError(f"should be a regular expression ({error})") from None
        return pattern

    def unused_settings(self, site: Site) -> dict[str, str]:
        names = list(site.model.state_dict())
        if not self.keep_local or any(re.search(self.keep_local, name) for name in names):
            return {}
        return {"keep_local": f"it matches none of the model's tensors, whose names end with {', '.join(names[-4:])}"}

    def shares(self, tensor: str) -> bool:
        return not (self.keep_local and re.search(self.keep_local, tensor))
