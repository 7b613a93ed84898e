"""The contrastive losses and their cached gradients, against one plain pass of the stock model."""

import copy
from contextlib import nullcontext
from dataclasses import replace

import pytest
import search_data
import tiny
import torch
import transformers
from test_cuda import assert_near, on
from test_cuda import learner as cuda_learner
from test_cuda_graphs import never_waiting

from snugfit.data.schema.rows import Row
from snugfit.data.tokens.tokenizer import Tokenizer
from snugfit.engine import gradient_cache
from snugfit.engine.device import Device
from snugfit.engine.learner import Learner
from snugfit.engine.optim.optimizer import Optimizer
from snugfit.engine.optim.updates import OptimizerSettings
from snugfit.models.heads.embedder import Embedder
from snugfit.models.ops.cuda.graphs import use_graphs
from snugfit.models.sentence_modules import SentenceModules
from snugfit.tasks.supervised.embed import Embed

TASK = Embed((), width=24)
TRIPLETS = [Row(tuple(row.values()), (1.0, 0.0), 0, 0) for row in search_data.rows("triplets", 12)]
SCORED = [Row(row.texts[:2], (n % 5 / 4,), 0, 0) for n, row in enumerate(TRIPLETS)]


@pytest.fixture(scope="module")
def tokenizer(base):
    return Tokenizer(transformers.AutoTokenizer.from_pretrained(base), 32)


def encoder(dropout=0.0):
    rates = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    return tiny.classifier("bert", **rates).base_model


def wrap(model):
    return Embedder(model, SentenceModules(24))


def learner(model, task, tokens):
    device = Device(torch.device("cpu"), "fp32", tokens)
    return Learner(wrap(model), task, Optimizer(model, OptimizerSettings()), device)


@pytest.mark.parametrize("tokens", [10_000, 100, 1])
@pytest.mark.parametrize("kind", ["in batch", "nested", "scored"])
def test_the_loss_and_gradient_are_those_of_sentence_transformers(kind, tokens, tokenizer):
    from sentence_transformers.sentence_transformer import losses

    rows, widths = SCORED if kind == "scored" else TRIPLETS, (24, 5) if kind == "nested" else (24,)
    task, reference = TASK.replace(is_scored=kind == "scored", dimensions=widths), encoder()
    ours = learner(copy.deepcopy(reference), task, tokens)

    def embed(text):
        inputs = tokenizer.hf_tokenizer(text, return_tensors="pt")
        return reference(**inputs).last_hidden_state.mean(1)

    sides = [torch.cat([*map(embed, side)]) for side in zip(*(r.texts for r in rows), strict=True)]
    stock = (losses.CoSENTLoss if kind == "scored" else losses.MultipleNegativesRankingLoss)(None)
    grades = torch.tensor([row.label[0] for row in rows])
    each = [stock.compute_loss_from_embeddings([x[:, :n] for x in sides], grades) for n in widths]
    (loss := sum(each) / len(each)).backward()

    torch.testing.assert_close(ours.backward(task.encode(rows, tokenizer), 0), loss)
    gradients = ours.optimizer.by_name(ours.optimizer.gradients)
    expected = {name: p.grad for name, p in reference.named_parameters() if p.grad is not None}
    torch.testing.assert_close({name: gradients[name] for name in expected}, expected)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_both_passes_draw_the_same_dropout(dtype, tokenizer, monkeypatch):
    ours, examples = learner(encoder(0.3).to(dtype), TASK, 30), TASK.encode(TRIPLETS, tokenizer)
    loss, cached = ours.backward(examples, 1), ours.optimizer.gradients.clone()
    assert ours.backward(examples, 2) != loss
    monkeypatch.setattr(gradient_cache, "_KEPT_MICRO_BATCHES", 99)  # so that nothing runs twice
    assert ours.backward(examples, 1) == loss
    assert torch.equal(ours.optimizer.gradients, cached)


def test_rows_that_share_a_text_or_a_class_are_not_each_others_negatives(tokenizer):
    def excluded(rows):
        targets = TASK.targets(TASK.split(TASK.encode(rows, tokenizer))[1])
        return ["".join(".x"[cell] for cell in row) for row in targets.excluded.tolist()]

    texts = [("a", "fig"), ("a", "tin"), ("of", "tin"), ("fig", "zinc", "tin")]
    assert excluded([Row(x, (1.0,), 0, 0) for x in texts]) == [".xx.x", "x.x.x", ".x..x", "x...."]
    classes = [("p", "p"), ("q", "q", "p"), ("p", "p")]
    rows = [Row(tuple(tiny.FILLER[: len(x)]), x, 0, 0) for x in classes]
    assert excluded(rows) == ["..xx", "....", "x..x"]


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_cuda_graphs_give_the_plain_gradients_and_no_step_waits(where, precision, tokenizer):
    """With dropout. Each micro-batch's second pass must also repeat its first."""
    model, examples, seen = encoder(0.1), TASK.encode(TRIPLETS[:6], tokenizer), []
    with on(where):
        ours = cuda_learner(copy.deepcopy(model), wrap, TASK, where, precision)
        ours = replace(ours, bucket_tokens=use_graphs(ours.model, at_any_size=False))
        plain = cuda_learner(model, wrap, TASK, where, precision, ours.bucket_tokens)
        ours.device.micro_batch_tokens = plain.device.micro_batch_tokens = 32
        ours.model.register_forward_hook(lambda _, __, vectors: seen.append(vectors.detach()))
        for step in range(2):
            seen.clear()
            expected = plain.backward(examples, step)
            with never_waiting() if step else nullcontext():
                loss = ours.backward(examples, step)
            assert_near(loss, expected, 1e-3)
            assert_near(ours.optimizer.gradients, plain.optimizer.gradients, 2e-2)
            twice = len(seen) // 2
            assert twice >= 4
            assert_near(torch.cat(seen[:twice]), torch.cat(seen[:twice:-1]), 1e-3)
    assert ours.model.backbone.graphs.replays >= 4
