"""A federation in one process, with no protocol: the reference that real daemons must agree with."""

import copy
from dataclasses import replace
from statistics import fmean

from covey.methods.base import Update
from covey.methods.common.attacks import faulty_nodes
from covey.node.config.schema import Config
from covey.node.learning.experiment import prepare
from covey.node.learning.learner import Learner, Result, fault_in
from covey.topology.load import load_graph


class Federation:
    """Takes a run's settings as keywords. In leader mode the first honest node leads."""

    def __init__(self, **settings):
        config = Config.parse(settings)
        self.graph = load_graph(config.topology, config.nodes, config.seed)
        self.names = sorted(self.graph.names)
        self.experiment = prepare(config, self.graph.names, self.graph.names)
        self.config = self.experiment.config
        self.faulty = faulty_nodes(config.attack, self.graph.names, config.seed)
        self.honest = [name for name in self.names if name not in self.faulty]
        self.learners = {name: self._learner(name) for name in self.names}
        self.round = 0
        self.updates = {}
        self.outcomes = {}
        self.scores = {}
        self.fetched = 0
        self.bases = dict.fromkeys(self.names, self.experiment.first)

    def _learner(self, name):
        return Learner(self.experiment, name, copy.deepcopy(self.experiment.model))

    def site(self, name):
        return self.learners[name].site

    def step(self, training=None):
        """One round. Nodes that are not `training` catch up in gossip, and sit the round out under a leader."""
        self.round += 1
        self.updates = {name: self._train(name) for name in training or self.names}
        sound = {name: update for name, update in sorted(self.updates.items()) if not fault_in(update)}
        if self.config.mode == "leader":
            leader = self.learners[self.honest[0]]
            outcome = leader.combine(self.round, iter(sound.values()))
            if leader.compressor:
                outcome = replace(
                    outcome, weights=leader.compressor.pack(outcome.weights, self.bases[self.honest[0]])[0]
                )
                self.bases = dict.fromkeys(self.names, outcome.weights)
            self.outcomes = dict.fromkeys(self.names, outcome)
        else:
            self.outcomes = {name: self._gossip(name, sound) for name in self.names}
        for name, outcome in self.outcomes.items():
            result = Result(outcome.weights, outcome.used.get(name, 0) > 0, outcome.carried, outcome.feedback.get(name))
            self.scores[name] = self.learners[name].adopt(self.round, result)
        return self

    def _train(self, name):
        learner = self.learners[name]
        update = learner.train(self.round)
        if learner.compressor:
            update = replace(update, weights=learner.pack(update, self.bases[name])[0])
            if self.config.mode != "leader":
                self.bases[name] = update.weights
        return update

    def _gossip(self, name, sound):
        mixing = self.graph.mixing(name)
        skip = self.outcomes[name].skip if self.outcomes else ()
        heard = {peer: sound[peer] for peer in mixing if peer in sound and peer not in skip}
        self.fetched += len(heard.keys() - {name})
        if name not in self.updates:
            heard[name] = Update(name, self.site(name).weights, 0)
        updates = (replace(heard[peer], mixing=mixing[peer]) for peer in sorted(heard))
        return self.learners[name].combine(self.round, updates)

    def run(self):
        while self.round < self.config.rounds:
            self.step()
        return self

    def restart(self):
        """Replace every learner by a new one that has only a snapshot to go on."""
        for name, learner in self.learners.items():
            self.learners[name] = self._learner(name)
            self.learners[name].restore(learner.snapshot())
        return self

    def mean(self, metric="accuracy"):
        """Over the honest nodes, on their test data."""
        return fmean(self.scores[name][metric] for name in self.honest)
