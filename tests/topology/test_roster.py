import json

import msgspec
import pytest

from covey.node.storage.keys import SecretKey
from covey.node.storage.signed_roster import SignedRoster
from covey.topology.graph import Graph
from covey.topology.load import load_graph
from covey.topology.roster import ALLOCATED, DeploymentKind, Era, Member, Roster


def members(names):
    return tuple(Member(name, name) for name in names)


def founded(names):
    return Roster("run", 0, "", members(names), tuple(names), (Era.of(Graph.full(names), "full", 1),))


def changed(roster, *memberships):
    for names in memberships:
        roster = roster.amended(Era.of(Graph.full(names), "full", roster.version + 2), members(names))
    return roster


def test_a_node_keeps_its_index_whoever_joins_leaves_or_returns():
    roster = changed(founded("mn"), "mnz", "mnza", "mna", "na", "nab", "nabm", "nabmz")
    assert "".join(roster.everyone) == "mnzab"
    assert ["".join(roster.nodes_for(name)) for name in "mnzab"] == ["mn", "mn", "mnz", "mnza", "mnzab"]
    assert "".join(roster.nodes_for("c")) == "mnzabc"


def test_a_roster_of_format_1_gives_its_added_members_indices_that_last(tmp_path):
    stored, key = msgspec.to_builtins(changed(founded("mn"), "mnz", "mnza")), SecretKey()
    del stored["added"], stored["has_own_data"], stored["deployment"]
    file = {"format": 1, "signer": key.verifier, "signature": key.sign(json.dumps(stored).encode()), "roster": stored}
    (tmp_path / "roster.json").write_text(json.dumps(file))
    roster = SignedRoster.load(tmp_path / "roster.json").roster
    assert "".join(roster.everyone) == "".join(changed(roster, "mna").everyone) == "mnza"


@pytest.mark.parametrize(
    ("is_local", "member", "kind"),
    [
        (True, {}, DeploymentKind.LOCAL),
        (True, {"address": "127.0.0.1:7600"}, DeploymentKind.LOCAL),
        (False, {"address": "127.0.0.1:7600"}, DeploymentKind.BY_HAND),
        (False, {"address": "127.0.0.1:7600", "login": "127.0.0.1"}, DeploymentKind.SSH),
        (False, {"address": ALLOCATED}, DeploymentKind.SLURM),
    ],
)
def test_a_roster_of_format_1_gets_its_deployment_and_keeps_its_signature(is_local, member, kind):
    key, era = SecretKey(), {"first_round": 1, "source": "full", "names": ["a"], "edges": None}
    stored = {"run": "run", "version": 0, "operator": "", "members": [{"name": "a", "key": "a", **member}]}
    stored |= {"founders": ["a"], "eras": [era], "is_local": is_local, "members_since": 0}
    file = {"format": 1, "signer": key.verifier, "signature": key.sign(json.dumps(stored).encode()), "roster": stored}
    signed = SignedRoster.parse(json.dumps(file).encode())
    at_a_peer = SignedRoster.parse(signed.content, key.verifier)
    assert signed.roster.deployment == at_a_peer.roster.deployment == kind
    amended = SignedRoster.sign(changed(signed.roster, "ab"), key)
    assert SignedRoster.parse(amended.content, key.verifier).roster.deployment == kind


@pytest.mark.parametrize("kind", DeploymentKind)
def test_the_unsigned_format_number_cannot_change_the_deployment(kind):
    content = SignedRoster.sign(msgspec.structs.replace(founded("ab"), deployment=kind), SecretKey()).content
    assert (relabelled := content.replace(b'"format":2', b'"format":1')) != content
    assert SignedRoster.parse(relabelled).roster.deployment == kind


def test_the_graphs_to_come_leave_out_those_that_have_passed():
    ring, full = load_graph("ring", list("abcd"), 0), Graph.full("abcd")
    roster = founded("abcd").amended(Era.of(ring, "ring", 5))
    assert [roster.graphs_from(round) for round in (4, 5)] == [[full, ring], [ring]]
