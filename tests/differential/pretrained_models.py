"""Architectures of transformers, made small, and PEFT's ways of adapting a model."""

import peft
import torch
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


def ended(count):
    return tokens(count).index_fill(1, torch.tensor(5), 2)


def growing_rope():
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}
    return text("llama", num_key_value_heads=1, max_position_embeddings=4, rope_parameters=rope)()


def wav2vec2():
    front = {"conv_dim": [4], "conv_stride": [5], "conv_kernel": [10], "mask_time_prob": 0.0}
    rest = {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2, "layerdrop": 0.0}
    return text("wav2vec2", hf.AutoModelForAudioClassification, **front, **rest)()


adalora = adapted(
    plain, peft.AdaLoraConfig, target_modules=["0"], total_step=50, init_r=4, target_r=2
)


def reallocate(model):
    if model.base_model.model[0].lora_E["default"].grad is not None:
        model.base_model.update_and_allocate(10)


def merge(model):
    layer = model.base_model.model[0]
    layer.base_layer.weight.data += layer.get_delta_weight("default").detach()


def merge_and_part(model):
    model.merge_adapter()
    model.unmerge_adapter()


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
    "t5": Case(
        text("t5", d_kv=4, d_ff=8, num_layers=1, eos_token_id=2, decoder_start_token_id=0), ended
    ),
    "mamba": Case(text("mamba", hf.AutoModelForCausalLM, state_size=2), tokens),
    "distilbert, sinusoidal": Case(
        text("distilbert", hidden_dim=8, sinusoidal_pos_embds=True), tokens
    ),
    "i-bert": Case(text("ibert", quant_mode=True), tokens, warns="update-rejected"),
    "llama, growing rope": Case(growing_rope, tokens, warns="attribute-changed"),
    "gemma": Case(text("gemma2", num_key_value_heads=1, head_dim=4), tokens),
    "wav2vec2": Case(wav2vec2, features(200)),
    "swin": Case(
        vision(
            "swin",
            image_size=8,
            patch_size=2,
            embed_dim=4,
            depths=[2],
            num_heads=[1],
            window_size=2,
        ),
        IMAGES,
    ),
    "convnext": Case(vision("convnext", num_stages=1, hidden_sizes=[4], depths=[1]), IMAGES),
    "adalora, reallocated": Case(adalora, between=reallocate, warns="attribute-changed"),
    "lora, merged as it goes": Case(lora(plain, **FIRST), between=merge, warns="frozen-changed"),
    "lora, merged and parted": Case(
        lora(plain, **FIRST), between=merge_and_part, warns="frozen-changed"
    ),
    "lora, adapters in turn": Case(
        two_adapters, between=lambda model: model.set_adapter("other"), warns="frozen-changed"
    ),
    "trainable tokens": Case(
        adapted(gpt2, peft.TrainableTokensConfig, token_indices=[3, 4, 5], target_modules=["wte"]),
        tokens,
    ),
    "p-tuning": Case(virtual_tokens(peft.PromptEncoderConfig, encoder_hidden_size=4), tokens),
    "fourierft": Case(adapted(plain, peft.FourierFTConfig, **FIRST, n_frequency=8)),
    "hra": Case(adapted(plain, peft.HRAConfig, **FIRST, r=2)),
    "vb-lora": Case(
        adapted(plain, peft.VBLoRAConfig, **FIRST, r=2, num_vectors=4, vector_length=4)
    ),
    "randlora": Case(adapted(plain, peft.RandLoraConfig, **FIRST, r=2)),
    "shira": Case(adapted(plain, peft.ShiraConfig, **FIRST, r=1, random_seed=0)),
    "miss": Case(adapted(plain, peft.MissConfig, **FIRST, r=2)),
    "c3a": Case(adapted(plain, peft.C3AConfig, **FIRST, block_size=2)),
}

if __name__ == "__main__":
    main(ZOO)
