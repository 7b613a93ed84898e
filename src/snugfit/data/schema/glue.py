"""The GLUE benchmark (Wang et al. 2019): each task's files, columns and metrics."""

import re
from dataclasses import dataclass

from snugfit.data.schema.columns import Columns, Sample, plain_name


@dataclass(frozen=True)
class GlueTask:
    folder: str
    columns: Columns  # of the training and dev files
    metrics: tuple[str, ...] = ("accuracy",)  # the first picks the best model
    task: str = "classify"


_PAIR = "sentence1", "sentence2"
_F1 = "f1", "accuracy"
TASKS = {
    plain_name(task.folder): task
    for task in (
        GlueTask("CoLA", Columns(("4",), "2"), ("matthews",)),
        GlueTask("SST-2", Columns(("sentence",), "label")),
        GlueTask("MRPC", Columns(("#1 String", "#2 String"), "Quality"), _F1),
        GlueTask("STS-B", Columns(_PAIR, "score"), ("spearman", "pearson"), "regress"),
        GlueTask("QQP", Columns(("question1", "question2"), "is_duplicate"), _F1),
        GlueTask("MNLI", Columns(_PAIR, "gold_label"), ("accuracy_matched", "accuracy_mismatched")),
        GlueTask("QNLI", Columns(("question", "sentence"), "label")),
        GlueTask("RTE", Columns(_PAIR, "label")),
        GlueTask("WNLI", Columns(_PAIR, "label")),
    )
}


def recognise(sample: Sample) -> GlueTask | None:
    """Return the GLUE task that a file is laid out for, if the usual rules would not do."""
    if sample.columns == ("1", "2", "3", "4"):
        # Its source, its label, the linguist's own mark, and the sentence.
        marks = sum(bool(re.fullmatch(r"[*?]*", str(row["3"]))) for row in sample.records)
        labelled = all(row["2"] in ("0", "1") for row in sample.records)
        is_cola = labelled and marks >= 0.9 * len(sample.records)
        return TASKS["cola"] if is_cola else None
    signs = {"mrpc": "#1 ID", "stsb": "old_index", "qqp": "qid1"}
    for name, sign in signs.items():
        if {sign, *TASKS[name].columns.names} <= set(sample.columns):
            return TASKS[name]
    return None
