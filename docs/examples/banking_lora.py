"""Banks that each see their own mix of questions train one intent classifier, with LoRA.

Data: Banking77 (Casanueva et al., PolyAI, 2020; CC BY 4.0), as train.csv and test.csv.
"""

import csv

import torch
from comparison import compare, options, parse
from datasets import Dataset
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    Trainer,
    TrainingArguments,
)

from fedcore import FLTask, TestResult, TrainResult, federate
from fedcore.data import Dirichlet
from fedcore_adapters.huggingface import FedLoRA, LearningRateScope

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
tokenizer = AutoTokenizer.from_pretrained(MODEL)


@federate.trainer.huggingface
def train(model: PeftModel, data: Dataset, steps: int, batch_size: int, lr: float) -> TrainResult:
    args = TrainingArguments(
        output_dir="out",
        max_steps=steps,
        per_device_train_batch_size=batch_size,
        learning_rate=lr,
        logging_steps=5,
    )
    trainer = Trainer(model=model, args=args, train_dataset=data, processing_class=tokenizer)
    return TrainResult(loss=trainer.train().training_loss)


@federate.tester.huggingface
@torch.no_grad()
def test(model: PeftModel, data: Dataset) -> TestResult:
    loss = correct = 0.0
    for rows in data.iter(32):
        batch = tokenizer.pad(rows, return_tensors="pt").to(model.device)
        output = model(**batch)
        loss += output.loss.item() * len(batch.labels)
        correct += (output.logits.argmax(1) == batch.labels).sum().item()
    return TestResult(loss=loss / len(data), metrics={"accuracy": correct / len(data)})


def read(path):
    """The questions' tokens, with each intent's place in the alphabet as its label."""
    with path.open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    intents = sorted({row["category"] for row in rows})
    tokens = tokenizer([row["text"] for row in rows], truncation=True, max_length=20)
    return Dataset.from_dict({**tokens, "labels": [intents.index(r["category"]) for r in rows]})


def main(argv=None):
    sizes = {"sites": 4, "rounds": 10, "steps": 8, "batch_size": 16, "test_rows": 770}
    args = parse(options(__doc__, "banking77", **sizes, lr=4e-2, alpha=0.3), argv)
    rows, held_out = read(args.data / "train.csv"), read(args.data / "test.csv")
    shares = Dirichlet(args.alpha).split(rows["labels"][:], args.sites, seed=args.seed)

    torch.manual_seed(args.seed)
    base = AutoModelForSequenceClassification.from_pretrained(
        MODEL, num_labels=77, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0
    )
    # The new head needs a high rate, which a small lora_alpha keeps from wrecking the encoder.
    lora = LoraConfig(task_type="SEQ_CLS", r=8, lora_alpha=1, layers_to_transform=[3, 4, 5])
    table, result = compare(
        "intents",
        args,
        task=FLTask.from_trainer_and_tester(train, test),
        tester=test,
        model=get_peft_model(base, lora),
        sites={site: rows.select(share) for site, share in shares.items()},
        # The file is sorted by intent, so a stride takes equally many of each.
        test_data=held_out.select(range(0, len(held_out), len(held_out) // args.test_rows or 1)),
        strategy=FedLoRA(args.mode) | LearningRateScope("run"),
        steps=args.steps,
        batch_size=args.batch_size,
        lr=args.lr,
    )
    print(f"weights_sha256 {result.weights_sha256}")
    return table, result


if __name__ == "__main__":
    main()
