"""Architectures of transformers, made small, and PEFT's ways of adapting a model."""

import peft
import transformers as hf
from oracle import Case, features, main, tokens
from torch import nn

SMALL = {
    "vocab_size": 30,
    "hidden_size": 8,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "pad_token_id": 0,
    "num_labels": 3,
}
IMAGES = features(3, 8, 8)


def text(kind, head=hf.AutoModelForSequenceClassification, **settings):
    return lambda: head.from_config(hf.AutoConfig.for_model(kind, **SMALL | settings))


def vision(kind, **settings):
    config = hf.AutoConfig.for_model(kind, num_labels=3, **settings)
    return lambda: hf.AutoModelForImageClassification.from_config(config)


bert = text("bert")
llama = text("llama", num_key_value_heads=1)
gpt2 = text("gpt2", hf.AutoModelForCausalLM, bos_token_id=1, eos_token_id=2)
resnet = vision("resnet", embedding_size=4, hidden_sizes=[4], depths=[1], layer_type="basic")


def plain():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3))


def adapted(base, kind, **settings):
    return lambda: peft.get_peft_model(base(), kind(**settings))


def lora(base, **settings):
    return adapted(base, peft.LoraConfig, r=2, **settings)


def checkpointed():
    model = bert()
    model.gradient_checkpointing_enable()
    return model


def resized():
    model = gpt2()
    model.resize_token_embeddings(33)
    return model


def two_adapters():
    model = lora(plain, target_modules=["0"])()
    model.add_adapter("other", peft.LoraConfig(r=1, target_modules=["3"]))
    return model


def integrated():
    model = bert()
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["classifier"]))
    return model


def within_a_module():
    return nn.Sequential(lora(plain, target_modules=["0"])(), nn.Linear(3, 3))


def virtual_tokens(kind, **settings):
    return adapted(gpt2, kind, task_type="CAUSAL_LM", num_virtual_tokens=2, **settings)


def last_position(build):
    class LastPosition(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = build()

        def forward(self, x):
            return self.inner(x).logits[:, -1]

    return LastPosition


CLASSIFIER = {"task_type": "SEQ_CLS"}
VALUE = {"target_modules": ["value"], **CLASSIFIER}
FIRST = {"target_modules": ["0"]}

ZOO = {
    "bert": Case(bert, tokens),
    "bert, masked words": Case(text("bert", hf.AutoModelForMaskedLM), tokens),
    "bert, checkpointed": Case(checkpointed, tokens),
    "albert": Case(text("albert", embedding_size=4, num_hidden_layers=2), tokens),
    "deberta": Case(text("deberta-v2", pooler_hidden_size=8, relative_attention=True), tokens),
    "gpt2": Case(gpt2, tokens),
    "gpt2, resized": Case(resized, tokens),
    "llama": Case(llama, tokens),
    "mixtral": Case(text("mixtral", num_key_value_heads=1, num_local_experts=3), tokens),
    "bart": Case(
        text(
            "bart",
            hf.AutoModelForSeq2SeqLM,
            decoder_layers=1,
            decoder_attention_heads=2,
            encoder_ffn_dim=8,
            decoder_ffn_dim=8,
        ),
        tokens,
    ),
    "resnet": Case(resnet, IMAGES),
    "vit": Case(
        vision("vit", **{k: SMALL[k] for k in [*SMALL][1:5]}, image_size=8, patch_size=4), IMAGES
    ),
    "lora": Case(lora(bert, **VALUE, lora_dropout=0.1), tokens),
    "lora, biases": Case(lora(bert, **VALUE, bias="all"), tokens),
    "lora, all layers": Case(lora(llama, target_modules="all-linear", **CLASSIFIER), tokens),
    "lora, tied embedding": Case(lora(gpt2, target_modules=["wte"]), tokens),
    "lora over batch norm": Case(lora(plain, **FIRST)),
    "lora over batch norm, LocalSGD": Case(lora(plain, **FIRST), local_sgd=True),
    "lora over a resnet": Case(
        lora(resnet, target_modules=["convolution"], modules_to_save=["classifier"]), IMAGES
    ),
    "lora, saved batch norm": Case(lora(plain, **FIRST, modules_to_save=["1"])),
    "lora, two adapters": Case(two_adapters),
    "lora by transformers": Case(integrated, tokens),
    "lora within a module": Case(within_a_module),
    "dora": Case(lora(plain, **FIRST, use_dora=True)),
    "pissa": Case(lora(plain, **FIRST, init_lora_weights="pissa")),
    "adalora": Case(adapted(plain, peft.AdaLoraConfig, **FIRST, total_step=50)),
    "ia3": Case(adapted(plain, peft.IA3Config, **FIRST, feedforward_modules=[])),
    "loha": Case(adapted(plain, peft.LoHaConfig, **FIRST, r=2)),
    "lokr": Case(adapted(plain, peft.LoKrConfig, **FIRST, r=2)),
    "vera": Case(adapted(plain, peft.VeraConfig, **FIRST, r=2)),
    "oft": Case(adapted(plain, peft.OFTConfig, **FIRST, oft_block_size=2)),
    "layer norm tuning": Case(adapted(llama, peft.LNTuningConfig, **CLASSIFIER), tokens),
    "prompt tuning": Case(virtual_tokens(peft.PromptTuningConfig), tokens),
    "prefix tuning": Case(last_position(virtual_tokens(peft.PrefixTuningConfig)), tokens),
}

if __name__ == "__main__":
    main(ZOO)
