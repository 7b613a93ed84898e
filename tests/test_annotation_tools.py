"""Exports of annotation tools, laid out as each tool's own source writes them."""

import json

import made_up
import pandas as pd
import pytest

import snugfit
from snugfit import UserError
from snugfit.data.dataset.source import open_source
from snugfit.data.dataset.splits import training_split
from snugfit.data.dataset.survey import report, survey
from snugfit.data.files.hints import Hints
from snugfit.data.schema.columns import Columns
from snugfit.data.schema.rows import spans_of
from snugfit.jobs.api.convert import convert
from snugfit.jobs.options import ConvertOptions

ADA, RAIN, OSLO = "Ada left Lyon.", "It rains all day.", "We flew to Oslo."
ADA_SPANS = [("Ada", "PER"), ("Lyon", "LOC")]


def read(data, task="auto", label=None, **hints):
    """The task, and each labelled row's text with its label or its (text, type) pairs."""
    source = open_source(
        training_split(data)[0], Columns(label=label), task=task, hints=Hints(**hints)
    )
    report(source, survey(source))

    def shown(row):
        spans = [(row.texts[0][span.start : span.end], span.type) for span in spans_of(row)]
        return row.texts[0], row.label if row.offsets is None else spans

    return source.task, [shown(row) for row in source.rows() if row.label is not None]


@pytest.fixture
def lines(save):
    return lambda records, name="a.jsonl": save("\n".join(map(json.dumps, records)), name)


def done(*values, name="it", **more):
    results = [{"from_name": name, "to_name": "text", "value": value} for value in values]
    return {"result": results, "was_cancelled": False, **more}


def tasks(*items):
    return [
        {"id": id, "data": {"text": text}, "annotations": annotations, "predictions": []}
        for id, (text, *annotations) in enumerate(items, 1)
    ]


def flat(exported):
    """JSON-MIN, as Label Studio's converter makes it."""
    for task in exported:
        for annotation in task["annotations"] or [{"result": []}]:
            values = [each["value"] for each in annotation["result"] if "value" in each]
            lone = values[0].get("choices", values[0].get("text")) if len(values) == 1 else None
            cell = values if not isinstance(lone, list) else values[0] if lone[1:] else lone[0]
            user = 1 if task["annotations"] else None
            if not annotation.get("was_cancelled"):
                labels = {"it": cell} if cell else {}
                yield (
                    task["data"]
                    | {"id": task["id"], **labels, "annotator": user}
                    | {
                        "annotation_id": user,
                        "lead_time": 2.5,
                    }
                )


def region(start, end, label):
    return {"start": start, "end": end, "text": ADA[start:end], "labels": [label]}


A, B = {"choices": ["a"]}, {"choices": ["b"]}
REGIONS = region(0, 3, "PER"), region(9, 13, "LOC")
STUDIO = {
    "classify": (
        [(ADA, done(A), done(A)), (RAIN, done(B), done()), (OSLO, done(A), done(B)), ("b c d",)],
        [(ADA, "a"), (RAIN, "b")],
    ),
    "multilabel": (
        [(ADA, done(A)), (RAIN, done({"choices": ["a", "b"]})), (OSLO, done()), ("b c d",)],
        [(ADA, ("a",)), (RAIN, ("a", "b")), (OSLO, ())],
    ),
    "tag": (
        [
            (ADA, done(*REGIONS), done(*REGIONS[::-1])),
            (RAIN, done()),
            (ADA + "!", done(*REGIONS), done()),
            (OSLO, done(was_cancelled=True)),
            ("b c d",),
        ],
        [(ADA, ADA_SPANS), (RAIN, [])],
    ),
    "regress": (
        [(text, done({"number": len(text) / 4})) for text in (ADA, RAIN, OSLO)],
        [(ADA, 3.5), (RAIN, 4.25), (OSLO, 4)],
    ),
    "seq2seq": (
        [(ADA, done({"text": [RAIN, OSLO]})), (RAIN, done({"text": [ADA]})), (OSLO, done())],
        [(ADA, (RAIN, OSLO)), (RAIN, (ADA,))],
    ),
}


@pytest.mark.parametrize("task", STUDIO)
def test_label_studio_gives_the_same_rows_in_each_form(task, save):
    exported, expected = tasks(*STUDIO[task][0]), (task, STUDIO[task][1])
    short = list(flat(exported))
    cells = [
        {k: json.dumps(v) if type(v) in (list, dict) else v for k, v in r.items()} for r in short
    ]
    table = pd.DataFrame(cells).sort_index(axis=1).to_csv(index=False)
    for form in (
        save(json.dumps(exported), "a.json"),
        save(json.dumps(short), "b.json"),
        save(table),
    ):
        assert read(form) == expected


def test_what_is_left_out_is_counted_with_its_place(save, base):
    truth = (ADA, done(A), done(B, ground_truth=True))
    exported = tasks(truth, (RAIN, done(A)), (OSLO, done(A), done(B)), ("c", done(B, skipped=True)))
    exported += [{"id": 5, "data": {"text": "d"}, "annotations": [], "predictions": [done(A)]}]
    found = snugfit.check(path := save(json.dumps(exported), "a.json"), model=base)
    assert (found["labels"], found["entities"]) == ({"a": 1, "b": 1}, {})
    assert found["warnings"] == [
        f"Left out 1 row that the annotator cancelled or skipped: {path}, item 4.",
        f"Left out 1 row with a model's prediction and no annotation: {path}, item 5.",
        f"Left out 1 row on which the annotators disagree: {path}, item 3.",
    ]
    with pytest.raises(UserError, match="no accepted annotation"):
        read(exported[4:])


def test_of_several_controls_the_task_or_the_label_chooses():
    both = done(*REGIONS, name="ner")
    both["result"] += done({"rating": 4})["result"] + done({"text": [OSLO]}, name="note")["result"]
    both["result"] += [{"from_id": "x", "to_id": "y", "type": "relation"}]
    exported = tasks((ADA, both))
    with pytest.raises(UserError, match=r'any of "ner", "it"(.|\n)*--label or --task'):
        read(exported)
    assert read(exported, "tag") == ("tag", [(ADA, ADA_SPANS)])
    assert read(exported, "regress") == ("regress", [(ADA, 4)])
    assert read(exported, label="note") == ("seq2seq", [(ADA, (OSLO,))])


def test_a_broken_item_is_named_and_may_be_skipped(lines):
    path = lines(tasks((ADA, done(A)), (RAIN, {"results": []}), (OSLO, done(B))))
    with pytest.raises(UserError, match="line 2: this is not laid out as Label Studio"):
        read(path)
    source = open_source(path, Columns(), hints=Hints(skip_bad_rows=True))
    assert [row.label for row in source.rows()] == ["a", "b"]


def test_a_file_that_needs_no_reshaping_keeps_its_fingerprint(lines, monkeypatch):
    path = lines(flat(tasks((ADA, done(A)), (RAIN, done(B)))))
    ours = open_source(path, Columns(label="it")).fingerprint
    monkeypatch.setattr("snugfit.data.readers.tables.as_exports", lambda tables, _: tables)
    assert open_source(path, Columns(label="it")).fingerprint == ours


def examples(*labels, key="label", **more):
    pairs = enumerate(zip((ADA, RAIN, OSLO), labels, strict=False))
    return [{"id": id, "text": text, key: label, **more} for id, (text, label) in pairs]


def test_doccano_in_its_forms(lines, save):
    single = "classify", [(ADA, "a"), (OSLO, "b")]
    assert read(lines(examples(["a"], [], ["b"], Comments=[]))) == single
    assert read(lines(examples(["a"], [], ["b"]))) == single
    joined = pd.DataFrame(examples("a#b", "", "C#", Comments=[])).to_csv(index=False)
    assert read(save(joined)) == ("multilabel", [(ADA, ("a", "b")), (OSLO, ("C#",))])
    assert read(examples([RAIN], [OSLO], Comments=[]))[0] == "seq2seq"
    spans = [{"label": "PER", "start_offset": 0, "end_offset": 3, "user": n} for n in (1, 2)]
    tagged = "tag", [(ADA, [("Ada", "PER")]), (RAIN, [])]
    assert read(examples(spans, [], key="annotations")) == tagged
    assert read(examples(spans[:1], [], key="entities", relations=[])) == tagged
    slots = examples([[0, 3, "PER"]], [], key="entities", cats=["go"], Comments=[])
    assert (read(slots, "tag"), read(slots, "classify")[1][0]) == (tagged, (ADA, "go"))


def test_doccano_counts_as_javascript_does():
    rows = [{"id": 1, "text": "😀我在北京住", "label": [[4, 6, "LOC"]], "Comments": []}]
    assert read(rows)[1][0][1] == [("北京", "LOC")]


def test_the_files_of_doccanos_annotators_are_merged(lines, tmp_path, said):
    lines(examples(["a"], [], ["a"], Comments=[]), "admin.jsonl")
    lines(examples(["a"], ["b"], ["b"], Comments=[]), "guest.jsonl")
    assert read(tmp_path) == ("classify", [(ADA, "a"), (RAIN, "b")])
    assert f"annotators disagree: {tmp_path}/admin.jsonl, line 3." in said()
    assert f"Merged 3 rows with an earlier annotation of the same text: {tmp_path}/guest" in said()


def asked(text, answer="accept", **more):
    return {"text": text, "_input_hash": len(text), "_task_hash": 7, "answer": answer, **more}


def test_prodigys_yes_or_no_questions():
    one = [
        asked(ADA, label="GO"),
        asked(RAIN, "reject", label="GO"),
        asked(OSLO, "ignore", label="GO"),
    ]
    assert read(one) == ("classify", [(ADA, "GO"), (RAIN, "not GO")])
    two = [*one, asked(OSLO, label="FLY", spans=[{"start": 3, "end": 7, "label": "FLY"}])]
    assert read(two) == ("classify", [(ADA, "GO"), (OSLO, "FLY")])
    several = [*two, asked(OSLO, label="GO"), asked(RAIN, "reject", label="FLY")]
    assert read(several) == ("multilabel", [(ADA, ("GO",)), (RAIN, ()), (OSLO, ("FLY", "GO"))])
    assert read([*one, asked(ADA, "reject", label="GO")])[1] == [(RAIN, "not GO")]


def test_prodigys_choices_and_spans(said):
    options = [{"id": 0, "text": "no"}, {"id": 1, "text": "yes"}]
    chosen = [asked(ADA, accept=[1], options=options), asked(RAIN, accept=[], options=options)]
    assert read(chosen) == ("classify", [(ADA, "yes")])
    spans = [{"start": 0, "end": 3, "label": "PER"}, {"start": 9, "end": 13, "label": "LOC"}]
    manual = [asked(RAIN), asked(ADA, spans=spans), asked(OSLO, "reject", spans=spans)]
    assert read(manual) == ("tag", [(RAIN, []), (ADA, ADA_SPANS)])
    taught = [asked(ADA, spans=[span], _view_id="ner") for span in spans]
    assert read(taught) == ("tag", [(ADA, ADA_SPANS)])
    assert "spans were accepted one by one" in said()


def test_predict_gets_a_row_for_every_item():
    items = [asked(ADA, label="a"), asked(ADA, label="a"), asked(RAIN, "ignore", label="a")]
    source = open_source(items, Columns(), task="classify", labelled=False)
    assert [row.texts for row in source.rows()] == [(ADA,), (ADA,), (RAIN,)]


def test_spacy_in_its_forms(save, lines):
    pairs = [(ADA, {"entities": [(0, 3, "PER"), (9, 13, "LOC")]}), (RAIN, {"entities": []})]
    ents = [[{"start": a, "end": b, "label": x} for a, b, x in y["entities"]] for _, y in pairs]
    docs = [{"text": x, "ents": y, "tokens": []} for x, y in zip((ADA, RAIN), ents, strict=True)]
    grouped = [doc | {"ents": [], "spans": {"sc": doc["ents"]}, "cats": {}} for doc in docs]

    def paragraph(raw, words, tags):
        tokens = [{"orth": a, "ner": b, "tag": "X"} for a, b in zip(words, tags, strict=True)]
        return {"raw": raw, "sentences": [{"tokens": tokens}]}

    paragraphs = [
        paragraph(ADA, ["Ada", "left", "Lyon", "."], ["U-PER", "O", "U-LOC", "O"]),
        paragraph(None, RAIN.split(), "OOOO"),
        paragraph(None, OSLO.split(), "OOO-"),
    ]
    wrapped = {"classes": ["PER"], "annotations": [*pairs, None]}
    files = pairs, wrapped, [{"id": 0, "paragraphs": paragraphs}]
    saved = [save(json.dumps(x, indent=1), f"{n}.json") for n, x in enumerate(files)]
    for form in (pairs, lines(pairs), docs, grouped, *saved):
        assert read(form) == ("tag", [(ADA, ADA_SPANS), (RAIN, [])])
    cats = [(ADA, {"cats": {"a": 1.0, "b": True}}), (RAIN, {"cats": {"a": 0, "b": False}})]
    assert read(cats) == ("multilabel", [(ADA, ("a", "b")), (RAIN, ())])


def test_brat_with_crlf_gaps_notes_and_subfolders(save, tmp_path, said):
    for folder in ("train/a", "dev"):
        (tmp_path / folder).mkdir(parents=True)
    text = "Ada\r\nLee left Lyon or Oslo fast\r\n"
    marks = "T1\tPER 0 3;5 8\tAda Lee\r\nT2\tLOC 14 18\tLyon\r\nT3\tX 9 13;27 31\tleft fast\r\n"
    marks += "R1\tIn Arg1:T1 Arg2:T2\t\r\n#1\tAnnotatorNotes T1\tsure?\r\nA1\tNeg T2\r\n"
    files = {"a/1.txt": text, "a/1.ann": marks, "test2.txt": RAIN, "test2.ann": "", "3.txt": OSLO}
    files |= {
        "4.txt": "a\r\nb\r\nLyon",
        "4.ann": "T1\tLOC 4 8\tLyon",
        "annotation.conf": "[entities]",
    }
    for name, content in files.items():
        save(content, f"train/{name}")
    save(ADA, "dev/5.txt"), save("T1\tPER 0\tAda\n", "dev/5.ann")
    spans = [("Ada\r\nLee", "PER"), ("left Lyon or Oslo fast", "X"), ("Lyon", "LOC")]
    expected = [(files["4.txt"], [("Lyon", "LOC")]), (text, spans), (RAIN, [])]
    assert read(tmp_path) == read(tmp_path / "train") == ("tag", expected)
    assert read(tmp_path / "train/4.ann")[1] == expected[:1]
    assert all(x in said() for x in ("1 span with gaps", "1 row with no label", "CRLF as one"))
    with pytest.raises(UserError, match=r"5\.ann: line 1, .* needs a type, a start and an end"):
        read(training_split(tmp_path)[1])


NLU = """\
version: "3.1"
nlu:
- intent: no
  examples: |
    - [Ada](PER) left [Lyon]{"entity": "LOC", "role": "from"}.
    - see [1] (above)
- synonym: Oslo
  examples: |
    - Christiania
- lookup: LOC
  examples: |
    - Graz
- intent: faq/fly
  metadata: {mood: calm}
  examples:
  - text: |
      We flew to [Oslo](LOC:capital).
    metadata: {mood: glad}
"""


def test_rasa_gives_intents_or_entities(save, tmp_path):
    save("stories:\n- story: one\n  steps:\n  - intent: greet\n", "stories.yml")
    path, texts = save(NLU, "nlu.yml"), (ADA, "see [1] (above)", OSLO)
    intents = list(zip(texts, ["no", "no", "faq/fly"], strict=True))
    assert read(path) == read(tmp_path) == ("classify", intents)
    assert read(path, "tag")[1] == list(zip(texts, [ADA_SPANS, [], [("Oslo", "LOC")]], strict=True))
    with pytest.raises(UserError, match="not YAML"):
        read(save(NLU.replace("{mood: c", "["), "nlu.yml"))


def test_a_rasa_project_with_tests_actions_and_comments(save, tmp_path, said):
    for name in ("tests/test_stories.yml", "actions/actions.py", "data/rules.yml"):
        (tmp_path / name).parent.mkdir()
        save("stories: []\n", name)
    save(NLU.replace("- see", "# - see"), "data/nlu.yml")
    assert read(tmp_path) == ("classify", [(ADA, "no"), (OSLO, "faq/fly")])
    assert f"as Rasa does; the first is {tmp_path}/data/nlu.yml, line 6." in said()


@pytest.mark.parametrize(
    ("name", "header", "first", "other", "gap"),
    [
        ("a.csv", "Sentence #,Word,POS,Tag\n", "Sentence: {n},{w},NN,{t}", ",{w},NN,{t}", ""),
        ("a.tsv", "sentence_id\twords\tlabels\n", "{n}\t{w}\t{t}", "{n}\t{w}\t{t}", ""),
        ("a.csv", "id;token;ner\n", "{n};{w};{t}", "{n};{w};{t}", ""),
        ("a.csv", "word,tag\n", "{w},{t}", "{w},{t}", ",\n"),
    ],
)
def test_a_word_on_each_row(save, name, header, first, other, gap):
    sentences = [("Ada Lee left", ("B-PER", "I-PER", "O")), ("NA is null", ("B-LOC", "O", "O"))]
    blocks = [
        "".join(
            (other if at else first).format(n=n, w=word, t=tag) + "\n"
            for at, (word, tag) in enumerate(zip(text.split(), tags, strict=True))
        )
        for n, (text, tags) in enumerate(sentences)
    ]
    assert read(save(header + gap.join(blocks), name)) == ("tag", sentences)


def test_a_chat_gives_a_row_for_each_answer(said):
    def chat(*turns):
        return {"messages": [{"role": role, "content": content} for role, content in turns]}

    system, parts = ("system", "Be brief."), [{"type": "text", "text": "d"}]
    long = chat(system, ("user", "a"), ("assistant", "b"), ("user", "c"), ("assistant", parts))
    expected = [("a", ("b",)), ("user: a\nassistant: b\nuser: c", ("d",))]
    assert read([long, chat(system, ("user", "e"))]) == ("seq2seq", expected)
    assert 'passing over "Be brief."' in said()
    assert "Left out 1 row with no label" in said()
    assert read([long, chat(("user", "e"))])[1][0] == ("system: Be brief.\nuser: a", ("b",))
    shared = [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]
    assert read([{"id": 1, "conversations": shared}])[1] == expected[:1]


@pytest.mark.parametrize("name", ["source", "document"])
def test_a_question_is_not_passed_over(name):
    rows = [{"question": ADA, name: "The town's help desk", "category": x} for x in "abab"]
    with pytest.raises(UserError, match=rf'any of "question", "{name}"(.|\n)*--text'):
        read(rows)


@pytest.mark.parametrize(
    "answers",
    [
        [{"start": 9, "end": 13}],
        [{"start_offset": 9, "end_offset": 13, "label": "ANSWER"}],
        [[9, 13, "ANSWER"]],
        {"answer_start": [9], "answer_end": [13]},
    ],
)
def test_an_answer_may_be_given_by_offsets_alone(answers):
    rows = [{"question": "Where?", "context": ADA, "answers": answers}]
    assert read(rows, "qa") == ("qa", [("Where?", (("Lyon", 9),))])


def test_questions_without_answers_are_refused():
    def converted(answers):
        rows = [{"question": "Where?", "context": ADA, "answers": answers}]
        return list(convert(rows, ConvertOptions(task="qa")))

    with pytest.raises(UserError, match="no answer to any question"):
        converted([])
    for answer in ({"answer_start": 9}, {"start": 9, "end": 99}, {"value": "Lyon"}):
        with pytest.raises(UserError, match='needs a "text", or a start and an end'):
            converted([answer])


def test_two_questions_on_one_text_are_two_items():
    who, where = ({"start": a, "end": b, "label": "ANSWER"} for a, b in ((0, 3), (9, 13)))
    rows = [asked(ADA, question="Who?", spans=[who]), asked(ADA, question="Where?", spans=[where])]
    assert read(rows) == ("qa", [("Who?", (("Ada", 0),)), ("Where?", (("Lyon", 9),))])


@pytest.mark.parametrize("name", ["text", "body"])
def test_records_with_one_id_are_merged_only_if_their_texts_agree(name, save):
    rows = [
        {name: text, "id": 1, "label": label, "annotator": 1, "lead_time": 2}
        for text, label in ((ADA, "a"), (RAIN, "b"), (RAIN, "b"), (OSLO, "a"), (OSLO, "b"))
    ]
    for form in (rows, save(pd.DataFrame(rows).to_csv(index=False))):
        assert read(form) == ("classify", [(ADA, "a"), (RAIN, "b")])


@pytest.mark.parametrize("to_name", ["body", "text"])  # a tag's name need not be its field's
def test_spans_go_with_the_field_that_was_annotated(to_name):
    exported = tasks(("Ada wrote of Lyon", done(*REGIONS)))
    exported[0]["data"]["body"] = ADA
    for result in exported[0]["annotations"][0]["result"]:
        result["to_name"] = to_name
    assert read(exported) == read(list(flat(exported))) == ("tag", [(ADA, ADA_SPANS)])


@pytest.mark.parametrize(("body", "text"), [(RAIN, RAIN), ("/data/upload/1/a.png", ADA)])
def test_a_choice_goes_with_the_text_that_was_annotated(body, text):
    exported = tasks((ADA, done(A)))
    exported[0]["data"]["body"] = body
    exported[0]["annotations"][0]["result"][0]["to_name"] = "body"
    assert read(exported)[1] == [(text, "a")]


def test_layout_table_turns_recognition_off(save, lines, said):
    rows = [{"text": ADA, "label": "a", "answer": "reject"}]
    rows += [{"text": RAIN, "label": "b", "answer": "accept"}]
    table = save(pd.DataFrame(rows).to_csv(index=False))
    for form in (rows, table, lines(rows), save(json.dumps(rows), "a.json")):
        assert read(form)[1] == [(RAIN, "b")]
        assert read(form, layout="table")[1] == [(ADA, "a"), (RAIN, "b")]
    assert "pass --layout table" in said()


def test_labels_joined_by_a_hash_without_doccanos_comments(save, said):
    def labels(*cells, task="auto"):
        path = save(pd.DataFrame(examples(*cells)).to_csv(index=False))
        return [label for _, label in read(path, task)[1]]

    for task in ("auto", "multilabel"):
        assert labels("C##b", "C#", "b", task=task) == [("C#", "b"), ("C#",), ("b",)]
    for classes in (["C#", "C", "F#"], ["FOOD#PRICE", "FOOD#TASTE", "WINE#PRICE"]):
        assert labels(*classes) == classes
    assert "each read as one" not in said()
    assert labels("a#b", "a", "b", task="classify") == ["a#b", "a", "b"]
    assert labels("a#b", "a", "c") == ["a#b", "a", "c"]
    assert '"a#b", each read as one' in said()


def test_json_min_may_begin_with_many_unannotated_tasks(save):
    waiting = [{"id": n, "text": f"text number {n}"} for n in range(3, 1103)]
    path = save(json.dumps([*waiting, *flat(tasks((ADA, done(A)), (RAIN, done(B))))]), "a.json")
    assert read(path) == ("classify", [(ADA, "a"), (RAIN, "b")])


def test_one_text_shows_that_an_export_counts_code_points():
    rows = [
        {"id": 1, "text": "😀我住在北京市里面", "label": [[4, 7, "LOC"]], "Comments": []},
        {"id": 2, "text": "😀 Ada left", "label": [[2, 5, "PER"]], "Comments": []},
    ]
    assert [spans for _, spans in read(rows)[1]] == [[("北京市", "LOC")], [("Ada", "PER")]]


def test_brats_annotators_are_merged(save, tmp_path, said):
    for folder, kind in (("one", "PER"), ("two", "LOC")):
        (tmp_path / folder).mkdir()
        save(ADA, f"{folder}/1.txt"), save(f"T1\t{kind} 0 3\tAda\n", f"{folder}/1.ann")
        save(OSLO, f"{folder}/2.txt"), save("T1\tLOC 11 15\tOslo\n", f"{folder}/2.ann")
    for form in (tmp_path, [tmp_path / "one", tmp_path / "two"]):
        assert read(form) == ("tag", [(OSLO, [("Oslo", "LOC")])])
    assert f"annotators disagree: {tmp_path}/one/1.ann." in said()


def test_an_unmarked_empty_list_is_none_of_several_labels():
    assert read(examples(["a"], []), "multilabel")[1] == [(ADA, ("a",)), (RAIN, ())]


def test_prodigys_text_box_under_its_own_name():
    assert read([asked(ADA, _view_id="blocks", summary=RAIN)]) == ("seq2seq", [(ADA, (RAIN,))])


def test_what_cannot_be_read_is_named():
    html = {"start": "/p[1]", "end": "/p[1]", "startOffset": 0, "hypertextlabels": ["PER"]}
    with pytest.raises(UserError, match="none of a kind that is read"):
        read(tasks((ADA, done(html))))
    plain = [{"text": ADA, "data": {"n": 1}, "annotations": ["x"], "label": "a"}]
    assert read(plain) == ("classify", [(ADA, "a")])


@pytest.mark.parametrize(
    ("marks", "warns"), [("001" * 30, False), ("1" * 60 + "0" * 30, True), ("0" * 89 + "1", True)]
)
def test_sparse_entities_are_told_from_unfinished_work(marks, warns, said):
    read([{"text": ADA, "entities": [[0, 3, "PER"]] * int(mark)} for mark in marks])
    assert ("have no entity" in said()) == warns


@pytest.mark.real
def test_the_sample_exports(shared, base, tmp_path):
    writer = made_up.save_writer(tmp_path)
    for case in json.loads((shared.parent / "inputs/expected.json").read_text()):
        model = writer if case["task"] == "seq2seq" else base
        try:
            found = snugfit.check(shared.parent / "inputs" / case["file"], model=model)
        except UserError:
            assert case.get("or_refuse"), case["file"]
        else:
            assert all(found[key] == case[key] for key in case.keys() & found.keys()), case["file"]
