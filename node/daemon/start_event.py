"""What a node's `start` event says of it, so that a run can be summed up without loading its task."""

from ..learning.experiment import Experiment
from ..storage.events import Event


def describe_node(experiment: Experiment, name: str) -> Event:
    return {
        "faulty": name in experiment.faulty,
        "samples": {part: len(samples) for part, samples in vars(experiment.data[name]).items()},
        "lr": experiment.config.lr,
        "panels": experiment.has_panels,
        "shares": experiment.first.layout.size > 0,
        "higher_is_better": experiment.task.higher_is_better,
        "warnings": experiment.task.warnings,
    }
