import json

import msgspec

from covey.node.storage.keys import SecretKey
from covey.node.storage.signed_roster import SignedRoster
from covey.topology.graph import Graph
from covey.topology.load import load_graph
from covey.topology.roster import Era, Member, Roster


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
    del stored["added"], stored["has_own_data"]
    file = {"format": 1, "signer": key.verifier, "signature": key.sign(json.dumps(stored).encode()), "roster": stored}
    (tmp_path / "roster.json").write_text(json.dumps(file))
    roster = SignedRoster.load(tmp_path / "roster.json").roster
    assert "".join(roster.everyone) == "".join(changed(roster, "mna").everyone) == "mnza"


def test_the_graphs_to_come_leave_out_those_that_have_passed():
    ring, full = load_graph("ring", list("abcd"), 0), Graph.full("abcd")
    roster = founded("abcd").amended(Era.of(ring, "ring", 5))
    assert [roster.graphs_from(round) for round in (4, 5)] == [[full, ring], [ring]]
