import numpy as np
import pytest

from covey.errors import InputError
from covey.tasks.classify.formats.arrays import Arrays
from covey.tasks.classify.options import ClassifyOptions
from covey.tasks.classify.pool import Pool
from covey.tasks.classify.splits import Split, partition

SPLITS = ["iid", "dirichlet:0.1", "dirichlet:1", "by:subject"]
ROWS = np.arange(6000)
LABELS, SUBJECTS = ROWS // 50 % 5, ROWS // 500


def partitioned(split, nodes=4, overlap=0, seed=0, **options):
    groups = {"subject": SUBJECTS}
    pool = Pool(
        "made", Arrays("made", ROWS), LABELS, list("abcde"), groups=groups, overlap=overlap, recordings=SUBJECTS
    )
    names = [str(number) for number in range(nodes)] if isinstance(nodes, int) else nodes
    return list(partition(pool, Split.parse(split), names, seed, ClassifyOptions(**options)).values())


@pytest.mark.parametrize("split", SPLITS)
def test_each_independent_row_is_in_one_part_of_one_node(split):
    nodes = partitioned(split)
    assert sorted(np.concatenate([part for rows in nodes for part in rows])) == list(ROWS)
    assert all(len(rows.train) == sum(map(len, rows)) * 7 // 10 for rows in nodes)


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("overlap", [1, 2])
def test_no_window_touches_another_part_at_any_node(split, overlap):
    parts = [np.concatenate(pieces) for pieces in zip(*partitioned(split, overlap=overlap), strict=True)]
    part_of = {row: number for number, rows in enumerate(parts) for row in rows}
    assert len(part_of) == sum(map(len, parts)) > 0.8 * len(ROWS)
    for row, part in part_of.items():
        later = [other for other in range(row + 1, row + overlap + 1) if other // 500 == row // 500]
        assert all(part_of.get(other, part) == part for other in later)
    assert [len(rows) / len(part_of) for rows in parts] == pytest.approx([0.7, 0.1, 0.2], abs=0.02)


def test_a_smaller_alpha_skews_the_classes_more():
    def commonest_share(split):
        return np.mean([np.bincount(LABELS[rows.train]).max() / len(rows.train) for rows in partitioned(split, 8)])

    assert commonest_share("dirichlet:0.1") > 0.6 > commonest_share("dirichlet:1") > 0.3 > commonest_share("iid")


def test_nodes_get_whole_groups_and_by_name_where_names_match():
    assert [set(SUBJECTS[np.concatenate(rows)]) for rows in partitioned("by:Subject", 5)][:3] == [
        {0, 5, 10},
        {1, 6, 11},
        {2, 7},
    ]
    names = [str(number) for number in reversed(range(12))]
    assert [str(SUBJECTS[rows.test[0]]) for rows in partitioned("by:subject", names)] == names
    assert [len(set(SUBJECTS[rows.train])) for rows in partitioned("by:subject", groups_per_node=1)] == [1] * 4


@pytest.mark.parametrize("overlap", [0, 1])
def test_samples_caps_the_three_parts_together(overlap):
    assert {tuple(map(len, rows)) for rows in partitioned("iid", overlap=overlap, samples=150)} == {(105, 15, 30)}
    assert tuple(map(len, partitioned("iid", overlap=overlap, samples=150, test_samples=200)[0])) == (105, 15, 200)


def test_the_seed_alone_decides_the_split():
    first, again, other = (list(partitioned("dirichlet:0.5", seed=seed)[0].test) for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize(
    ("split", "nodes", "message"),
    [
        ("dirichlet:0", 2, "ALPHA above 0"),
        ("dirichlet:nan", 2, "ALPHA above 0"),
        ("random", 2, "should be iid"),
        ("by:site", 2, "use by:subject"),
        ("by:subject", 13, "use --nodes 12"),
        ("dirichlet:0.001", 40, "too little data"),
    ],
)
def test_a_split_that_cannot_be_made_says_why(split, nodes, message):
    with pytest.raises(InputError, match=message):
        partitioned(split, nodes)
