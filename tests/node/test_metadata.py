from dataclasses import replace

import pytest
import torch

from covey.methods.base import Method
from covey.node.learning.metadata import MAX_NOTES, UnsendableError
from covey.protocol.transfer import MAX_ATTACHMENT
from support import toys
from support.federation import Federation

CARRIER = """
from dataclasses import replace
import torch
from covey.methods.base import Method

class Carrier(Method):
    modes = ("leader",)

    def train(self, site):
        seen = {"carried": len(site.carried.get("text", "")), "feedback": len(site.feedback.get("text", ""))}
        seen["tensor"] = site.carried.get("tensor", torch.zeros(1)).min()
        return super().train(site) | seen | {f"a note with a long name, {n}": n for n in range(40_000)}

    def combine(self, site, updates):
        updates = list(updates)
        step = updates[-1].notes["a note with a long name, 39999"]
        text = site.carried.get("text", "") + "y" * int(step) * 30
        feedback = {update.name: {"text": "x" * 1_100_000} for update in updates}
        carried = {"text": text, "tensor": site.carried.get("tensor", torch.zeros(5_000_000)).add_(1)}
        return replace(super().combine(site, updates), carried=carried, feedback=feedback)
"""


def test_megabytes_beside_the_model_outlast_a_change_of_leader_and_a_resume(workplace):
    (workplace.folder / "carrier.py").write_text(CARRIER)
    workplace.toy("--method carrier.py:Carrier --nodes 2 --rounds 2 --set leader.rotate_every=1").wait(0)
    workplace.start("resume run --rounds 3").wait(0)
    for node in range(2):
        events = workplace.events(node)
        assert [event["training"]["carried"] for event in events] == [n * 39_999 * 30 for n in range(3)]
        assert [event["training"]["tensor"] for event in events] == [0, 1, 2]
        assert [event["training"]["feedback"] for event in events] == [0, 1_100_000, 1_100_000]
        assert len({event["leader"] for event in events}) == 2


def step_with(monkeypatch, notes=None, **outcome):
    combine = Method.combine
    monkeypatch.setattr(Method, "combine", lambda *given: replace(combine(*given), **outcome))
    monkeypatch.setattr(Method, "train", lambda *_: notes)
    Federation(task=f"{toys.__file__}:Blobs", method="fedavg", mode="leader", nodes=2).step()


@pytest.mark.parametrize(
    ("outcome", "message"),
    [
        ({"carried": {"a": torch.ones(2).numpy()}}, "carried is not JSON .*ndarray"),
        ({"carried": {"a": torch.ones(2, device="meta")}}, "carried is not JSON .*meta tensor"),
        ({"carried": [1]}, "carried is a list"),
        ({"feedback": {"1": {"a": {1, 2}}}}, "feedback for node 1 is not JSON"),
        ({"feedback": {"1": 0.5}}, "feedback for node 1 is a float"),
        ({"judgements": {"1": {"a": torch.ones(2)}}}, "judgements are not JSON"),
    ],
)
def test_an_outcome_that_cannot_be_sent_is_explained(monkeypatch, outcome, message):
    with pytest.raises(UnsendableError, match=message):
        step_with(monkeypatch, {}, **outcome)


@pytest.mark.parametrize(
    ("notes", "message"),
    [
        (None, "returned NoneType"),
        ({"losses": [1.0, 2.0]}, "a list as 'losses'"),
        (dict.fromkeys(range(MAX_NOTES + 1), 0), "the limit is 100,000"),
        ({"x" * MAX_ATTACHMENT: 0}, "the limit is 16 MiB"),
    ],
)
def test_notes_that_cannot_be_sent_are_explained(monkeypatch, notes, message):
    with pytest.raises(UnsendableError, match=message):
        step_with(monkeypatch, notes)


@pytest.mark.parametrize("rounds", [2, 5], ids=["in the last round", "earlier"])
def test_an_outcome_that_cannot_be_sent_ends_the_run_under_its_first_leader(workplace, rounds):
    (workplace.folder / "careless.py").write_text(
        "from dataclasses import replace\n"
        "from covey.methods.base import Method\n"
        "class Careless(Method):\n"
        "    def combine(self, site, updates):\n"
        "        return replace(super().combine(site, updates), carried={'a': {1}} if site.round == 2 else {})\n"
    )
    command = workplace.toy(f"--method careless.py:Careless --mode leader --nodes 3 --rounds {rounds}").wait(1)
    assert (command.out + command.err).count("carried is not JSON") == 1
    for node in range(3):
        assert len(workplace.events(node, "leader")) == 1
        assert "carried is not JSON" in workplace.events(node, "exit")[0]["reason"]
