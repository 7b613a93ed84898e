"""The peer for tagging, answering and writing: a Hugging Face Trainer, grouped by length.

Reads JSON lines as `task_data.py` writes them, trains, saves the model, and prints one JSON object.
"""

import argparse
import json
from typing import Any

import transformers
from datasets import Dataset, load_dataset
from task_data import in_windows


def tagging(data: Dataset, name: str, tokenizer: Any) -> tuple[Any, Dataset, Any]:
    labels = sorted({tag for tags in data["tags"] for tag in tags})

    def encode(rows: dict[str, list]) -> Any:
        encoded = tokenizer(rows["tokens"], is_split_into_words=True, truncation=True)
        encoded["labels"] = []
        for index, tags in enumerate(rows["tags"]):
            words = encoded.word_ids(index)
            firsts = [w if w != v else None for v, w in zip([None, *words], words, strict=False)]
            encoded["labels"].append([-100 if w is None else labels.index(tags[w]) for w in firsts])
        return encoded

    model = transformers.AutoModelForTokenClassification.from_pretrained(
        name, id2label=dict(enumerate(labels))
    )
    data = data.map(encode, batched=True, remove_columns=data.column_names)
    return model, data, transformers.DataCollatorForTokenClassification(tokenizer)


def answering(data: Dataset, name: str, tokenizer: Any) -> tuple[Any, Dataset, Any]:
    def encode(rows: dict[str, list]) -> Any:
        encoded = in_windows(tokenizer, rows["question"], rows["context"])
        spans = []
        for index, row in enumerate(encoded.pop("overflow_to_sample_mapping")):
            found = rows["answers"][row]  # a list of answers, or a list for each of their keys
            answer = found[0] if isinstance(found, list) else {k: x[0] for k, x in found.items()}
            start, end = answer["answer_start"], answer["answer_start"] + len(answer["text"]) - 1
            span = [encoded.char_to_token(index, place, 1) for place in (start, end)]
            spans.append([0, 0] if None in span else span)
        del encoded["offset_mapping"]
        starts, ends = map(list, zip(*spans, strict=True))
        return {**encoded, "start_positions": starts, "end_positions": ends}

    model = transformers.AutoModelForQuestionAnswering.from_pretrained(name)
    data = data.map(encode, batched=True, remove_columns=data.column_names)
    return model, data, transformers.DataCollatorWithPadding(tokenizer)


def writing(data: Dataset, name: str, tokenizer: Any) -> tuple[Any, Dataset, Any]:
    def encode(rows: dict[str, list]) -> Any:
        return tokenizer(rows["mr"], text_target=rows["ref"], truncation=True)

    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
    data = data.map(encode, batched=True, remove_columns=data.column_names)
    return model, data, transformers.DataCollatorForSeq2Seq(tokenizer, model)


def main() -> None:
    tasks = {"tag": tagging, "qa": answering, "seq2seq": writing}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train")
    parser.add_argument("--task", choices=tasks, required=True)
    parser.add_argument("--model", required=True)
    parser.add_argument("--out", required=True)
    parser.add_argument("--epochs", type=float, required=True)
    parser.add_argument("--lr", type=float, required=True)
    parser.add_argument("--batch-size", type=int, required=True)
    parser.add_argument("--precision", choices=["fp32", "bf16"], required=True)
    args = parser.parse_args()

    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    data = load_dataset("json", data_files=args.train, split="train")
    model, data, collator = tasks[args.task](data, args.model, tokenizer)
    settings = transformers.TrainingArguments(
        args.out,
        num_train_epochs=args.epochs,
        learning_rate=args.lr,
        warmup_steps=0.1,
        weight_decay=0.01,
        per_device_train_batch_size=args.batch_size,
        train_sampling_strategy="group_by_length",
        bf16=args.precision == "bf16",
        use_cpu=True,
        seed=0,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(model, settings, collator, data, processing_class=tokenizer)
    run = trainer.train()
    trainer.save_model()
    print(json.dumps({"steps": run.global_step, "train_seconds": run.metrics["train_runtime"]}))


if __name__ == "__main__":
    main()
