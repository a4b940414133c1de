"""Shakespeare's roles, each a client, teach SmolLM2-135M in bf16 their language, with LoRA.

Data: Tiny Shakespeare (compiled by Andrej Karpathy, 2015; public domain), as input.txt.
"""

import math
from collections import defaultdict

import torch
from comparison import compare, options, parse
from datasets import Dataset, concatenate_datasets
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer

from fedcore import FLTask, TestResult, TrainResult, federate
from fedcore_adapters.huggingface import FedLoRA, KeepOptimizer, LearningRateScope, float32_matmuls

MODEL = "HuggingFaceTB/SmolLM2-135M"
tokenizer = AutoTokenizer.from_pretrained(MODEL)


@federate.trainer.huggingface
@float32_matmuls()
def train(model: PeftModel, data: Dataset, steps: int, batch_size: int, lr: float) -> TrainResult:
    args = SFTConfig(
        output_dir="out",
        max_steps=steps,
        per_device_train_batch_size=batch_size,
        learning_rate=lr,
        activation_checkpointing=False,
    )
    trainer = SFTTrainer(model=model, args=args, train_dataset=data, processing_class=tokenizer)
    return TrainResult(loss=trainer.train().training_loss)


@federate.tester.huggingface
@float32_matmuls()
@torch.no_grad()
def test(model: PeftModel, data: Dataset) -> TestResult:
    loss = 0.0
    for rows in data.iter(4):
        tokens = torch.tensor(rows["input_ids"], device=model.device)
        loss += model(input_ids=tokens, labels=tokens).loss.item() * len(tokens) / len(data)
    return TestResult(loss=loss, metrics={"perplexity": math.exp(loss)})


def roles(path, count, length):
    """The speeches of the `count` largest roles, cut into rows of `length` tokens."""
    texts = defaultdict(str)
    for speech in path.read_text(encoding="utf-8").split("\n\n"):
        texts[speech.strip().partition(":")[0]] += f"{speech}\n\n"
    for role in sorted(texts, key=lambda role: -len(texts[role]))[:count]:
        tokens = tokenizer(texts[role], verbose=False).input_ids
        rows = [tokens[end - length : end] for end in range(length, len(tokens) + 1, length)]
        yield role, Dataset.from_dict({"input_ids": rows})


def adapted_model():
    base = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    return get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", r=8))


def main(argv=None):
    sizes = {"sites": 3, "rounds": 4, "steps": 3, "batch_size": 2, "length": 48, "test_rows": 8}
    args = parse(options(__doc__, "shakespeare", **sizes, lr=3e-3), argv)
    # The end of each role is held out, and every model is tested on all those ends.
    splits = {
        role: rows.train_test_split(test_size=args.test_rows, shuffle=False)
        for role, rows in roles(args.data / "input.txt", args.sites, args.length)
    }

    torch.manual_seed(args.seed)
    return compare(
        "shakespeare",
        args,
        task=FLTask.from_trainer_and_tester(train, test),
        tester=test,
        model=adapted_model(),
        sites={role: split["train"] for role, split in splits.items()},
        test_data=concatenate_datasets([split["test"] for split in splits.values()]),
        strategy=FedLoRA(args.mode) | LearningRateScope("run") | KeepOptimizer(),
        steps=args.steps,
        batch_size=args.batch_size,
        lr=args.lr,
    )


if __name__ == "__main__":
    main()
