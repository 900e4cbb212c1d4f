from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.datasets.duplicates import duplicate_groups, shared_with_test
from pipeline.datasets.split import HASH_DTYPE, Samples, Split
from pipeline.datasets.splitting import draw_per_class, draw_test, fold_numbers, hold_out

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=80)
# (class, content): few contents, so that identical files are common, also across classes.
datasets = st.lists(st.tuples(st.integers(0, 3), st.integers(0, 40)), min_size=1, max_size=70)


def rows_of(pairs, prefix=""):
    return Samples(
        [f"{prefix}{n}" for n in range(len(pairs))],
        np.array([label for label, _ in pairs], dtype=np.int64),
        np.array([f"{content:032x}" for _, content in pairs], dtype=HASH_DTYPE),
    )


def distinct(classes, count):
    return [(label, label * 10_000 + n) for label in range(classes) for n in range(count)]


def split_of(train, val=(), test=()):
    parts = (rows_of(train, "train"), rows_of(val, "val"), rows_of(test, "test"))
    return Split("data", 1, Path(), tuple("abcd"), *parts, "given")


def contents(rows):
    return sorted(zip(rows.labels.tolist(), rows.hashes.tolist(), strict=True))


@seeded
@given(datasets, st.integers(1, 10))
def test_a_draw_divides_every_row_and_leaks_nothing(pairs, number):
    rows = rows_of(pairs)
    train, test = draw_test(rows, number)
    assert sorted([*train.paths, *test.paths]) == sorted(rows.paths)
    assert not set(train.hashes) & set(test.hashes)
    assert set(train.labels) == set(rows.labels)
    assert contents(draw_test(rows_of(pairs[::-1]), number)[1]) == contents(test)


def test_a_draw_tests_on_a_fifth_and_follows_its_number():
    rows = rows_of(distinct(3, 50))
    tests = [draw_test(rows, number)[1] for number in range(1, 11)]
    assert all(np.bincount(test.labels).tolist() == [10, 10, 10] for test in tests)
    assert len({tuple(test.paths) for test in tests}) == 10


@seeded
@given(st.integers(2, 60), st.integers(1, 8), st.integers(1, 10))
def test_each_new_picture_moves_at_most_one_old_one(count, added, number):
    before = set(draw_test(rows_of(distinct(1, count)), number)[1].paths)
    after = set(draw_test(rows_of(distinct(1, count + added)), number)[1].paths)
    assert sum(int(path) < count for path in before ^ after) <= added


@seeded
@given(datasets, st.floats(0.01, 0.9))
def test_holding_out_keeps_two_of_each_class_and_leaks_nothing(pairs, share):
    split = split_of(pairs)
    held = hold_out(split, share)
    assert sorted([*held.train.paths, *held.val.paths]) == sorted(split.train.paths)
    assert not set(held.train.hashes) & set(held.val.hashes)
    left = Counter(held.train.labels)
    assert all(left[label] >= min(2, n) for label, n in Counter(split.train.labels).items())


def test_holding_out_takes_its_share_once():
    split = split_of(distinct(2, 40))
    held = hold_out(split, 0.1)
    assert np.bincount(held.val.labels).tolist() == [4, 4]
    assert hold_out(held, 0.5) is held
    assert hold_out(split, 0) is split


@seeded
@given(datasets, st.integers(2, 6))
def test_identical_files_share_a_fold_in_any_row_order(pairs, folds):
    numbers = fold_numbers(rows_of(pairs), folds).tolist()
    assert set(numbers) <= set(range(folds))
    placed = {(content, fold) for (_, content), fold in zip(pairs, numbers, strict=True)}
    assert len(placed) == len({content for _, content in pairs})
    assert fold_numbers(rows_of(pairs[::-1]), folds).tolist() == numbers[::-1]


@seeded
@given(st.lists(st.integers(0, 5), min_size=1, max_size=60), st.integers(2, 6))
def test_folds_are_even_in_each_class_and_overall(labels, folds):
    rows = rows_of([(label, n) for n, label in enumerate(labels)])
    numbers = fold_numbers(rows, folds)
    for chosen in (numbers, *(numbers[rows.labels == label] for label in set(labels))):
        assert np.ptp(np.bincount(chosen, minlength=folds)) <= 1


def test_a_draw_by_count_is_exact_and_fixed_for_ever():
    train, test = draw_per_class(rows_of(distinct(2, 10)), 3, number=1)
    assert train.paths == ["6", "2", "7", "12", "17", "14"]
    assert np.bincount(test.labels).tolist() == [7, 7]


def grouped(rows, size):
    """Each run of `size` contents is one group of near-duplicates."""
    groups = [f"{int(content, 16) // size * size:032x}" for content in rows.hashes]
    return replace(rows, near_groups=np.array(groups, dtype=HASH_DTYPE))


@seeded
@given(datasets, st.integers(2, 5), st.integers(1, 10))
def test_no_split_hold_out_or_fold_separates_a_group(pairs, size, number):
    train, test = draw_test(grouped(rows_of(pairs), size), number)
    split = hold_out(replace(split_of([]), train=train, test=test), 0.2)
    places = [*fold_numbers(split.train, 3), *["val"] * len(split.val), *["test"] * len(test)]
    groups = split.all_rows.groups
    assert len(set(zip(groups, places, strict=True))) == len(set(groups))


def test_without_near_duplicates_the_split_and_folds_are_fixed_for_ever():
    for rows in (rows_of(distinct(2, 10)), grouped(rows_of(distinct(2, 10)), 1)):
        train, test = draw_test(rows, number=1)
        split = hold_out(replace(split_of([]), train=train, test=test), 0.1)
        assert (test.paths, split.val.paths) == (["3", "4", "11", "16"], ["5", "18"])
        assert fold_numbers(split.train, 3).tolist() == [2, 2, 0, 1, 0, 0, 1, 1, 1, 0, 2, 0, 2, 1]


def test_near_duplicates_are_told_from_identical_files():
    split = split_of([(0, 10), (0, 11), (1, 20)], test=[(0, 11), (1, 21), (1, 30)])
    split = split.with_parts({part: grouped(rows, 10) for part, rows in split.parts.items()})
    assert shared_with_test(split) == [("train1", "test0"), ("train2", "test1")]
    assert shared_with_test(split, identical_only=True) == [("train1", "test0")]
    assert [len(group) for group in duplicate_groups(split)] == [3, 2]
    identical = [("train", "train1", "a"), ("test", "test0", "a")]
    assert duplicate_groups(split, identical_only=True) == [identical]


def test_identical_files_are_reported():
    split = split_of([(0, 1), (0, 1), (1, 2)], [(1, 3)], [(1, 1), (1, 3), (1, 3), (0, 4)])
    assert shared_with_test(split) == [("train0", "test0"), ("val0", "test1"), ("val0", "test2")]
    assert duplicate_groups(split) == [
        [("train", "train0", "a"), ("train", "train1", "a"), ("test", "test0", "b")],
        [("val", "val0", "b"), ("test", "test1", "b"), ("test", "test2", "b")],
    ]
