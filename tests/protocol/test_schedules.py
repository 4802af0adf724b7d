import pytest

from covey.protocol.election import Election
from covey.protocol.transfer import Transfers
from support.fault_schedules import run_schedule


@pytest.mark.parametrize(
    ("first", "compress"), [(0, None), (100, None), (200, None), (300, "models"), (400, "changes"), (500, "changes")]
)
def test_seeded_faults_break_no_invariant(first, compress):
    for seed in range(first, first + 100):
        try:
            run_schedule(seed, compress)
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


def take_any_model_for_the_base(monkeypatch):
    monkeypatch.setattr(Transfers, "_base_for", lambda self, name, packing: next(iter(self.common_bases), None))


@pytest.mark.parametrize(
    ("plant", "compress", "symptom"),
    [
        (take_half_for_a_majority, None, "two leaders in a term"),
        (vote_for_stale_candidates, None, "conflicting final models"),
        (take_any_model_for_the_base, "changes", "applied to another base"),
    ],
)
def test_a_planted_bug_is_caught(monkeypatch, plant, compress, symptom):
    plant(monkeypatch)
    for seed in range(500):
        try:
            run_schedule(seed, compress)
        except AssertionError as error:
            if symptom in str(error):
                return
    pytest.fail("no schedule showed the bug")
