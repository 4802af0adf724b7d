import pytest

from covey.methods.base import Method, Outcome
from covey.node.learning.worker import Worker
from covey.node.storage.keys import SecretKey
from covey.protocol.effects import Adopt, Blob
from covey.protocol.messages import Offer
from support.federation import Federation
from support.processes import TOY
from support.toys import toy


@pytest.mark.parametrize(
    "metadata",
    [
        {"carried": 5},
        {"carried": "{"},
        {"carried": "7"},
        {"counted": []},
        {"alone": {"0": "perhaps"}},
        {"feedback": 3},
        {"feedback": {"0": b"x" * 60}},
    ],
)
def test_an_outcome_with_malformed_metadata_is_dropped_and_the_node_keeps_its_model(metadata):
    learner = Federation(task=f"{TOY}:Gated", method="fedavg", mode="leader", nodes=2).learners["0"]
    start, drops = learner.site.start, []
    worker = Worker(learner, SecretKey(), lambda: None, lambda *drop: drops.append(drop))
    adopted = worker.adopt(Adopt(Blob(Offer(1, 1, start.layout.size), start.clone().buffer, metadata), 7, "1"))
    assert drops == [("1", 1, "its metadata is malformed")]
    assert learner.site.weights is start and adopted.event["alone"] == "unheard"


def alone(federation):
    return [event["alone"] for event in federation.events.values()]


@pytest.mark.parametrize("mode", ["gossip", "async", "leader"])
def test_a_round_says_whether_another_nodes_model_counted(mode):
    federation = toy("fedavg", nodes=3, mode=mode)
    assert alone(federation.step()) == [None, None, None]
    assert alone(federation.step(arriving="1")) == [None, "unheard", None]
    assert alone(federation.step(arriving="")) == ["unheard"] * 3
    assert alone(federation.step()) == [None, None, None]


@pytest.mark.parametrize("mode", ["gossip", "leader"])
def test_a_model_that_fails_the_checks_is_no_company(mode):
    federation = toy("fedavg", nodes=2, mode=mode, attack="nan:0.5")
    events = federation.step().events
    assert {name: event["alone"] for name, event in events.items() if event["alone"]} == {
        federation.honest[0]: "unheard"
    }


@pytest.mark.parametrize(("method", "mode"), [("local", "async"), ("local", "leader"), ("krum", "leader")])
def test_a_method_that_leaves_out_every_model_has_declined_them(method, mode):
    assert alone(toy(method, nodes=2, mode=mode).step()) == ["declined"] * 2


def test_a_neighbour_that_the_method_does_not_fetch_is_declined_also_after_a_restart():
    federation = toy("trust", {"patience": 1, "radius": 1e-6}, nodes=2)
    assert alone(federation.step()) == ["declined"] * 2
    federation.restart()
    assert alone(federation.step(arriving="")) == ["declined"] * 2


def test_the_only_node_that_a_leader_samples_is_alone_by_choice():
    federation = toy("fedavg", nodes=3, mode="leader", leader={"count": 1})
    assert alone(federation.step(arriving="2")) == [None, None, "declined"]


def test_a_round_short_of_its_quorum_leaves_every_node_unheard():
    federation = toy("fedavg", nodes=3, mode="leader", leader={"quorum": 3})
    assert alone(federation.step(arriving="01")) == ["unheard"] * 3


@pytest.mark.parametrize(("weights", "changed"), [("weights", True), ("start", None)])
def test_a_round_without_shares_says_whether_it_changed_the_model(monkeypatch, weights, changed):
    monkeypatch.setattr(Method, "combine", lambda _, site, updates: Outcome(getattr(site, weights).clone(), {}))
    assert toy("fedavg", nodes=2).step().events["0"].get("changed") is changed
