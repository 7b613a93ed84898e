"""The peer of `gpu.py`: the Hugging Face Trainer with every setting that speeds it up."""

from collections.abc import Callable
from typing import Any

import torch
import transformers
from gpu_work import Work
from transformers import Trainer, TrainerCallback, TrainingArguments


def half(device: str) -> torch.dtype:
    """The 16 bits that snugfit trains in: fp16 before Ampere."""
    is_old = device == "cuda" and torch.cuda.get_device_capability()[0] < 8
    return torch.float16 if is_old else torch.bfloat16


def variants(work: Work) -> dict[str, dict[str, Any]]:
    """On a CPU, dynamo traces the model but generates no code, which would take minutes."""
    if work.device == "cpu":
        return {"Trainer": {}, "Trainer, compiled": {"torch_compile_backend": "eager"}}
    return {"Trainer": {}, "Trainer, compiled": {"torch_compile": True}}


def run(work: Work, mark: Callable[[int], None], settings: dict[str, Any]) -> None:
    """Train and save. The rows come as token ids, so the peer has nothing to tokenize."""

    class Clock(TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            mark(state.global_step)

    tokenizer = transformers.AutoTokenizer.from_pretrained(work.model)
    rows = [{"input_ids": row.tolist()} for row in work.tokens()]
    if work.is_masked:
        tokenizer.model_input_names = ["input_ids"]  # no mask, so SDPA takes its fastest kernel
        kind = transformers.AutoModelForMaskedLM
        collator = transformers.DataCollatorForLanguageModeling(tokenizer)
    else:
        rows = [row | {"labels": number % 2} for number, row in enumerate(rows)]
        kind = transformers.AutoModelForSequenceClassification
        collator = transformers.DataCollatorWithPadding(tokenizer, pad_to_multiple_of=8)
    on_gpu = work.device == "cuda"
    arguments = TrainingArguments(
        work.folder / "trainer",
        max_steps=work.steps,
        per_device_train_batch_size=work.rows,
        train_sampling_strategy="random" if work.is_masked else "group_by_length",
        bf16=on_gpu and half(work.device) == torch.bfloat16,
        fp16=half(work.device) == torch.float16,
        use_cpu=not on_gpu,
        optim="adamw_torch_fused",
        weight_decay=0.01,
        dataloader_num_workers=4 * on_gpu,
        logging_nan_inf_filter=False,  # which would wait for the device in every step
        logging_strategy="no",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **settings,
    )
    model = kind.from_pretrained(work.model, attn_implementation="sdpa")
    trainer = Trainer(model, arguments, collator, rows, callbacks=[Clock()])
    trainer.train()
    trainer.save_model()
