"""Training jobs at the widths and batch sizes of a GPU, with random weights and the depth cut.

To add a row to every GPU benchmark, write a function from a `Size` to a `Job`; list it in `JOBS`.
"""

import argparse
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from .workloads import image_classifier, language_model, trainable

SMALL = 16  # The divisor of a rehearsal's sizes.


class Size(NamedTuple):
    layers: int = 2
    divisor: int = 1

    def __call__(self, real: int) -> int:
        return real // self.divisor

    def __str__(self) -> str:
        depth = f"depth cut to {self.layers}"
        return depth if self.divisor == 1 else f"{depth}, sizes divided by {self.divisor}"


class Job(NamedTuple):
    function: Callable[..., Any]  # Returns the loss, or a tuple that starts with it.
    args: tuple[torch.Tensor, ...]
    leaves: list[torch.Tensor]
    blocks: Sequence[nn.Module]  # What checkpointing repeats.
    classes: int  # A kernel on tensors this wide is part of the loss. 0 where the head is narrow.
    has_dropout: bool = False
    accumulates: bool = False  # Whether a step finds the last one's gradients in `.grad`.

    def forward(self, function: Callable[..., Any]) -> torch.Tensor:
        out = function(*self.args)
        return out[0] if isinstance(out, tuple) else out

    def step(self, function: Callable[..., Any]) -> None:
        """Unless the job accumulates, the next step has to allocate its gradients anew."""
        self.forward(function).backward()
        self.drop_gradients()

    def drop_gradients(self) -> None:
        for leaf in self.leaves:
            if self.accumulates and leaf.grad is not None:
                leaf.grad.zero_()
            else:
                leaf.grad = None

    def checkpointed(self, *args: torch.Tensor) -> Any:
        """`function`, with each block checkpointed for this call alone."""
        for block in self.blocks:
            block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
        try:
            return self.function(*args)
        finally:
            for block in self.blocks:
                del block.forward


def layers_of(model: nn.Module) -> list[nn.Module]:
    return [m for m in model.modules() if isinstance(m, GradientCheckpointingLayer)]


def causal_job(model: nn.Module, batch: int, length: int) -> Job:
    return Job(*language_model(model, batch, length), layers_of(model), model.config.vocab_size)


def llama_model(size: Size) -> nn.Module:
    config = hf.LlamaConfig(
        hidden_size=size(4096),
        intermediate_size=size(14336),
        num_hidden_layers=size.layers,
        num_attention_heads=32,
        num_key_value_heads=8,
        vocab_size=size(128256),
        use_cache=False,
    )
    return hf.LlamaForCausalLM(config)


def llama_8b(size: Size) -> Job:
    """All weights of Llama 3 8B, on 4 by 2048 tokens."""
    return causal_job(llama_model(size), 4, size(2048))


def llama_8b_lora(size: Size, batch: int = 4, length: int = 2048) -> Job:
    """The same, with LoRA of rank 16 on every linear layer of the blocks."""
    import peft

    lora = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
    return causal_job(peft.get_peft_model(llama_model(size), lora), batch, size(length))


def llama_8b_long(size: Size) -> Job:
    """The same LoRA on one row of 16,384 tokens, with three times the layers."""
    return llama_8b_lora(size._replace(layers=3 * size.layers), 1, 16384)


def llama_8b_accumulating(size: Size) -> Job:
    """All weights of Llama 3 8B, on 2048 tokens, with four times the layers and gradients kept."""
    model = llama_model(size._replace(layers=4 * size.layers))
    return causal_job(model, 1, size(2048))._replace(accumulates=True)


def qwen_05b(size: Size) -> Job:
    """All weights of Qwen2.5 0.5B, whose head is its embedding, on 4 by 1024 tokens."""
    config = hf.Qwen2Config(
        hidden_size=size(896),
        intermediate_size=size(4864),
        num_hidden_layers=size.layers,
        num_attention_heads=14,
        num_key_value_heads=2,
        vocab_size=size(151936),
        tie_word_embeddings=True,
        use_cache=False,
    )
    return causal_job(hf.Qwen2ForCausalLM(config), 4, size(1024))


def large_encoder(size: Size) -> dict[str, int]:
    return {
        "hidden_size": size(1024),
        "intermediate_size": size(4096),
        "num_hidden_layers": size.layers,
        "num_attention_heads": 16,
    }


def bert_large(size: Size) -> Job:
    """A classifier on BERT-large, dropout on, on 32 by 512 tokens."""
    config = hf.BertConfig(**large_encoder(size), vocab_size=size(30522))
    model = hf.BertForSequenceClassification(config).train()
    args = torch.randint(config.vocab_size, (32, size(512))), torch.randint(2, (32,))

    def loss(tokens: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(model(tokens).logits, labels)

    return Job(loss, args, trainable(model), layers_of(model), classes=0, has_dropout=True)


def vit_large(size: Size) -> Job:
    """ViT-L/16 on 64 images."""
    model = hf.ViTForImageClassification(hf.ViTConfig(**large_encoder(size), num_labels=1000))
    return Job(*image_classifier(model, size(64)), layers_of(model), classes=0)


def resnet_50(size: Size) -> Job:
    """ResNet-50 on 256 images. The depth bounds the blocks of each stage: 6 leaves it whole."""
    config = hf.ResNetConfig(
        embedding_size=size(64),
        hidden_sizes=[size(width) for width in (256, 512, 1024, 2048)],
        depths=[min(depth, size.layers) for depth in (3, 4, 6, 3)],
        num_labels=1000,
    )
    model = hf.ResNetForImageClassification(config)
    blocks = [block for stage in model.resnet.encoder.stages for block in stage.layers]
    return Job(*image_classifier(model, size(256)), blocks, classes=0)


class HeadWithLoss(nn.Linear):
    def forward(self, hidden: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(super().forward(hidden).float(), labels)


def head(rows: int, width: int, classes: int, size: Size) -> Job:
    """A trained head and its cross-entropy."""
    model = HeadWithLoss(size(width), size(classes), bias=False)
    hidden = torch.randn(size(rows), size(width), requires_grad=True)
    args = hidden, torch.randint(size(classes), (size(rows),))
    return Job(lambda x, y: model(x, y), args, [hidden, model.weight], [model], size(classes))


HEADS = [(8192, 4096, 128256), (4608, 4096, 128256), (2048, 896, 151936)]
LLAMAS = llama_8b_lora, llama_8b_long, llama_8b, llama_8b_accumulating
MODELS = *LLAMAS, qwen_05b, bert_large, vit_large, resnet_50
JOBS: dict[str, Callable[[Size], Job]] = {
    **{"head_{}x{}x{}".format(*shape): functools.partial(head, *shape) for shape in HEADS},
    **{model.__name__: model for model in MODELS},
}


def build(name: str, size: Size, device: str, dtype: torch.dtype = torch.bfloat16) -> Job:
    torch.manual_seed(0)
    default = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        with torch.device(device):
            return JOBS[name](size)
    finally:
        torch.set_default_dtype(default)


def add_job_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(JOBS)}")
    parser.add_argument("--layers", type=int, default=Size().layers, help="the models' depth")
    parser.add_argument("--small", action="store_true", help=f"divide the sizes by {SMALL}")


def chosen_jobs(
    parser: argparse.ArgumentParser, options: argparse.Namespace
) -> tuple[list[str], Size]:
    if unknown := set(options.rows) - set(JOBS):
        parser.error(f"unknown rows {sorted(unknown)}; choose from {', '.join(JOBS)}")
    if options.layers < 1:
        parser.error("--layers must be at least 1")
    return options.rows or list(JOBS), Size(options.layers, SMALL if options.small else 1)
