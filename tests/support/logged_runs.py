"""Run folders whose logs are written by hand, for tests of what reads them."""

import json

from covey.node.config.file import load_config
from covey.node.control.create_run import create_run, local_members
from covey.node.storage.run_folder import RunFolder
from covey.topology.load import load_graph


class LoggedRun(RunFolder):
    @classmethod
    def make(cls, path, names="abc", **settings):
        config, run = load_config(None, {"method": "fedavg", "mode": "gossip", "rounds": 3} | settings), cls(path)
        create_run(run, config, load_graph(config.topology, list(names), 0), *local_members(config, list(names)))
        return run

    def log(self, name, event, time=0.0, **fields):
        self.node(name).path.mkdir(exist_ok=True)
        with self.node(name).events.open("a") as file:
            print(json.dumps({"event": event, "time": time, **fields}), file=file)

    def play(self, name, rounds, fields=lambda round: {}, state="finished", faulty=False):
        """One life of a daemon. With no `state` it is killed. `fields` gives what is special about a round."""
        rounds = list(rounds)
        self.log(name, "start", min(rounds, default=1) - 1, faulty=faulty, samples={"train": 70, "test": 20})
        for round in rounds:
            usual = {"round": round, "leader": None, "used": {}, "judgements": {}, "bytes_sent": 1000}
            usual |= {"metrics": {"accuracy": round / 10}, "training": {"loss": 1 / round}, "seconds": {"train": 0.25}}
            self.log(name, "round", round, **usual | fields(round))
        if state:
            self.log(name, "exit", max(rounds, default=0), state=state)
        return self
