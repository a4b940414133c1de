import logging
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from datasets import Dataset
from peft import PeftModel
from tqdm import tqdm
from transformers import (
    AutoTokenizer,
    BitsAndBytesConfig,
    PreTrainedModel,
    Trainer,
    TrainingArguments,
)
from trl import SFTConfig, SFTTrainer

from fedcore import ClientData, Context, FedcoreError, TrainResult, events, federate
from fedcore.weights import weights_sha256
from fedcore_adapters.huggingface.framework import calling
from fedcore_adapters.huggingface.patching import patched

from . import tiny


def context(seed=7, **more):
    return Context(client="a", round=1, rounds=1, seed=seed, device=torch.device("cpu"), **more)


def test_logs_reach_the_bus_and_not_the_terminal_or_the_folder(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    result = tiny.run(tiny.llama(), tiny.with_trainer, tiny.evaluate, test_data=tiny.text(9))

    logged = [e for e in result.store.events(events.MetricRecorded) if e.progress]
    losses = [(e.round, e.client) for e in logged if e.name == "loss"]
    assert sorted(losses) == [(r, f"site-{n}") for r in (1, 2) for n in (0, 0, 1, 1)]
    tested = {e.round: e.value for e in logged if e.name == "eval_loss"}
    assert tested == result.store.series("loss")
    assert capfd.readouterr() == ("", "")
    assert not list(tmp_path.iterdir())


def test_a_round_is_the_weighted_mean_of_stock_trainers(tmp_path):
    seeds = {}

    @federate.trainer.huggingface
    def train(model: PreTrainedModel, data: Dataset, context: Context) -> TrainResult:
        seeds[context.client] = context.seed
        return tiny.with_trainer(model, data)

    result = tiny.run(tiny.llama(), train, rounds=1)

    stock = [tiny.llama(), tiny.llama()]
    for n, model in enumerate(stock):
        args = tiny.arguments(seed=seeds[f"site-{n}"], output_dir=tmp_path, use_cpu=True)
        Trainer(model, args, train_dataset=tiny.text(n, 8 + 4 * n)).train()
    for name, tensor in result.weights.items():
        first, second = (model.state_dict()[name] for model in stock)
        torch.testing.assert_close(tensor, (8 * first + 12 * second) / 20)


def test_each_call_has_its_own_seed_and_folder_even_with_shared_arguments():
    shared = tiny.arguments(seed=1, data_seed=2)
    seen = []
    for seed in (7, 8):
        with calling(model := tiny.llama(), context(seed)):
            assert Trainer(model, tiny.arguments()).args.seed == seed
            assert Trainer(model).args.seed == seed
            args = Trainer(model, shared).args
            assert args.seed == Trainer(model, tiny.arguments(seed=1)).args.seed
            assert Path(args.output_dir).is_dir()
        seen += [args.seed, args.data_seed, args.output_dir]
        assert not Path(args.output_dir).exists()
    assert len(set(seen)) == 6
    assert (shared.seed, shared.output_dir) == (1, "out")


def test_loading_the_best_checkpoint_still_works():
    settings = {"eval_strategy": "steps", "save_steps": 1, "load_best_model_at_end": True}
    with calling(model := tiny.llama(), context()):
        data = tiny.text(0)
        trainer = Trainer(model, tiny.arguments(**settings), train_dataset=data, eval_dataset=data)
        trainer.train()
        assert Path(trainer.state.best_model_checkpoint).is_dir()


def test_a_client_finds_the_config_that_the_last_trainer_rewrote_as_it_was():
    @federate.trainer.huggingface
    def train(model: PreTrainedModel, data: Dataset) -> TrainResult:
        assert model.config.use_cache
        result = tiny.with_trainer(model, data)
        assert not model.config.use_cache
        return result

    assert tiny.run(tiny.llama(), train, strict=True).model.config.use_cache


def test_other_threads_and_later_code_see_the_stock_library():
    def methods():
        return [vars(Trainer)["__init__"], vars(tqdm)["__init__"], TrainingArguments.__post_init__]

    def build():
        built.append((tiny.arguments(), tqdm(file=None, leave=False).disable))

    before, built = methods(), []
    AcceleratorState._reset_state(reset_partial_state=True)
    Accelerator(cpu=True)
    state = dict(AcceleratorState._shared_state)
    with pytest.raises(KeyError), calling(model := tiny.llama(), context()):
        Trainer(model, tiny.arguments(bf16=True))
        (thread := threading.Thread(target=build)).start()
        thread.join()
        raise KeyError
    assert AcceleratorState._shared_state == state != {}
    assert methods() == before
    build()
    assert [(a.seed, a.output_dir, hidden) for a, hidden in built] == [(42, "out", False)] * 2


def test_overlapping_intercepts_may_end_in_any_order():
    class Library:
        def name(self):
            return "stock"

    stock, entered, leave, seen = Library.name, threading.Event(), threading.Event(), []

    def other():
        with patched(Library, "name", lambda original, self: "other"):
            entered.set()
            leave.wait()
            seen.append(Library().name())

    with patched(Library, "name", lambda original, self: original(self).upper()):
        (thread := threading.Thread(target=other)).start()
        entered.wait()
        seen.append(Library().name())
    seen.append(Library().name())
    leave.set()
    thread.join()
    assert seen == ["STOCK", "stock", "other"]
    assert Library.name is stock


def test_a_launchers_variables_do_not_make_clients_one_distributed_trainer(monkeypatch):
    ranks = {"RANK": "1", "LOCAL_RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
    alone = tiny.run(tiny.llama(), tiny.with_trainer, sites=1, rounds=1)
    for name, value in ranks.items():
        monkeypatch.setenv(name, value)
    launched = tiny.run(tiny.llama(), tiny.with_trainer, sites=1, rounds=1)
    assert weights_sha256(launched.weights) == weights_sha256(alone.weights)


def test_a_librarys_warning_comes_once(caplog, monkeypatch):
    logger = logging.getLogger("transformers")
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    monkeypatch.setattr(logger, "propagate", False)
    for _ in range(3):
        with calling(tiny.llama(), context()):
            logger.warning("odd tokens")
            logger.error("no memory")
    assert caplog.messages == ["odd tokens", *["no memory"] * 3]


def test_a_trainer_that_builds_its_own_model_is_refused():
    with calling(tiny.llama(), context()), pytest.raises(FedcoreError, match="model_init"):
        Trainer(model_init=tiny.llama)


def test_adapters_that_the_trainer_adds_are_refused():
    @federate.trainer.huggingface
    def train(model: PreTrainedModel, data: Dataset) -> TrainResult:
        return tiny.with_loop(tiny.adapted(model), data)

    with pytest.raises(FedcoreError, match="drop peft_config="):
        tiny.run(tiny.llama(), train)


def test_sft_trainer_with_its_defaults_on_raw_text_and_a_quantized_base(capfd, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M")
    base = tiny.llama(torch.bfloat16, width=64)
    base.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    base.save_pretrained(tmp_path)
    four_bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    base = type(base).from_pretrained(tmp_path, quantization_config=four_bits)

    @federate.trainer.huggingface
    def train(model: PeftModel, data: Dataset) -> TrainResult:
        args = SFTConfig(max_steps=1, learning_rate=0.01)
        trainer = SFTTrainer(model, args, train_dataset=data, processing_class=tokenizer)
        return TrainResult(loss=trainer.train().training_loss)

    capfd.readouterr()
    clients = {"a": ClientData(train=Dataset.from_dict({"text": ["To be, or not to be"]}))}
    result = tiny.run(tiny.adapted(base), train, clients=clients)
    assert all(".lora_" in name and tensor.any() for name, tensor in result.weights.items())
    out, err = capfd.readouterr()
    assert out == "" and "%|" not in err


def test_the_framework_needs_none_of_the_optional_libraries():
    script = """
import sys, torch
for absent in ("accelerate", "datasets", "peft", "sentence_transformers", "trl"):
    sys.modules[absent] = None
from fedcore import Context
from fedcore.work.frameworks import framework_named
from fedcore.weights.modules import layout_of
framework, model = framework_named("huggingface"), torch.nn.Linear(1, 1)
context = Context(client=0, round=1, rounds=1, seed=0, device=model.bias.device)
with framework.calling(model, context):
    assert framework.assets(model, layout_of(model))
assert "transformers" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
