"""What the ending says of nodes that were away, late or cut off, from logs that are written by hand."""

import pytest

from covey.evaluation.attendance import Attendance
from covey.evaluation.curves import NodeLog
from covey.evaluation.summary import describe, exit_status, summarise
from covey.evaluation.tally import tally
from covey.protocol.reasons import Cause
from support.clusters import init
from support.logged_runs import LoggedRun

ROUNDS = range(1, 11)
UNTRAINED = {"training": {}, "seconds": {"train": 0.0}}


def play(run, name, rounds, untrained=(), unheard=(), used="", before=()):
    """One life of a node. Outside leader mode, a round without training is one of catching up."""
    leader = "a" if run.config().mode == "leader" else None
    run.log(name, "start", samples={"train": 70, "test": 20})
    for event, fields in before:
        run.log(name, event, **fields)
    for round in rounds:
        if round in untrained and not leader:
            run.log(name, "catch-up", round=round)
        event = {"round": round, "leader": leader, "used": dict.fromkeys(used, 0.5), "judgements": {}}
        event |= {"metrics": {"accuracy": 0.9}, "alone": "unheard" if round in unheard else None}
        run.log(
            name, "round", **event, **UNTRAINED if round in untrained else {"training": {"steps": 1}, "seconds": {}}
        )
    run.log(name, "exit", state="finished")


def with_two_finished(tmp_path, mode="gossip", late=(), used="ab", **settings):
    run = LoggedRun.make(tmp_path / "run", rounds=10, mode=mode, **settings)
    play(run, "a", ROUNDS, used=used, before=[("straggler", {"peer": "c", "round": round}) for round in late])
    play(run, "b", ROUNDS, used=used * (mode != "leader"))
    return run


def ending(run):
    summary = summarise(run)
    kinds = [warning["kind"] for warning in summary["warnings"]]
    return exit_status(summary, False), summary["nodes"]["c"]["missed_rounds"], kinds


@pytest.mark.parametrize("mode", ["gossip", "async", "leader"])
def test_a_node_that_only_took_the_last_model_missed_every_round(tmp_path, mode):
    run = with_two_finished(tmp_path, mode)
    run.play("c", (), state=None)
    assert describe(run, summarise(run)).endswith(f"covey resume {run.path} --rounds 20")
    play(run, "c", [10], untrained=[10])
    assert ending(run) == (3, 10, ["absent", "missed"])
    said = describe(run, summarise(run))
    assert "its data reached no model" in said and "the other nodes have finished" in said and "--rounds 20" in said


@pytest.mark.parametrize("mode", ["gossip", "leader"])
@pytest.mark.parametrize(
    ("back_in", "unheard", "expected"),
    [
        (5, (), (0, 3, ["missed"])),
        (7, (), (0, 5, ["missed"])),
        (8, (), (3, 6, ["absent", "missed"])),
        (5, (5, 6, 7), (0, 3, ["missed"])),
        (5, (6, 7, 8), (3, 3, ["absent", "missed"])),
    ],
)
def test_rounds_missed_and_unheard_fail_a_node_once_they_are_most(tmp_path, mode, back_in, unheard, expected):
    run = with_two_finished(tmp_path, mode, used="abc")
    play(run, "c", [1, 2, *range(back_in, 11)], untrained=[back_in], unheard=unheard)
    assert ending(run) == expected


def test_a_round_that_was_trained_before_a_crash_is_not_missed_by_catching_up_in_it(tmp_path):
    run = with_two_finished(tmp_path, used="abc")
    run.play("c", range(1, 6), state=None)
    play(run, "c", range(5, 11), untrained=[5])
    assert ending(run) == (0, 0, [])


@pytest.mark.parametrize("untrained", [ROUNDS, range(1, 10)])
def test_a_node_that_is_not_sampled_has_missed_nothing(tmp_path, untrained):
    run = with_two_finished(tmp_path, "leader", **{"leader.count": 2})
    play(run, "c", ROUNDS, untrained=untrained)
    assert ending(run) == (0, 0, [])


def test_an_added_node_is_judged_from_the_round_in_which_it_came_in(tmp_path):
    run = with_two_finished(tmp_path, used="abc")
    play(run, "c", [8, 9, 10], untrained=[8])
    tallies = {name: tally(name, NodeLog.read(run, name)) for name in "abc"}
    for founders, kinds in [("ab", ["missed"]), ("abc", ["absent", "missed"])]:
        assert [each["kind"] for each in Attendance(run.config(), tallies, founders).warnings(False)] == kinds


@pytest.mark.parametrize("mode", ["gossip", "leader"])
@pytest.mark.parametrize(
    ("late", "used", "expected"),
    [(ROUNDS, "ab", (3, 0, ["late", "absent"])), ((3, 4), "abc", (0, 0, [])), ((3, 4), "ab", (0, 0, []))],
    ids=["always", "seldom", "seldom, and otherwise declined"],
)
def test_a_model_that_is_late_for_the_deadline_is_named(tmp_path, mode, late, used, expected):
    run = with_two_finished(tmp_path, mode, late, used)
    play(run, "c", ROUNDS)
    assert ending(run) == expected
    assert ("the model of 'c' counted in no round" in describe(run, summarise(run))) == (late == ROUNDS)


@pytest.mark.parametrize(
    ("cause", "unheard", "kinds"),
    [(Cause.SILENT, (9, 10), ["unheard"]), (Cause.SILENT, (9,), []), (Cause.FINISHED, (9, 10), [])],
    ids=["for good", "for a while", "as they finished"],
)
def test_a_site_whose_node_ends_cut_off_is_told_so(tmp_path, cause, unheard, kinds):
    run = LoggedRun.make(tmp_path / "run", rounds=10)
    play(run, "c", ROUNDS, unheard=unheard, before=[("alone", {"round": 9, "causes": {"a": cause}})])
    assert ending(run)[2] == [*kinds, "unfinished"]


def test_a_run_by_hand_is_told_to_add_rounds_once_a_node_has_finished_and_is_no_failure_while_unknown(workplace):
    run = LoggedRun(init(workplace, 2).path)
    run.play("0", (1, 2), state=None)
    assert exit_status(summarise(run), False) == 3
    assert "the log of '0' breaks off after round 2" in describe(run, summarise(run))
    run.play("0", (3, 4)).play("1", (), state="failed")
    assert describe(run, summarise(run)).endswith("covey node FOLDER --rounds 8, at each site")
    run.play("0", range(5, 9))
    play(run, "1", range(4, 9), untrained=[4])
    summary = summarise(run)  # the sites have raised the total, which this folder's config does not know
    assert (summary["rounds"], exit_status(summary, False)) == (8, 0)


def test_a_longer_deadline_is_not_advised_for_a_node_that_is_stuck(tmp_path):
    run = with_two_finished(tmp_path, late=ROUNDS)
    play(run, "c", [1], before=[("stuck", {"round": 2})])
    assert ending(run) == (3, 0, ["unfinished"])
