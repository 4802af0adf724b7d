"""The encoding that a node of Covey 0.1.0 reached alone. It was never stored, and is needed to resume such a run."""

import math

import numpy as np

from ..base import Json
from ..partition import FORMAT_1
from .arrays import Arrays, agree_on_arrays
from .features import Features, agree_on_table
from .pool import Array, Pool

FEWEST_VALUES = 3


def _exact_scaling(values: Array) -> Json:
    known = values[~np.isnan(values)].astype(np.float64, copy=False)
    if (count := len(known)) < FEWEST_VALUES:
        return {"agreed": {"mean": 0.0, "scale": 1.0}}
    # These steps round as the pooling of one site did.
    mean = count * float(known.mean()) / count
    deviation = math.sqrt(count * (float(known.var()) + (float(known.mean()) - mean) ** 2) / count)
    return {"agreed": {"mean": mean, "scale": 1.0 if deviation <= 1e-12 * abs(mean) else deviation}}


def old_encoding(pool: Pool, training: Array, in_file_order: bool, notices: list[str]) -> Json:
    """All of it but the classes."""
    inputs = pool.inputs
    if isinstance(inputs, Features):
        scale, numbers = inputs.request.options.scale, inputs.numbers
        survey = inputs.survey(
            training, lambda name: _exact_scaling(numbers[name][training]) if scale else {}, FEWEST_VALUES
        )
        encoding = agree_on_table({"": survey}, {}, in_file_order, notices)
    else:
        encoding = agree_on_arrays({"": inputs.survey(training, lambda name: {})}, {})
        if isinstance(inputs, Arrays) and inputs.standardise:
            encoding["channels"] = [_exact_scaling(each)["agreed"] for each in np.moveaxis(inputs.x[training], 1, 0)]
    return encoding | {FORMAT_1: True}
