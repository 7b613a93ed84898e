"""What other libraries do differently from what one would expect."""

import json
import sys

import pytest
import sentencepiece
import tiny
import transformers

from snugfit.cli import main
from snugfit.models.hub import locate
from snugfit.models.loading import load_tokenizer


def test_windows_gets_no_glob_expanded_for_it(monkeypatch):
    given = {}
    monkeypatch.setattr(main, "tune_process", lambda: None)
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # which typer replaces
    monkeypatch.setattr("typer.core.TyperGroup.main", lambda _, **options: given.update(options))
    main.main()
    assert given["windows_expand_args"] is False


@pytest.mark.parametrize(
    ("family", "files"),
    [
        ("t5", ["spiece.model"]),
        ("albert", ["spiece.model"]),
        ("deberta-v2", ["spm.model"]),
        ("xlm-roberta", ["sentencepiece.bpe.model"]),
        ("camembert", ["sentencepiece.bpe.model"]),
        ("marian", ["source.spm", "target.spm"]),
    ],
)
def test_each_familys_sentencepiece_file_gives_its_own_pieces(family, files, tmp_path):
    texts = [row["text"] for row in tiny.rows(100)]
    options = {"control_symbols": ["[CLS]", "[SEP]"], "minloglevel": 2}
    for name in files:
        with (tmp_path / name).open("wb") as file:
            train = sentencepiece.SentencePieceTrainer.train
            train(sentence_iterator=iter(texts), model_writer=file, vocab_size=44, **options)
    own = sentencepiece.SentencePieceProcessor(str(tmp_path / files[0]))
    if family == "marian":
        pieces = [*map(own.id_to_piece, range(len(own))), "<pad>"]
        (tmp_path / "vocab.json").write_text(json.dumps({x: n for n, x in enumerate(pieces)}))
    transformers.AutoConfig.for_model(family).save_pretrained(tmp_path)
    tokenizer = load_tokenizer(locate(str(tmp_path), weights=False), None)
    assert tokenizer.tokenize(texts[0]) == own.encode(texts[0], out_type=str)
