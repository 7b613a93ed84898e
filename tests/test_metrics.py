"""Each task's scores against the libraries that define them, however the rows are cut up."""

import functools

import made_up
import numpy as np
import pytest
import sacrebleu
from hypothesis import given
from hypothesis import strategies as st
from rouge_score.rouge_scorer import RougeScorer
from scipy import stats
from seqeval import metrics as seqeval
from sklearn import metrics
from sklearn.utils.class_weight import compute_class_weight

from snugfit.core.examples import Ragged
from snugfit.data.schema.rows import Row
from snugfit.data.tokens.tokenizer import Tokenizer
from snugfit.tasks.metrics.answer_scores import score_answer
from snugfit.tasks.metrics.text_scores import text_metric_state, text_metrics
from snugfit.tasks.supervised import regress
from snugfit.tasks.supervised.classify import Classify, balanced_weights
from snugfit.tasks.supervised.multilabel import Multilabel
from snugfit.tasks.supervised.regress import Regress
from snugfit.tasks.supervised.tag import Tag
from snugfit.tasks.task import merged

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
SEEDS, ROWS = st.integers(0, 999), st.integers(1, 40)


@functools.cache
def tokenizer():
    return Tokenizer(made_up.tokenizer("wordpiece"), 50)


def state_of(task, labels, outputs):
    """In chunks of seven rows."""
    rows, total = made_up.labelled(labels), {}
    for at in range(0, len(rows), 7):
        run = made_up.giving(outputs[at : at + 7])
        total = merged(total, task.metric_state(rows[at : at + 7], tokenizer(), run))
    return total


@given(size=st.integers(2, 5), rows=ROWS, seed=SEEDS)
def test_classes_score_as_in_scikit_learn(size, rows, seed):
    rng = np.random.default_rng(seed)
    true, chances = rng.integers(0, size, rows), rng.dirichlet(np.ones(size), rows)
    predicted = chances.argmax(1)
    expected = {
        "loss": metrics.log_loss(true, chances, labels=range(size)),
        "accuracy": metrics.accuracy_score(true, predicted),
        "macro_f1": metrics.f1_score(true, predicted, average="macro"),
        "matthews": metrics.matthews_corrcoef(true, predicted),
    }
    if size == 2:
        expected["f1"] = metrics.f1_score(true, predicted)
    task = Classify(tuple("abcde"[:size]))
    found = state_of(task, ["abcde"[index] for index in true], np.log(chances))
    assert task.metrics(found) == pytest.approx(expected)


def test_balanced_weights_equal_scikit_learns():
    expected = compute_class_weight("balanced", classes=np.arange(3), y=[0] * 90 + [1] * 9 + [2])
    assert balanced_weights([90, 9, 1]) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("true", "predicted", "verdict"),
    [
        ("aab", [1, 1, 1], 'predicts "b" for every row'),
        ("aab", [0, 1, 1], 'always answering "a"'),
        ("aab", [0, 0, 1], None),
        ("aaa", [0, 0, 0], None),
    ],
)
def test_a_useless_classifier_is_recognised(true, predicted, verdict):
    task = Classify(("a", "b"))
    found = task.collapse(state_of(task, true, np.eye(2)[predicted]))
    assert found is None if verdict is None else verdict in found


def sets_of(flags):
    return [tuple(np.array(list("abc"))[row]) for row in flags]


@given(rows=ROWS, seed=SEEDS)
def test_sets_of_labels_score_as_in_scikit_learn(rows, seed):
    rng = np.random.default_rng(seed)
    true, chances = rng.random((rows, 3)) < 0.4, rng.random((rows, 3))
    task = Multilabel(tuple("abc"), (rng.integers(1, 100, 3) / 100).tolist())
    logits, predicted = np.log(chances / (1 - chances)), chances >= task.thresholds
    expected = {
        "loss": metrics.log_loss(true.ravel(), chances.ravel(), labels=[False, True]),
        "macro_f1": metrics.f1_score(true, predicted, average="macro", zero_division=np.nan),
        "f1": metrics.f1_score(true, predicted, average="micro"),
    }
    expected["macro_f1"] = np.nan_to_num(expected["macro_f1"])
    assert task.metrics(state_of(task, sets_of(true), logits)) == pytest.approx(expected)
    found = task.predict(made_up.labelled([None] * rows), tokenizer(), made_up.giving(logits))
    assert [tuple(sorted(each["labels"])) for each in found] == sets_of(predicted)


def test_each_common_label_gets_the_threshold_that_parts_its_rows():
    true = np.random.default_rng(0).random((200, 3)) < [0.5, 0.5, 0.02]
    chances = np.where(true, [0.145, 0.945, 0.145], [0.095, 0.895, 0.095])
    task = Multilabel(tuple("abc"))
    found = state_of(task, sets_of(true), np.log(chances / (1 - chances)))
    assert task.tuned(found).thresholds == [0.12, 0.92, 0.12]
    assert task.tuned(found).metrics(found)["macro_f1"] == 1
    assert "collapsed" in task.collapse(found)


@given(rows=st.integers(2, 40), seed=SEEDS)
def test_numbers_score_as_in_scipy(rows, seed):
    true, outputs = np.random.default_rng(seed).integers(0, 6, (2, rows)) / 2  # with ties
    task, predicted = Regress(("x",), mean=1e6, spread=3), 1e6 + 3 * outputs
    expected = {
        "loss": metrics.mean_squared_error(true + 1e6, predicted),
        "mae": metrics.mean_absolute_error(true + 1e6, predicted),
        "pearson": np.nan_to_num(stats.pearsonr(true, outputs)[0]),
        "spearman": np.nan_to_num(stats.spearmanr(true, outputs)[0]),
    }
    assert task.metrics(state_of(task, true + 1e6, outputs)) == pytest.approx(expected, abs=1e-8)


def test_correlations_of_very_many_rows_come_from_a_bounded_sample(monkeypatch):
    monkeypatch.setattr(regress, "_MOST_PAIRS", 300)
    true = np.arange(1000.0)
    outputs = true + np.random.default_rng(0).normal(0, 200, 1000)
    found = state_of(Regress(("x",)), true, outputs)
    assert len(found["pairs"].values) == 300
    expected = stats.spearmanr(true, outputs)[0]
    assert Regress(("x",)).metrics(found)["spearman"] == pytest.approx(expected, abs=0.05)


TAGS = ("O", *(f"{role}-{kind}" for role in "BIES" for kind in ("x", "y-z")))
SENTENCE = st.lists(st.tuples(st.sampled_from(TAGS), st.sampled_from(TAGS)), min_size=1, max_size=9)


@given(st.lists(SENTENCE, min_size=1, max_size=5))
def test_entities_score_as_in_seqeval(sentences):
    true, predicted = ([[pair[side] for pair in each] for each in sentences] for side in (0, 1))
    task, total = Tag(TAGS), {}
    for tags, guesses in zip(true, predicted, strict=True):
        words = ("a",) * len(tags)
        outputs = np.eye(len(TAGS))[[TAGS.index(tag) for tag in guesses]]
        row = Row((" ".join(words),), tags, 0, 0, words=words)
        total = merged(
            total, task.metric_state([row], tokenizer(), lambda _, x=outputs: Ragged(x, None))
        )
    found = task.metrics(total)
    for name in ("f1", "precision", "recall", "accuracy"):
        assert found[name] == pytest.approx(getattr(seqeval, f"{name}_score")(true, predicted))
    macro = np.nan_to_num(seqeval.f1_score(true, predicted, average="macro"))
    assert found["macro_f1"] == pytest.approx(macro)


@pytest.mark.parametrize(
    ("answer", "references", "may_abstain", "expected"),
    [
        ("The  Nile.", ["nile"], False, (1, 1)),
        ("U.S.", ["us"], False, (1, 1)),
        ("red red sea", ["the Red Sea", "ocean"], False, (0, 0.8)),
        ("another", ["other"], False, (0, 0)),
        ("", ["."], False, (1, 0)),
        ("", ["."], True, (1, 1)),
        ("", [".", "sea"], True, (0, 0)),
        ("", [], True, (1, 1)),
        ("sea", [], True, (0, 0)),
    ],
)
def test_answers_score_by_squads_rules(answer, references, may_abstain, expected):
    assert score_answer(answer, references, may_abstain) == pytest.approx(expected)


TEXT = st.lists(st.sampled_from(["The", "cat", "sat,", "on", "a", "mat."]), max_size=9).map(
    " ".join
)


@given(st.lists(st.tuples(TEXT, st.lists(TEXT.filter(bool), min_size=1, max_size=3)), min_size=1))
def test_texts_score_as_in_sacrebleu_and_rouge_score(pairs):
    found = text_metrics(functools.reduce(merged, (text_metric_state([t], [r]) for t, r in pairs)))
    columns = [[(references + [None] * 2)[n] for _, references in pairs] for n in range(3)]
    bleu = sacrebleu.corpus_bleu([text for text, _ in pairs], columns, force=True).score
    scorer = RougeScorer(["rougeL"])
    rouge = np.mean([scorer.score_multi(refs, text)["rougeL"].fmeasure for text, refs in pairs])
    assert (found["bleu"], found["rouge_l"]) == pytest.approx((bleu / 100, rouge))


def test_rouge_reads_every_script():
    found = text_metric_state(["привет мир", "你好"], [["Привет, дом"], ["你们"]])
    assert text_metrics(found)["rouge_l"] == pytest.approx(0.5)
