"""A federation of real workers in one process, with no protocol: the reference that real daemons must agree with."""

import copy
from statistics import fmean

from covey.methods.composition.attacks import faulty_nodes
from covey.node.config.schema import Config
from covey.node.learning.in_process import InProcessRun
from covey.node.learning.learner import Learner
from covey.node.learning.preparation import prepare
from covey.topology.load import load_graph


class Federation(InProcessRun):
    """Takes a run's settings as keywords. In leader mode the first honest node leads."""

    def __init__(self, **settings):
        config = Config.parse(settings)
        self.graph = load_graph(config.topology, config.nodes, config.seed)
        self.experiment = prepare(config, self.graph.names, self.graph.names)
        self.config = self.experiment.config
        self.faulty = faulty_nodes(config.attack, self.graph.names, config.seed)
        self.honest = sorted(set(self.graph.names) - self.faulty)
        learners = {name: self._learner(name) for name in sorted(self.graph.names)}
        super().__init__(learners, self.graph.mixing, self.honest[0])

    def _learner(self, name):
        return Learner(self.experiment, name, copy.deepcopy(self.experiment.model))

    def site(self, name):
        return self.learners[name].site

    @property
    def events(self):
        """Each node's event of the last round."""
        return {name: adopted.event for name, adopted in self.adopted.items()}

    @property
    def scores(self):
        return {name: event["metrics"] for name, event in self.events.items()}

    def step(self, training=None, arriving=None):
        self.run_round(training, arriving)
        return self

    def run(self):
        while self.round < self.config.rounds:
            self.step()
        return self

    def restart(self):
        """Replace every learner by a new one that has only a snapshot to go on."""
        for name in self.names:
            learner = self._learner(name)
            learner.restore(self.learners[name].snapshot())
            self.install(learner)
        return self

    def mean(self, metric="accuracy"):
        """Return the mean score of the honest nodes, on their test data."""
        return fmean(self.scores[name][metric] for name in self.honest)
