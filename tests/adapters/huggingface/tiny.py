"""Real architectures at a size that trains in milliseconds, and scripts that train them."""

import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedModel, Trainer, TrainingArguments

from fedcore import (
    ClientData,
    Federation,
    FLTask,
    TestResult,
    TrainResult,
    events,
    executors,
    federate,
)

TOKENS = torch.arange(16).view(2, 8)


def llama(dtype=torch.float32, tied=True, width=16):
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=32,
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=1,
        num_attention_heads=2,
        tie_word_embeddings=tied,
    )
    return LlamaForCausalLM(config).to(dtype)


def adapted(base=None, **settings):
    settings = {"task_type": "CAUSAL_LM", "r": 2, **settings}
    return get_peft_model(llama() if base is None else base, LoraConfig(**settings))


def text(seed, rows=8):
    tokens = torch.randint(32, (rows, 8), generator=torch.Generator().manual_seed(seed)).tolist()
    return Dataset.from_dict({"input_ids": tokens, "labels": tokens})


def arguments(**settings):
    defaults = {"max_steps": 2, "per_device_train_batch_size": 2, "learning_rate": 0.01}
    return TrainingArguments(**{"output_dir": "out", "logging_steps": 1, **defaults, **settings})


@federate.trainer.huggingface
def with_trainer(model: PreTrainedModel, data: Dataset) -> TrainResult:
    return TrainResult(loss=Trainer(model, arguments(), train_dataset=data).train().training_loss)


@federate.trainer.huggingface
def with_loop(model: torch.nn.Module, data: Dataset, steps: int = 2) -> TrainResult:
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=0.01)
    tokens = torch.tensor(data["input_ids"][:])
    for _ in range(steps):
        optimizer.zero_grad()
        (loss := model(input_ids=tokens, labels=tokens).loss).backward()
        optimizer.step()
    return TrainResult(loss=loss)


@federate.tester.huggingface
def evaluate(model: PreTrainedModel, data: Dataset) -> TestResult:
    return TestResult(loss=Trainer(model, arguments()).evaluate(data)["eval_loss"])


def run(model, trainer=with_loop, tester=None, *, sites=2, rejected=0, **settings):
    defaults = {
        "clients": {f"site-{n}": ClientData(train=text(n, 8 + 4 * n)) for n in range(sites)},
        "rounds": 2,
        "executor": executors.InProcess(),
    }
    task = FLTask.from_trainer_and_tester(trainer, tester)
    result = Federation(task=task, model=model, **{**defaults, **settings}).run()
    assert not list(result.store.events(events.ClientFailed))
    assert result.store.count(events.UpdateRejected) == rejected
    return result


@torch.no_grad()
def logits(model):
    return model.eval()(input_ids=TOKENS).logits
