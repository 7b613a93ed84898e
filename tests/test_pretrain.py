import json
import math
import shutil

import dying
import pytest
import texts
import tiny
import torch
import transformers

import snugfit
from snugfit import UserError
from snugfit.jobs.options import PretrainOptions
from snugfit.jobs.parsing import RECIPES, parse, with_config
from snugfit.jobs.pretrain.phases import phase_options

QUICK = {"device": "cpu", "precision": "fp32", "batch_size": 4}
NEW = {"arch": "bert", "size": "tiny"}
PHASES = ["16:5", "32:4,batch-size=3,lr=5e-4"]


@pytest.fixture
def pretrain(store, tmp_path):
    def run(data=store, out="run", **options):
        length = {} if "phase" in options else {"max_length": 24, "max_steps": 3}
        start = {} if "model" in options else NEW
        return snugfit.pretrain(data, tmp_path / out, **QUICK | length | start | options)

    return run


@pytest.fixture(scope="module")
def pretrained(store, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pretrained")
    options = QUICK | NEW | {"max_length": 32, "max_steps": 40, "batch_size": 8}
    return folder, snugfit.pretrain(store, folder, **options)


def log_of(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


@pytest.mark.parametrize(
    ("arch", "objective", "kind"),
    [
        ("bert", None, "BertForMaskedLM"),
        ("bert", "mlm+nsp", "BertForPreTraining"),
        ("bert", "mlm+sop", "BertForPreTraining"),
        ("roberta", None, "RobertaForMaskedLM"),
        ("modernbert", None, "ModernBertForMaskedLM"),
        ("t5", None, "T5ForConditionalGeneration"),
    ],
)
def test_each_architecture_learns_and_ends_as_a_stock_model(
    arch, objective, kind, pretrain, data, tmp_path
):
    before = pretrain(out="start", arch=arch, objective=objective, max_steps=0)
    result = pretrain(arch=arch, objective=objective, max_steps=15)
    assert result["metrics"]["token_loss"] < before["metrics"]["token_loss"] - 0.1
    assert result["task"] == (objective or ("span" if arch == "t5" else "mlm"))
    assert (result["steps"], result["eval_rows"] > 0) == (15, True)
    assert 0.8 * 15 * 4 * 24 < result["train_tokens"] <= 15 * 4 * 24

    folder = tmp_path / "run"
    model, report = getattr(transformers, kind).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    inputs = transformers.AutoTokenizer.from_pretrained(folder)("kalo mimi", return_tensors="pt")
    assert model(**inputs, labels=inputs["input_ids"])[0].isfinite().all()
    # Continued with no steps, it is the same model on the same held-out rows and masks.
    again = pretrain(out="again", model=folder, objective=objective, max_steps=0, seed=5)
    assert again["metrics"] == pytest.approx(result["metrics"])
    assert len(snugfit.load(folder).predict("kalo [MASK] mimi [MASK]")[0]["masks"]) == 2
    assert snugfit.train(data, tmp_path / "tuned", model=folder, max_steps=1)["steps"] == 1


def test_raw_text_gives_what_its_store_gives(pretrain, store, wordpiece, tmp_path):
    pretrain()
    pretrain(store.parent / "prose.txt", "raw", tokenizer=wordpiece)
    tiny.assert_same_weights(tmp_path / "run", tmp_path / "raw")


@pytest.mark.parametrize(("arch", "kind"), [("roberta", "bpe"), ("t5", "unigram")])
def test_one_command_goes_from_text_to_a_tokenizer_and_a_model(arch, kind, pretrain, store):
    options = {"arch": arch, "vocab_size": 300, "tokenizer_type": kind}
    result = pretrain(store.parent / "prose.txt", **options)
    assert math.isfinite(result["metrics"]["loss"])
    assert pretrain(store.parent / "prose.txt", **options) == result


@pytest.mark.slow
def test_a_batch_of_65536_is_one_step(pretrain, base, data):
    result = pretrain(
        data,
        model=base,
        max_length=8,
        max_steps=1,
        batch_size=65_536,
        optimizer="lamb",
        eval_share=0,
    )
    assert result["steps"] == 1
    assert result["train_tokens"] == pytest.approx(65_536 * 8, rel=0.01)


def test_an_epoch_is_each_row_once(pretrain):
    result = pretrain(max_steps=None, epochs=1, batch_size=100, eval_share=0)
    assert (result["steps"], result["metrics"]) == (math.ceil(result["rows"] / 100), {})
    assert 0 <= 24 * result["rows"] - result["train_tokens"] < 24


def test_phases_have_their_own_length_batch_and_rate(pretrain, tmp_path):
    result = pretrain(phase=PHASES, lr=1e-3, schedule="constant", warmup=0)
    steps = [(x["step"], x["lr"], x["tokens"]) for x in log_of(tmp_path / "run") if "lr" in x]
    assert steps == [(5, 1e-3, 5 * 4 * 16), (9, 5e-4, result["train_tokens"])]
    assert result["train_tokens"] == 5 * 4 * 16 + 4 * 3 * 32
    assert [x["step"] for x in log_of(tmp_path / "run") if "validation" in x] == [5, 9]
    assert pretrain(out="short", phase=PHASES, max_steps=6)["steps"] == 6


@pytest.mark.parametrize(
    "options",
    [{"objective": "mlm+nsp", "optimizer": "lamb", "whole_word": True}, {"arch": "t5"}],
    ids=str,
)
def test_stopped_inside_or_between_phases_it_ends_with_the_same_weights(
    options, pretrain, tmp_path, stop_at
):
    options |= {"phase": PHASES, "checkpoint_every": 1}
    whole = pretrain(out="whole", **options)
    for steps in (2, 3, 2):  # to step 2, to the edge at 5, and to step 7
        with stop_at(steps + 1):
            pretrain(**options)
    result = pretrain(**options)
    assert (result["resumed_from_step"], result["metrics"]) == (7, whole["metrics"])
    tiny.assert_same_weights(tmp_path / "whole", tmp_path / "run")
    assert log_of(tmp_path / "whole") == log_of(tmp_path / "run")


@pytest.mark.slow
def test_a_killed_command_resumes(pretrain, cli, store, tmp_path):
    pretrain(out="whole", phase=PHASES)
    flags = "--arch bert --size tiny --batch-size 4 --precision fp32 --checkpoint-every 2 --json"
    phases = [f"--phase={phase}" for phase in PHASES]
    command = ["pretrain", str(store), "--out", str(tmp_path / "run"), *phases, *flags.split()]
    assert dying.run("save", 4, *command)[0] == 9
    assert json.loads(cli(*command).stdout)["resumed_from_step"] == 6
    tiny.assert_same_weights(tmp_path / "whole", tmp_path / "run")


def test_other_settings_or_text_are_refused_by_name(pretrain, store, tmp_path):
    mine = shutil.copytree(store, tmp_path / "store")
    assert pretrain() == pretrain(mine, objective="mlm")
    with pytest.raises(UserError, match=r"--mask-rate was 0.15 and is now 0.3"):
        pretrain(mask_rate=0.3)
    snugfit.prepare([{"text": "Kalo."}], mine)
    with pytest.raises(UserError, match="the data is not the same"):
        pretrain(mine)


@pytest.mark.parametrize("recipe", RECIPES)
def test_each_recipe_runs_scaled_down(recipe, cli, store, pretrained, tmp_path):
    smaller = {
        "bert-large": ["--size=tiny", "--phase=16:2", "--phase=32:1,batch-size=2"],
        "domain-adaptation": ["--model", pretrained[0], "--max-steps=3"],
    }.get(recipe, ["--size=tiny", "--max-steps=3"])
    flags = "--config", recipe, *smaller, "--batch-size=2", "--json"
    result = json.loads(cli("pretrain", store, "--out", tmp_path, *flags).stdout)
    assert result["steps"] == 3
    assert math.isfinite(result["metrics"]["token_loss"])


def test_the_bert_recipe_has_nvidias_two_phases():
    phases = phase_options(parse(PretrainOptions, with_config({}, "bert-large")))
    found = [(p.max_length, p.max_steps, p.batch_size, p.lr, p.warmup) for p in phases]
    assert found == [(128, 7038, 65536, 6e-3, 0.2843), (512, 1563, 32768, 4e-3, 0.128)]


def test_masks_are_filled_as_the_stock_pipeline_fills_them(pretrained, cli, tmp_path):
    folder, _ = pretrained
    rows = ["kalo [MASK] mimi.", "[MASK] kaka nunu pepe rara.", "kami {mask}"]
    stock = transformers.pipeline("fill-mask", folder)
    for text, filled in zip(rows, snugfit.load(folder).predict(rows), strict=True):
        text = text.replace("{mask}", "[MASK]")
        expected, (mask,) = stock(text), filled["masks"]
        assert filled["text"] == text.replace("[MASK]", expected[0]["token_str"])
        ours = {each["token"]: each["score"] for each in (mask, *mask["others"])}
        assert ours == pytest.approx({x["token_str"]: x["score"] for x in expected}, abs=1e-5)
    for name in ("a.csv", "a.parquet"):
        assert cli("predict", folder, "--input", rows[0], "--out", tmp_path / name).exit_code == 0
    with pytest.raises(UserError, match=r'Row 2, "kalo", has no \[MASK\]'):
        snugfit.load(folder).predict([rows[0], "kalo"])
    with pytest.raises(UserError, match="past the model's limit of 32"):
        snugfit.load(folder).predict("kalo " * 40 + "[MASK]")


def test_evaluate_scores_text_with_fixed_masks(pretrained, store):
    folder, result = pretrained
    scored = snugfit.evaluate(folder, store)
    again = snugfit.evaluate(folder, store.parent / "prose.txt", micro_batch_tokens=300)
    assert again["metrics"] == pytest.approx(scored["metrics"], rel=1e-5)
    assert scored["metrics"]["loss"] == pytest.approx(result["metrics"]["loss"], abs=0.3)
    assert scored["interval"][0] <= scored["metrics"]["token_accuracy"] < scored["interval"][1]


def test_other_text_can_be_the_validation_data(pretrain, tmp_path):
    texts.write_lines(tmp_path / "valid.txt", 9, seed=1)
    result = pretrain(eval=tmp_path / "valid.txt")
    scored = snugfit.evaluate(tmp_path / "run", tmp_path / "valid.txt")
    assert (result["eval_rows"], result["metrics"]) == (scored["rows"], scored["metrics"])
    assert result["rows"] == pretrain(out="all", eval_share=0)["rows"]
    with pytest.raises(UserError, match="the --eval data is not the same"):
        pretrain()


def test_a_model_without_a_head_gets_one_with_a_warning(pretrain, base, data, said):
    assert pretrain(data, model=base)["steps"] == 3
    assert "starts from random weights" in said()


def test_a_stores_tokenizer_is_checked_against_the_models(pretrain, pretrained, base, tmp_path):
    with pytest.raises(UserError, match=r'another tokenizer .*token 5, "\.", is unknown there'):
        pretrain(model=base)
    cased = transformers.BertTokenizer(vocab=texts.tokenizer().get_vocab(), do_lower_case=False)
    cased.save_pretrained(tmp_path / "cased")
    with pytest.raises(UserError, match="treat case, accents or spaces differently"):
        pretrain(model=pretrained[0], tokenizer=tmp_path / "cased")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"arch": None}, "either --model NAME"),
        ({"size": None}, "needs a --size"),
        ({"model": "fast", "size": "tiny"}, "has its own size"),
        ({"objective": "span"}, "does not suit a bert model. Choose mlm or"),
        ({"arch": "roberta", "objective": "mlm+nsp"}, "does not suit a roberta model"),
        ({"arch": "t5", "objective": "mlm"}, "Choose span"),
        ({"phase": ["128"]}, "is not LENGTH:STEPS"),
        ({"phase": ["128:5,seed=1"]}, "is not LENGTH:STEPS"),
        ({"phase": ["16:5"], "max_length": 16}, "Drop --max-length"),
        ({"max_length": 3}, "at least 8"),
        ({"vocab_size": 100}, "already tokenized"),
    ],
)
def test_mistakes_are_explained_before_anything_is_written(options, message, pretrain, tmp_path):
    with pytest.raises(UserError, match=message):
        pretrain(**options)
    assert not (tmp_path / "run").exists()


@pytest.mark.real
@pytest.mark.parametrize(
    ("name", "most"), [("distilbert/distilroberta-base", 3.0), ("google/flan-t5-small", 8.0)]
)
def test_real_models_continue_and_are_saved_unchanged(name, most, shared, tmp_path):
    text = shared / "wikiextractor/json"
    result = snugfit.pretrain(text, tmp_path, model=name, max_steps=0, eval_share=0.005)
    assert result["metrics"]["token_loss"] < most
    auto = transformers.AutoModelForSeq2SeqLM if "t5" in name else transformers.AutoModelForMaskedLM
    ids = torch.tensor([[37, 1784, 13, 1410, 19, 1]])
    logits = [auto.from_pretrained(each)(ids, labels=ids).logits for each in (name, tmp_path)]
    torch.testing.assert_close(*logits)
