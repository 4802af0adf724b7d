import pytest

from covey.node.keys import SecretKey
from covey.node.worker import Worker
from covey.protocol.effects import Adopt, Blob
from covey.protocol.messages import Offer
from support.federation import Federation
from support.processes import TOY


@pytest.mark.parametrize(
    "notes",
    [
        {"carried": 5},
        {"carried": "{"},
        {"carried": "7"},
        {"counted": []},
        {"feedback": 3},
        {"feedback": {"0": b"x" * 60}},
    ],
)
def test_an_outcome_with_malformed_notes_is_dropped_and_the_node_keeps_its_model(notes):
    learner = Federation(task=f"{TOY}:Gated", method="fedavg", mode="leader", nodes=2).learners["0"]
    start, drops = learner.site.start, []
    worker = Worker(learner, SecretKey(), lambda: None, lambda *drop: drops.append(drop))
    worker.adopt(Adopt(Blob(Offer(1, 1, start.layout.size), start.clone().buffer, notes), 7, "1"))
    assert drops == [("1", 1, "its notes are malformed")]
    assert learner.site.weights is start
