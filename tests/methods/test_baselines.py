import pytest

from covey.methods.composition.filtering import distance
from covey.methods.sketchguard import Sketchguard
from support.toys import combine_points, toy

LINE = [(value, 0) for value in (0, 1, 2.5, 3, 100)]


def test_krum_keeps_the_most_central_model():
    outcome, point = combine_points("krum", LINE, {"faulty": 1})
    scores = [judgement["score"] for judgement in outcome.judgements.values()]
    assert scores == pytest.approx([7.25, 3.25, 2.5, 4.25, 18915.25])
    assert (point, outcome.used) == ([2.5, 0], {"2": 1})


@pytest.mark.parametrize(("keep", "mean"), [(2, 1.75), (0, 1.625)])
def test_multi_krum_averages_the_best(keep, mean):
    assert combine_points("krum", LINE, {"keep": keep})[1] == pytest.approx([mean, 0])


def test_krum_gives_a_tie_to_the_first_name():
    assert combine_points("krum", [(9, 0), (1, 0), (1, 0)])[0].used == {"1": 1}


def test_krum_with_too_few_models_keeps_its_own_and_says_why():
    outcome, point = combine_points("krum", LINE[1:], {"faulty": 1})
    assert point == [1, 0]
    assert outcome.judgements["1"]["reason"] == "Krum needs 5 models and has 4"


def test_krum_warns_of_a_run_that_is_too_small_for_it():
    assert "krum needs 3 nodes, and combines nothing with 2" in toy("krum", nodes=2).experiment.task.notices
    assert not toy("krum", nodes=3).experiment.task.notices


def test_trimmed_mean_drops_both_ends_of_each_coordinate():
    points = [(0, 50), (1, 4), (2, -50), (3, 2), (100, 0)]
    assert combine_points("trimmed-mean", points, {"share": 0.2})[1] == [2, 2]


def test_balance_accepts_within_a_radius_that_shrinks():
    outcome, point = combine_points("balance", [(3, 4), (9, 4), (3, 10.1)], round=16, rounds=30)
    assert outcome.judgements["1"]["radius"] == pytest.approx(6.065307)
    assert (point, outcome.used) == ([6, 4], {"0": 0.5, "1": 0.5})


def test_balance_does_not_fall_back_on_the_nearest():
    outcome, point = combine_points("balance", [(3, 4), (3e38, -3e38)])
    assert point == [3, 4]
    assert outcome.judgements["1"]["distance"] == pytest.approx(3e38 * 2**0.5)


def test_a_sketch_keeps_distances_roughly():
    federation = toy("sketchguard").step()
    site, (one, other) = federation.site("0"), (federation.updates[name].weights for name in "01")
    sketched = (Sketchguard().position(site, one) - Sketchguard().position(site, other)).norm()
    assert float(sketched) == pytest.approx(distance(one, other), rel=0.15)


def test_ubar_keeps_the_near_models_that_do_no_worse():
    # Every label is class 0, so a model is better the further its first logit leads.
    outcome, point = combine_points("ubar", [(1, 0), (2, 0), (0, 0), (9, 0), (-9, 0)], {"honest_share": 0.5})
    assert (point, outcome.used) == ([1.5, 0], {"0": 0.5, "1": 0.5})


def test_ubar_falls_back_on_the_best_of_the_nearest():
    assert list(combine_points("ubar", [(1, 0), (-1, 0), (0, 0)], {"honest_share": 1})[0].used) == ["0", "2"]


@pytest.mark.parametrize("method", ["fedmedian", "trimmed-mean", "krum", "balance", "sketchguard", "ubar"])
def test_each_defence_withstands_a_noisy_minority(method):
    assert toy(method, nodes=7, rounds=4, attack="noise:0.3").run().mean() > 0.8
