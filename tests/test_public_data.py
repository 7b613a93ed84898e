"""Every file of ../shared/data has the rows that its README counts. test_raw.py has the prose."""

import pytest

import snugfit
from snugfit.data.dataset.labels import read_classes

pytestmark = pytest.mark.real

ROWS = {
    "glue/CoLA/{}.tsv": {"train": 8551, "dev": 1043, "test": 1063},
    "glue/CoLA/original/raw/{}.tsv": {
        "in_domain_train": 8551,
        "in_domain_dev": 527,
        "out_of_domain_dev": 516,
    },
    "glue/MRPC/{}.tsv": {"train": 3668, "dev": 408, "test": 1725, "dev_ids": 408},
    "glue/MRPC/msr_paraphrase_{}.txt": {"train": 4076, "test": 1725},
    "glue/RTE/{}.tsv": {"train": 2490, "dev": 277, "test": 3000},
    "glue/STS-B/{}.tsv": {"train": 5749, "dev": 1500, "test": 1379},
    "glue/SST-2/{}.tsv": {"train": 67349, "dev": 872, "test": 1821},
    "glue/WNLI/{}.tsv": {"train": 635, "dev": 71, "test": 146},
    "glue/QNLI/{}.tsv": {"train": 32, "dev": 5463},
    "glue/QQP/{}.tsv": {"train": 32, "dev": 32},
    "glue/MNLI/{}.tsv": {"train": 48, "dev_matched": 11}
    | dict.fromkeys(["dev_mismatched", "test_matched", "test_mismatched"], 5),
    "ag_news/{}": {"test.csv": 7600, "train_part_10k.tsv": 10001},
    "banking77/{}.csv": {"train": 10003, "test": 3080},
    "goemotions/{}.tsv": {"train": 43410, "dev": 5426, "test": 5427},
    "fewglue/{}/train.jsonl": dict.fromkeys(
        ["BoolQ", "CB", "COPA", "MultiRC", "RTE", "ReCoRD", "WSC", "WiC"], 32
    ),
    "fewglue/{}/unlabeled.jsonl": {"COPA": 400, "MultiRC": 456, "WSC": 554, "WiC": 5428},
    "fewglue/{}/val.jsonl": {"BoolQ": 3270, "CB": 56, "COPA": 100, "MultiRC": 83, "RTE": 277}
    | {"WSC": 104, "WiC": 638},
    "fewglue/ReCoRD/{}.jsonl": {"dev32": 32},
    "superglue/RTE/{}.jsonl": {"train": 2490, "val": 277},
    "wnut17/{}": {
        "wnut17train.conll": 3394,
        "emerging.dev.conll": 1009,
        "emerging.test.annotated": 1287,
    },
    "ud_english_ewt/en_ewt-ud-{}.conllu": {"dev": 2001, "test": 2077},
    "squad/{}.json": {"dev-v1.1": 10570, "train-v1.1-part": 11877, "dev-v2.0-part": 6078},
    "xquad/xquad.{}.json": {"en": 1190},
    "e2e_nlg/{}.csv": {"devset": 4672, "testset_w_refs": 4693},
    "dialogsum/dialogsum.{}.jsonl": {"dev": 500, "test": 500},
}
FILES = {form.format(name): rows for form, each in ROWS.items() for name, rows in each.items()}
CLASSES = {"ag_news/classes.txt": 4, "banking77/categories.json": 77, "goemotions/emotions.txt": 28}


@pytest.mark.parametrize("file", FILES)
def test_a_table_has_its_rows(shared, file):
    assert sum(1 for _ in snugfit.read_table(shared / file)) == FILES[file]


@pytest.mark.parametrize("file", CLASSES)
def test_a_list_of_classes_has_its_names(shared, file):
    assert len(read_classes(str(shared / file))) == CLASSES[file]
