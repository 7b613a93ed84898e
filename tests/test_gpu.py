"""Whole commands on a real GPU, with no flags."""

import made_up
import pytest
import tiny
import torch
from test_fewshot import METHODS, POOL, SHOTS, TEST

import snugfit

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _nothing_falls_back(said):
    yield
    assert "Going on without" not in said()


@pytest.mark.parametrize("name", made_up.TASKS)
def test_each_task_trains_and_scores_with_no_flags(name, base, tmp_path, said):
    model = made_up.save_writer(tmp_path / "t5") if name == "seq2seq" else base
    rows, run = made_up.rows(name, 24), tmp_path / "run"
    result = snugfit.train(rows, run, eval=rows, model=model, lr=5e-3, epochs=60, eval_every=120)
    assert all("flatter" in warning for warning in result["warnings"])
    assert "rows on cuda:0 in fp32" in said().replace(" (24 different inputs)", "")
    for device in ("cpu", "cuda"):
        scored = snugfit.evaluate(run, rows, device=device)["metrics"]
        assert scored == pytest.approx(result["metrics"], rel=1e-2, abs=1e-3)
    assert len(snugfit.load(run).predict(made_up.inputs(rows))) == 24


@pytest.mark.parametrize(
    "options", [{}, {"lora": 2}, {"precision": "fp16"}, {"micro_batch_tokens": 40}], ids=str
)
def test_a_run_resumes_as_if_unbroken(options, base, data, tmp_path, stop_at):
    options = options | {"model": base, "lr": 5e-3, "epochs": 4, "checkpoint_every": 3}
    assert snugfit.train(data, tmp_path / "unbroken", **options)["metrics"]["accuracy"] > 0.6
    with stop_at(11):
        snugfit.train(data, tmp_path / "run", **options)
    assert snugfit.train(data, tmp_path / "run", **options)["resumed_from_step"] == 9
    both = (tiny.weights(tmp_path / name) for name in ("run", "unbroken"))
    torch.testing.assert_close(*both, rtol=0, atol=1e-3)


@pytest.mark.parametrize("arch", ["bert", "modernbert", "t5"])
def test_pre_training_learns(arch, store, tmp_path, said):
    losses = []
    options = {"arch": arch, "size": "tiny", "max_length": 32, "max_steps": 60, "lr": 2e-3}
    snugfit.pretrain(
        store, tmp_path, on_log=lambda x: losses.append(x.get("train_loss")), **options
    )
    first, *_, last = filter(None, losses)
    assert last < first - 0.2
    assert "on cuda:0" in said()
    assert len(snugfit.load(tmp_path).predict(["a [MASK] b", "[MASK] and [MASK]"])) == 2


@pytest.mark.parametrize("method", METHODS)
def test_each_few_shot_method_learns(method, masked_lm, tmp_path, said):
    options = {"model": masked_lm, "unlabeled": POOL, "lr": 5e-3, "dropout": 0} | METHODS[method]
    assert snugfit.fewshot(SHOTS, tmp_path, eval=TEST, **options)["metrics"]["accuracy"] > 0.6
    assert "on cuda:0" in said()


def test_a_model_that_does_not_fit_is_explained(store, tmp_path):
    torch.cuda.empty_cache()
    _, total = torch.cuda.mem_get_info()
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 1e8) / total)
    try:
        with pytest.raises(snugfit.UserError, match=r"Out of memory on cuda:0: .* GB"):
            snugfit.pretrain(store, tmp_path, arch="bert", size="small", max_steps=1)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
