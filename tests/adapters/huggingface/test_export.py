import json
import subprocess
import sys

import pytest
import torch
from datasets import Dataset
from peft import (
    AutoPeftModelForCausalLM,
    IA3Config,
    LoraConfig,
    PeftModel,
    PromptEncoderConfig,
    PromptTuningConfig,
    get_peft_model,
)
from safetensors.torch import load_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.base.modules import Dense
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from fedcore import FedcoreError, TrainResult, federate, harness
from fedcore.cli import main
from fedcore.errors import NewerFormat, RunDamaged
from fedcore.strategies import KeepLocal
from fedcore.weights.modules import layout_of
from fedcore_adapters.huggingface import FedLoRA
from fedcore_adapters.huggingface.framework import assets, export
from fedcore_adapters.huggingface.manifest import MANIFEST

from . import tiny


@pytest.fixture
def exported(tmp_path):
    """Train a model and export it; give the trained model and the folder."""

    def exported(model, *args, **settings):
        result = tiny.run(model, *args, run_dir=tmp_path / "run", **settings)
        assert main(["export", str(tmp_path / "run"), "--out", str(tmp_path / "out")]) == 0
        files = [path for path in (tmp_path / "out").rglob("*") if path.is_file()]
        assert not any(b"fedcore" in path.read_bytes() for path in files)
        return result.model, tmp_path / "out"

    return exported


@pytest.fixture
def source(tmp_path):
    tiny.llama(torch.bfloat16, width=64).save_pretrained(tmp_path / "base")
    return tmp_path / "base"


def assert_same(loaded, trained, start):
    assert torch.equal(tiny.logits(loaded), tiny.logits(trained))
    assert not torch.equal(tiny.logits(loaded), tiny.logits(start))


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_whole_model_with_frozen_layers(exported, dtype, tied):
    model = tiny.llama(dtype, tied)
    model.model.layers[0].mlp.requires_grad_(False)
    model.generation_config.max_new_tokens = 3
    trained, folder = exported(model)
    loaded, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    assert loaded.dtype == dtype
    assert (loaded.lm_head.weight is loaded.model.embed_tokens.weight) == tied
    assert ("lm_head.weight" in load_file(folder / "model.safetensors")) != tied
    assert loaded.generation_config.max_new_tokens == 3
    assert_same(loaded.to(dtype), trained, model)
    assert model.config.architectures is None


@federate.trainer.huggingface
def observing(model: torch.nn.Module, data: Dataset) -> TrainResult:
    head = model.get_output_embeddings()
    head.register_buffer("added", torch.full([2], float(len(data))))
    head.lowest.clamp_(max=len(data))
    return tiny.with_loop(model, data)


def test_buffers_that_training_added_or_made_finite_are_exported(exported, tmp_path):
    (model := tiny.llama()).lm_head.register_buffer("lowest", torch.tensor(torch.inf))
    trained, folder = exported(model, observing)
    trained.save_pretrained(tmp_path / "stock")
    ours, stock = (load_file(each / "model.safetensors") for each in (folder, tmp_path / "stock"))
    torch.testing.assert_close(ours, stock, rtol=0, atol=0)
    assert ours["lm_head.added"].tolist() == pytest.approx([(8 * 8 + 12 * 12) / 20] * 2)
    assert harness.export(tmp_path / "run").complete


def test_an_export_says_what_it_has_no_place_for(exported, capsys):
    (base := tiny.llama()).lm_head.register_buffer("lowest", torch.tensor(torch.inf))
    exported(tiny.adapted(base), observing)
    assert "state that training added" in capsys.readouterr().out


def test_an_export_without_the_clients_local_layers_is_not_complete(tmp_path):
    tiny.run(tiny.llama(), run_dir=tmp_path, strategy=KeepLocal("model.norm"))
    assert not harness.export(tmp_path).complete


def test_the_sources_tokenizer_comes_along(exported, source):
    AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").save_pretrained(source)
    _, folder = exported(AutoModelForCausalLM.from_pretrained(source))
    assert AutoTokenizer.from_pretrained(folder)("hello").input_ids == [101, 7592, 102]


ADAPTERS = {
    "lora": lambda: LoraConfig(task_type="CAUSAL_LM", modules_to_save=["norm"]),
    "dora": lambda: LoraConfig(task_type="CAUSAL_LM", use_dora=True),
    "tied": lambda: LoraConfig(
        task_type="CAUSAL_LM", modules_to_save=["embed_tokens"], ensure_weight_tying=True
    ),
    "ia3": lambda: IA3Config(task_type="CAUSAL_LM"),
    "prompt": lambda: PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
}


@pytest.mark.parametrize("kind", ADAPTERS)
def test_an_adapter_holds_just_what_peft_would_save(exported, source, tmp_path, kind):
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(source), ADAPTERS[kind]())
    trained, folder = exported(model)
    assert_same(AutoPeftModelForCausalLM.from_pretrained(folder), trained, model)
    trained.save_pretrained(tmp_path / "stock", save_embedding_layers=False)
    ours, stock = (load_file(f / "adapter_model.safetensors") for f in (folder, tmp_path / "stock"))
    torch.testing.assert_close(ours, stock, rtol=0, atol=0)


@pytest.mark.parametrize("change", ["frozen_a", "frozen by hand", "unfrozen norm", "resized"])
def test_an_adapter_brings_what_its_base_lacks(exported, source, change):
    def base():
        model = AutoModelForCausalLM.from_pretrained(source)
        if change == "resized":
            model.resize_token_embeddings(40, mean_resizing=False)
        return model

    model = tiny.adapted(base())
    for name, parameter in model.named_parameters():
        if change == "frozen by hand" and "lora_A" in name:
            parameter.requires_grad_(False)
        if change == "unfrozen norm" and "norm" in name:
            parameter.requires_grad_(True)
    mode = "frozen_a" if change == "frozen_a" else "svd"
    trained, folder = exported(model, strategy=FedLoRA(mode))
    assert_same(PeftModel.from_pretrained(base(), folder), trained, model)


def test_a_quantized_base_is_neither_averaged_nor_stored(exported, source, tmp_path):
    def base():
        config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        return AutoModelForCausalLM.from_pretrained(source, quantization_config=config)

    model = tiny.adapted(base())
    trained, folder = exported(model)
    packed = [(n, p) for n, p in trained.named_parameters() if p.dtype == torch.uint8]
    assert len(packed) == 7
    assert all(torch.equal(p, model.get_parameter(name)) for name, p in packed)
    assert all(".lora_" in name for name in load_file(folder / "adapter_model.safetensors"))
    assert_same(PeftModel.from_pretrained(base(), folder), trained, model)


@pytest.mark.parametrize("adapter", [False, True])
def test_a_sentence_transformer_with_a_head(exported, adapter):
    @federate.trainer.huggingface
    def train(model: SentenceTransformer, data: Dataset) -> TrainResult:
        model(model.preprocess(["a bank"]))["sentence_embedding"].sum().backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        return TrainResult()

    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
    model[0].auto_model.embeddings.requires_grad_(False)
    if adapter:
        model.add_adapter(LoraConfig(target_modules=["query"]))
    model.append(Dense(384, 4))
    trained, folder = exported(model, train, sites=1, rounds=1)
    loaded = SentenceTransformer(str(folder))
    assert (folder / "adapter_model.safetensors").exists() == adapter
    assert (loaded.encode("a river") == trained.encode("a river")).all()
    assert (loaded.encode("a river") != model.encode("a river")).all()


WITHOUT_FEDCORE = """
import sys

sys.modules.update(fedcore=None, fedcore_adapters=None)  # Importing either now fails.

import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

loaders = {"whole": AutoModelForCausalLM, "adapter": AutoPeftModelForCausalLM}
tokens = torch.arange(16).view(2, 8)
with torch.no_grad():
    found = {name: kind.from_pretrained(name)(tokens).logits for name, kind in loaders.items()}
save_file(found, "logits.safetensors")
"""


def test_an_export_loads_where_fedcore_cannot_be_imported(tmp_path):
    tiny.llama().save_pretrained(tmp_path / "base")
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    expected = {}
    for name, model in {"whole": tiny.llama(), "adapter": tiny.adapted(base)}.items():
        run_dir = tmp_path / "runs" / name
        expected[name] = tiny.logits(tiny.run(model, run_dir=run_dir).model)
        assert main(["export", str(run_dir), "--out", str(tmp_path / name)]) == 0
    subprocess.run([sys.executable, "-c", WITHOUT_FEDCORE], cwd=tmp_path, check=True)
    torch.testing.assert_close(load_file(tmp_path / "logits.safetensors"), expected)


def test_a_model_that_cannot_be_exported_still_trains(tmp_path):
    config = PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    model = get_peft_model(tiny.llama(), config)
    weights = tiny.run(model, run_dir=tmp_path / "run").weights
    with pytest.raises(FedcoreError, match="prompt encoder"):
        export(weights, assets(model, layout_of(model)), tmp_path / "out")


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"format": 2}, NewerFormat),
        ({"files": {"../escaped": MANIFEST}}, RunDamaged),
        ({"files": {"config.json": "absent"}}, RunDamaged),
        ({"tensors": 3}, RunDamaged),
    ],
)
def test_a_bad_manifest_writes_nothing(tmp_path, change, error):
    model = tiny.llama()
    found = dict(assets(model, layout_of(model)))
    found[MANIFEST] = json.dumps({**json.loads(found[MANIFEST]), **change}).encode()
    with pytest.raises(error):
        export(model.state_dict(), found, tmp_path / "out")
    assert not list(tmp_path.iterdir())
