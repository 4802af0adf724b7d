from covey.node.config.file import load_config
from covey.node.daemon.protocol_setup import plan_for
from covey.node.storage.signed_roster import SignedRoster
from covey.topology.graph import Graph
from covey.topology.roster import ERAS_KEPT, Era, Member
from support.logged_runs import LoggedRun


def test_a_plan_says_from_which_round_an_added_node_is_in_the_graph(tmp_path):
    run = LoggedRun.make(tmp_path / "run", "ab")
    roster, config = run.roster().roster, load_config(None, {})

    def change(names, round):
        members = tuple(Member(name, roster.members[0].key) for name in names)
        return roster.amended(Era.of(Graph.full(tuple(names)), "full", round), members)

    def first_rounds():
        signed = SignedRoster.sign(roster, run.operator_key())
        return [plan_for(config, signed, name).first_round for name in roster.names]

    roster = change("abc", 5)
    roster = change("acd", 7)
    roster = change("acdb", 9)
    assert first_rounds() == [1, 5, 7, 9]
    for round in range(10, 10 + ERAS_KEPT):
        roster = change("acdb", round)
    assert first_rounds()[:3] == [1, 10, 10]
