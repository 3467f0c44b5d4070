"""Building a causal language model on the meta device."""

import importlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ..errors import FxPassesError

DTYPES = ("bfloat16", "float16", "float32")
OPTIMIZERS = ("adamw", "adamw-8bit", "sgd")
MOST_POSITIONS = 2**24  # For a model that states no limit.


@dataclass
class Job:
    model: str  # A name on the Hub, a folder or a config file.
    tokens: int
    batch: int = 1
    lora: int | None = None  # The rank, on every linear layer of the blocks.
    dtype: str = DTYPES[0]
    optimizer: str = OPTIMIZERS[0]

    def state_bytes(self, trained: Sequence[torch.Tensor]) -> int:
        if self.optimizer == "sgd":
            return 0
        return 2 * sum(w.nbytes if self.optimizer == "adamw" else w.numel() for w in trained)


def build(job: Job) -> tuple[Any, int]:
    """The model in training mode, and how many positions it has."""
    if job.model.startswith(("/", ".")) and not Path(job.model).exists():
        raise FxPassesError("there is no such file or folder")
    hf = _library("transformers")
    config = hf.AutoConfig.from_pretrained(job.model, trust_remote_code=False)
    if type(config) not in hf.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise FxPassesError(
            f"it is of type {config.model_type!r}, and fit sizes only causal language "
            "models; for any other, use fxpasses.explain on the meta device"
        )
    with torch.device("meta"):
        model = hf.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, job.dtype))
        if job.lora is not None:
            peft = _library("peft")
            model = peft.get_peft_model(
                model, peft.LoraConfig(r=job.lora, target_modules="all-linear")
            )
    positions = getattr(config.get_text_config(), "max_position_embeddings", None)
    return model.train(), positions or MOST_POSITIONS


def _library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise FxPassesError(f"fit needs {error.name}: pip install {name}") from error
