"""Made-up files in each GLUE task's original layout."""

import tiny

NLI = ["entailment", "not_entailment"]
MNLI = "index pairID genre sentence1_parse sentence2_parse sentence1 sentence2"
# The header of the labelled files, its label, that of the test file, and the labels.
LAYOUTS = {
    "CoLA": ("source label mark sentence", "label", "index sentence", "01"),
    "SST-2": ("sentence label", "label", "index sentence", "01"),
    "MRPC": (
        "Quality #1~ID #2~ID #1~String #2~String",
        "Quality",
        "index #1~ID #2~ID #1~String #2~String",
        "01",
    ),
    "STS-B": (
        "index genre old_index source1 sentence1 sentence2 score",
        "score",
        "index genre old_index source1 sentence1 sentence2",
        ["0.000", "5.000", "2.400"],
    ),
    "QQP": (
        "id qid1 qid2 question1 question2 is_duplicate",
        "is_duplicate",
        "id question1 question2",
        "01",
    ),
    "MNLI": (
        f"{MNLI} label1 gold_label",
        "gold_label",
        MNLI,
        ["entailment", "neutral", "contradiction"],
    ),
    "QNLI": ("index question sentence label", "label", "index question sentence", NLI),
    "RTE": ("index sentence1 sentence2 label", "label", "index sentence1 sentence2", NLI),
    "WNLI": ("index sentence1 sentence2 label", "label", "index sentence1 sentence2", "01"),
}


def write(path, header, count, label=None, labels=(), headed=True):
    names = [name.replace("~", " ") for name in header.split()]

    def cell(name, number, text):
        if name == label:
            return labels[number % len(labels)]
        is_text = name.startswith(("sentence", "question")) or "String" in name
        return f'"{text}' if is_text else {"mark": "", "source": "gj04"}.get(name, str(number))

    rows = [
        [cell(name, n, row["text"]) for name in names] for n, row in enumerate(tiny.rows(count))
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join("\t".join(row) + "\n" for row in [names] * headed + rows))


def write_all(root):
    for task, (header, label, test_header, labels) in LAYOUTS.items():
        write(root / task / "train.tsv", header, 12, label, labels, task != "CoLA")
        for half, count in (("_matched", 6), ("_mismatched", 4)) if task == "MNLI" else (("", 6),):
            write(root / task / f"dev{half}.tsv", header, count, label, labels, task != "CoLA")
            write(root / task / f"test{half}.tsv", test_header, 5)
    write(root / "diagnostic/diagnostic.tsv", "index sentence1 sentence2", 5)
    return root
