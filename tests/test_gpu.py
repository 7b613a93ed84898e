"""What only a real GPU can show: the fused kernels, CUDA graphs, waits, and whole commands."""

import copy

import made_up
import pytest
import tiny
import torch
from test_cuda import KINDS, assert_near, build, learner
from test_fewshot import METHODS, POOL, SHOTS, TEST
from test_learner import LABELS, UNEVEN
from torch.nn import functional

import snugfit
from snugfit.engine.learner import Learner
from snugfit.models.classifier import wrap_classifier
from snugfit.models.cuda import cross_entropy, gate, graphs, norm
from snugfit.tasks.classify import Classify

pytestmark = pytest.mark.gpu
CUDA = torch.device("cuda", 0)
PACKED = KINDS[:-4]


@pytest.fixture(autouse=True)
def _nothing_falls_back(said):
    yield
    assert "fails its check" not in said()


@pytest.fixture
def half():
    return "bf16" if torch.cuda.get_device_capability()[0] >= 8 else "fp16"


@pytest.mark.parametrize(("rows", "rate"), [(1, 0), (5003, 0.1)])
def test_the_fused_norm_equals_torchs(rows, rate):
    x, update = gate.draw(CUDA, torch.half, 2, rows, 768)
    layer = tiny.shaken(torch.nn.LayerNorm(768)).float().cuda()
    inputs = x, update, *layer.parameters()
    fast = norm.add_and_norm(x + 3, update, rate, layer)
    kept = torch.autograd.grad(fast, update, 100 * x.flip(1), retain_graph=True)[0] != 0
    both = fast, layer((x + 3).float() + update.float() * kept / (1 - rate))
    results = [(y, *torch.autograd.grad(y.float().sin().sum(), inputs)) for y in both]
    for ours, exact in zip(*results, strict=True):
        assert_near(ours, exact.double(), 3e-3)
    if rate:  # no row or column is favoured, and neighbours are independent
        for axis, spread in ((0, 0.025), (1, 0.06)):
            assert (kept.float().mean(axis) - 0.9).abs().max() < spread
        for axis in (0, 1):
            both_kept = (kept & kept.roll(1, axis)).float().mean().item()
            assert both_kept == pytest.approx(0.81, abs=2e-3)


@pytest.mark.parametrize("has_bias", [True, False])
def test_the_fused_loss_equals_torchs_over_several_chunks(has_bias, monkeypatch):
    monkeypatch.setattr(cross_entropy, "_CHUNK_LOGITS", 1 << 20)
    layer = torch.nn.Linear(64, 30_522, has_bias, CUDA)
    states, targets = gate.draw(CUDA, torch.float32, 101, 64), torch.arange(101).cuda() * 305
    with torch.autocast("cuda", torch.half):
        fast = cross_entropy.summed_loss(4 * states, layer.weight, layer.bias, targets)
    plain = functional.cross_entropy(layer(4 * states), targets, reduction="sum")
    inputs = states, *layer.parameters()
    results = [(y, *torch.autograd.grad(y / 7, inputs)) for y in (fast, plain)]
    for ours, exact in zip(*results, strict=True):
        assert_near(ours, exact.double(), 2e-3)


def graphed(model, wrap, task, precision):
    ours = learner(model, wrap, task, "cuda", precision)
    limit = graphs.use_graphs(ours.model, at_any_size=False)
    return Learner(ours.model, task, ours.optimizer, ours.device, limit)


@pytest.mark.parametrize("precision", ["half", "fp32"])
@pytest.mark.parametrize("kind", PACKED, ids=str)
def test_graphs_give_the_plain_gradients_and_no_step_waits(kind, precision, half, said):
    """With dropout, and with weights and rows that change from step to step."""
    model, wrap, task, examples = build(kind, dropout=0.1)
    precision = half if precision == "half" else precision
    ours = graphed(copy.deepcopy(model), wrap, task, precision)
    plain = learner(model, wrap, task, "cuda", precision, ours.bucket_tokens)
    for step in range(10):
        rows = examples.take((torch.arange(1 + step % 2, len(examples)) - step // 6).numpy())
        rows = rows if step % 2 else examples
        rows["tokens"].values[1] = 6 + step
        plain.optimizer.weights.copy_(ours.optimizer.weights)
        expected = plain.backward(rows, step)
        torch.cuda.set_sync_debug_mode("error" if step > 1 else "default")
        try:
            loss = ours.backward(rows, step)
            gradients = ours.optimizer.gradients.clone()
            ours.optimizer.step(1e-2)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert_near(loss, expected, 1e-4)
        assert_near(gradients, plain.optimizer.gradients, 1e-4 if precision == "fp32" else 1e-2)
    assert ours.model.backbone.graphs.replays >= 4
    assert "cannot be recorded" not in said()


def test_a_pass_that_cannot_be_recorded_goes_on_without_graphs(half, said):
    model, examples = tiny.classifier("bert"), tiny.examples(UNEVEN)
    ours = graphed(copy.deepcopy(model), wrap_classifier, Classify(LABELS), half)
    plain = learner(model, wrap_classifier, Classify(LABELS), "cuda", half, ours.bucket_tokens)
    embeddings = ours.model.stock.bert.embeddings
    embeddings.LayerNorm.register_forward_hook(lambda _, __, output: output.sum().item() and None)
    for step in range(5):
        assert_near(ours.backward(examples, step), plain.backward(examples, step), 1e-4)
    assert said().count("cannot be recorded") == 1


@pytest.mark.parametrize("name", made_up.TASKS)
def test_each_task_trains_and_scores_with_no_flags(name, base, tmp_path, said):
    model = made_up.save_writer(tmp_path / "t5") if name == "seq2seq" else base
    rows, run = made_up.rows(name, 24), tmp_path / "run"
    result = snugfit.train(rows, run, eval=rows, model=model, lr=5e-3, epochs=60, eval_every=120)
    assert result["warnings"] == []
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
