import pytest

from covey.protocol.election import Election
from support.fault_schedules import run_schedule


@pytest.mark.parametrize("first", range(0, 500, 100))
def test_seeded_faults_break_no_invariant(first):
    for seed in range(first, first + 100):
        try:
            run_schedule(seed)
        except AssertionError as error:
            pytest.fail(f"seed {seed}: {error}")


def test_a_follower_does_not_keep_asking_for_an_outcome_that_is_gone():
    run_schedule(4051)  # doubled messages would make such asking grow without bound


def test_finished_nodes_that_are_resumed_stay_for_one_that_is_no_neighbour_in_the_last_round():
    run_schedule(11584)


def take_half_for_a_majority(monkeypatch):
    def is_majority(self, counts, myself=True):
        agreed = sum(myself if name == self._name else counts(self._peers[name]) for name in self.voters)
        return 2 * agreed >= len(self.voters)

    monkeypatch.setattr(Election, "is_majority", is_majority)


def vote_for_stale_candidates(monkeypatch):
    monkeypatch.setattr(Election, "_may_support", lambda self, peer, ballot: peer.name in self.voters)


@pytest.mark.parametrize(
    ("plant", "symptom"),
    [
        (take_half_for_a_majority, "two leaders in a term"),
        (vote_for_stale_candidates, "conflicting final models"),
    ],
)
def test_a_planted_election_bug_is_caught(monkeypatch, plant, symptom):
    plant(monkeypatch)
    for seed in range(500):
        try:
            run_schedule(seed)
        except AssertionError as error:
            if symptom in str(error):
                return
    pytest.fail("no schedule showed the bug")
