"""Deep models as people train them when memory is short. Weights are random.

Each returns what a workload does.
"""

import peft
import torch
import torch.nn.functional as F
import transformers as hf

from .workloads import WORKLOADS, trainable


def decoder_sizes(width, layers, vocabulary):
    return {
        "hidden_size": width,
        "intermediate_size": width * 3,
        "num_hidden_layers": layers,
        "num_attention_heads": width // 64,
        "num_key_value_heads": 2,
        "vocab_size": vocabulary,
        "use_cache": False,
    }


def padded_tokens(vocabulary, batch, length):
    tokens = torch.randint(vocabulary, (batch, length))
    ends = torch.linspace(length, 0.7 * length, batch)[:, None]
    return tokens, (torch.arange(length) < ends).long()


def sft_lora():
    """LoRA on every linear layer of a Llama, on a padded batch."""
    base = hf.LlamaForCausalLM(hf.LlamaConfig(**decoder_sizes(384, 8, 16000)))
    lora = peft.LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(base, lora).train()

    def loss(x, mask):
        return model(input_ids=x, attention_mask=mask, labels=x.masked_fill(mask == 0, -100)).loss

    return loss, padded_tokens(16000, 4, 512), trainable(model)


def long_context():
    """Every weight of a Llama, on one long sequence."""
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**decoder_sizes(256, 8, 8000))).train()
    batch = (torch.randint(8000, (1, 4096)),)
    return lambda x: model(input_ids=x, labels=x).loss, batch, trainable(model)


def preference():
    """Direct preference optimization of a Qwen3, on pairs of answers."""
    config = hf.Qwen3Config(**decoder_sizes(256, 8, 16000), head_dim=64)
    model = hf.Qwen3ForCausalLM(config).train()

    def loss(x, mask):
        logits = model(input_ids=x, attention_mask=mask).logits[:, :-1]
        each = logits.log_softmax(-1).gather(-1, x[:, 1:, None]).squeeze(-1)
        chosen, rejected = (each * mask[:, 1:]).sum(-1).chunk(2)
        return -F.logsigmoid(0.002 * (chosen - rejected)).mean()

    return loss, padded_tokens(16000, 6, 512), trainable(model)


def bert():
    """A classifier on long texts, dropout on."""
    config = hf.BertConfig(
        hidden_size=256,
        intermediate_size=1024,
        num_hidden_layers=8,
        num_attention_heads=4,
        vocab_size=8000,
    )
    model = hf.BertForSequenceClassification(config).train()
    batch = torch.randint(8000, (8, 512)), torch.randint(2, (8,))
    return lambda x, y: F.cross_entropy(model(x).logits, y), batch, trainable(model)


def vit():
    """ViT-Ti."""
    config = hf.ViTConfig(hidden_size=192, intermediate_size=768, num_attention_heads=3)
    model = hf.ViTForImageClassification(config).train()
    batch = torch.randn(32, 3, 224, 224), torch.randint(2, (32,))
    return lambda x, y: F.cross_entropy(model(x).logits, y), batch, trainable(model)


def resnet():
    """ResNet-50."""
    model = hf.ResNetForImageClassification(hf.ResNetConfig()).train()
    batch = torch.randn(16, 3, 224, 224), torch.randint(2, (16,))
    return lambda x, y: F.cross_entropy(model(x).logits, y), batch, trainable(model)


JOBS = {f.__name__: f for f in (sft_lora, long_context, preference, bert, vit, resnet)}
MODELS = {f"deep_{name}": build for name, build in JOBS.items()} | WORKLOADS
