"""Intervals, tests and thresholds: against scipy or a plain reference, and by simulation."""

from functools import reduce
from operator import add

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import f1_score

from snugfit.jobs.report.learning_curve import learning_curve
from snugfit.jobs.report.verdict import more_labels
from snugfit.tasks.metrics import binomial, coverage, uncertainty
from snugfit.tasks.metrics.off_topic import Topic, least_logit, logit_tally
from snugfit.tasks.metrics.row_scores import GROUPS, RowScores


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def _few_resamples(monkeypatch):
    monkeypatch.setattr(uncertainty, "_BLOCKS", 2)


@given(st.integers(1, 10**6), st.floats(0, 1), st.floats(0, 1))
def test_the_binomial_distribution_is_scipys(rows, place, share):
    count, share = round(place * rows), round(share, 9)
    expected = stats.binom.cdf(count, rows, share)
    assert binomial.at_most(count, rows, share) == pytest.approx(expected, abs=1e-7)


@pytest.mark.parametrize(("right", "rows"), [(0, 1), (0, 40), (40, 40), (37, 40), (2861, 3080)])
def test_an_accuracy_has_the_exact_interval_and_test(right, rows):
    exact = stats.binomtest(right, rows)
    scores = RowScores.of("accuracy", np.arange(rows) < right, is_count=True)
    assert uncertainty.interval(scores) == pytest.approx(list(exact.proportion_ci()), abs=1e-9)
    assert binomial.sign_test(right, rows - right) == pytest.approx(exact.pvalue)
    assert binomial.sign_test(0, 0) == 1


@pytest.mark.parametrize("size", [7, 1000, 1500, 5000])
def test_groups_are_bounded_and_do_not_depend_on_the_chunks(size):
    values = np.arange(5000) % 11
    total = reduce(add, (RowScores.of("f1", values[n : n + size]) for n in range(0, 5000, size)))
    assert (total.rows, len(total.groups)) == (5000, GROUPS)
    assert total.value == pytest.approx(values.mean())
    np.testing.assert_array_equal(total.groups, RowScores.of("f1", values).groups)


def test_the_bootstrap_and_the_permutation_test_are_scipys(rng):
    ours = rng.exponential(size=80)
    theirs = ours + rng.normal(0.08, 0.5, 80)
    one, other = RowScores.of("loss", ours), RowScores.of("loss", theirs)
    # Both sides draw 4,000 resamples or more, whose own noise is about a twentieth of the width.
    expected = stats.bootstrap([ours], np.mean, rng=rng).confidence_interval
    assert uncertainty.interval(one) == pytest.approx(list(expected), abs=0.03)
    expected = stats.bootstrap([ours - theirs], np.mean, rng=rng).confidence_interval
    assert uncertainty.difference_interval(one, other) == pytest.approx(list(expected), abs=0.015)
    test = stats.permutation_test([ours - theirs], np.mean, permutation_type="samples", rng=rng)
    assert uncertainty.permutation_test(one, other) == pytest.approx(test.pvalue, abs=0.03)
    assert uncertainty.permutation_test(one, one) == 1
    assert uncertainty.interval(one) == uncertainty.interval(one)


def macro(true, given, labels):
    return RowScores.of("macro_f1", 2 * (true & given), 1 * true + given, labels=labels)


def test_macro_f1_is_scikit_learns_whatever_the_order_of_the_labels(rng):
    true = rng.random((60, 3)) < 0.3
    given = true ^ (rng.random((60, 3)) < 0.2)
    one, other = (
        macro(true, given, tuple("abc")),
        macro(true[:, ::-1], given[:, ::-1], tuple("cba")),
    )
    assert one.value == pytest.approx(f1_score(true, given, average="macro"))
    assert uncertainty.difference_interval(one, other) == [0, 0]


def test_a_few_perfect_rows_leave_room_for_doubt():
    assert uncertainty.interval(RowScores.of("f1", np.ones(20))) == pytest.approx([0.832, 1], 1e-3)


def several_labels(rng, rows):
    true = rng.random((rows, 4)) < [0.1, 0.2, 0.3, 0.5]
    return macro(true, true ^ (rng.random((rows, 4)) < 0.1), tuple("abcd"))


def entities(rng, rows):
    """A sentence's entities are right or wrong together, so they are no independent draws."""
    counts = rng.poisson(1.5, rows)
    return RowScores.of("f1", 2 * counts * (rng.random(rows) < 0.8), 2 * counts)


SIMULATED = {
    "mean": lambda rng, rows: RowScores.of("ndcg_10", rng.beta(2, 0.5, rows)),
    "squared error": lambda rng, rows: RowScores.of("loss", rng.normal(size=rows) ** 2),
    "entities": entities,
    "several labels": several_labels,
}


@pytest.mark.usefixtures("_few_resamples")
@pytest.mark.parametrize("kind", SIMULATED)
def test_an_interval_holds_the_true_score_95_times_in_100(kind, rng):
    truth = SIMULATED[kind](rng, 200_000).value
    intervals = [uncertainty.interval(SIMULATED[kind](rng, 100)) for _ in range(300)]
    assert 0.91 <= np.mean([low <= truth <= high for low, high in intervals]) <= 0.985


@pytest.mark.usefixtures("_few_resamples")
def test_equal_models_differ_significantly_5_times_in_100(rng):
    def p_value():
        hardness = rng.random(60)
        sides = (RowScores.of("f1", hardness * rng.random(60)) for _ in range(2))
        return uncertainty.permutation_test(*sides)

    assert 0.02 <= np.mean([p_value() < 0.05 for _ in range(400)]) <= 0.08


def validated(rng, rows):
    scores = rng.beta(4, 0.4, rows)
    return scores, rng.random(rows) < scores


def test_each_threshold_counts_the_rows_at_or_above_it(rng):
    scores, right = validated(rng, 300)
    found = coverage.Coverage.of(coverage.tally(scores, right))
    assert found.thresholds[0] == (0, 300, right.sum())
    for score, *counts in found.thresholds:
        assert counts == [(scores >= score).sum(), right[scores >= score].sum()]
    most = found.highest_accuracy()
    assert found.reaching(most - 1e-6)
    assert not found.reaching(most + 1e-6)


@pytest.mark.parametrize(("rows", "accuracy"), [(40, 0.9), (500, 0.98), (2000, 0.98)])
def test_a_threshold_seldom_promises_too_much(rows, accuracy, rng):
    population = np.sort(validated(rng, 50_000)[0])
    chosen = (
        coverage.Coverage.of(coverage.tally(*validated(rng, rows))).reaching(accuracy)
        for _ in range(100)
    )
    true = np.array([population[population >= x.score].mean() for x in chosen if x])
    assert len(true) > 75
    assert np.mean(true < accuracy) < 0.2
    assert np.mean(1 - true > 1.5 * (1 - accuracy)) < 0.03


def test_too_few_rows_promise_nothing():
    def perfect(rows):
        return coverage.Coverage.of(coverage.tally(np.ones(rows), np.ones(rows, bool)))

    assert coverage.rows_needed(0.98) == 114
    assert perfect(114).reaching(0.98)
    assert not perfect(113).reaching(0.98)


def test_the_topics_limit_is_a_distance_to_the_other_rows(rng):
    vectors = rng.normal(1, 1, (20, 30))
    units = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    ridge, distances = 0.3 * 20 * units.var(0).mean() * np.eye(30), []
    for n in range(20):
        others = np.delete(units, n, 0)
        gap, scatter = units[n] - others.mean(0), 18 * np.cov(others.T)
        distances.append(gap @ np.linalg.solve(scatter + ridge, gap))
    assert Topic.fit(0, vectors).limit == pytest.approx(max(distances), 1e-5)


@pytest.mark.parametrize("rows", [48, 1000])
def test_few_usual_texts_are_off_topic_and_all_others(rows, rng):
    centre, spread = rng.normal(size=(2, 64))
    topics = [Topic.fit(0, centre + spread * rng.normal(size=(rows, 64))) for _ in range(10)]
    usual, others = (x + spread * rng.normal(size=(500, 64)) for x in (centre, -centre))
    assert 0.005 < np.mean([topic.distances(usual) > topic.limit for topic in topics]) < 0.05
    assert (topics[0].distances(others) > topics[0].limit).all()


def test_a_text_that_fits_no_class_is_off_topic(rng):
    logits, vectors = rng.normal(size=(2, 1000, 20))
    topic = Topic.fit(0, vectors, least_logit(logit_tally(logits)))
    assert 0.015 < np.mean(logits.max(1) - logits.mean(1) < topic.least_logit) <= 0.02
    assert topic.excludes(logits, vectors).mean() < 0.05
    assert topic.excludes(logits / 10 - 3, vectors).all()
    assert least_logit(logit_tally(logits[:40])) == 0


@pytest.mark.parametrize(
    ("gap", "rows", "answer"),
    [(0.22, 600, "Probably"), (3, 600, "No sign"), (0.22, 5000, "Not kn")],
)
def test_more_labels_help_while_the_curve_rises(gap, rows, answer, rng):
    classes = np.arange(600) % 10
    features = gap * rng.normal(size=(10, 100))[classes] + rng.normal(size=(600, 100))
    curve = learning_curve(features.astype(np.float32), classes)
    assert [size for size, _ in curve["points"]] == [120, 240, 480]
    assert more_labels(curve, rows)["answer"].startswith(answer)
    assert learning_curve(features[:30], classes[:30]) is None


@pytest.mark.parametrize("after", [0.9, 0.96])
def test_a_rise_that_does_not_count_is_explained(after):
    curve = {"points": [[21, 0.9], [43, after]], "p_value": 0.5, "rows": 54}
    assert ("may be noise" in more_labels(curve, 54)["answer"]) == (after > 0.9)
