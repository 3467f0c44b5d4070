"""`"auto"` with a capped allocator. These read no values, so the simulator can run them."""

import gc

import pytest
import torch

import fxpasses

from ..integrations.jobs import arguments, graphs, hf, llama

pytestmark = pytest.mark.inductor

GIB = 2**30
SIZES = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 8}


@pytest.fixture
def card(device):
    if device != "cuda":
        pytest.skip("it needs CUDA, real or simulated")
    gc.collect()
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction(min(1.0, 5 * GIB / total))
    torch.cuda.reset_peak_memory_stats()
    with torch.device("cpu"):  # A data loader makes its tensors there.
        yield 5 * GIB
    torch.cuda.set_per_process_memory_fraction(1.0)


def trainer_on(lengths, folder):
    with torch.device("cuda"):
        model = llama(32000, 12, **SIZES).bfloat16()
    rows = (torch.ones(length, dtype=torch.int64) for length in lengths for _ in range(4))
    data = [{"input_ids": row, "attention_mask": row, "labels": row} for row in rows]
    changes = {"use_cpu": False, "per_device_train_batch_size": 4, "dataloader_pin_memory": False}
    return hf.Trainer(model, hf.TrainingArguments(**arguments(folder, **changes)), None, data)


def test_a_trainer_fills_the_card_on_any_step_and_refuses_what_cannot_fit(card, tmp_path):
    lengths = [3000, 4096, 17, 2501, 4096, 1000, 3333, 5000, 4096]
    with pytest.raises(torch.OutOfMemoryError):
        trainer_on(lengths, tmp_path).train()
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()

    before = graphs()
    trainer = fxpasses.prepare(trainer_on(lengths, tmp_path))
    trainer.train()
    assert graphs() - before <= 3
    assert torch.cuda.max_memory_allocated() > 0.75 * card

    batch = torch.ones(64, 4096, dtype=torch.int64, device="cuda")

    def step(rows):
        names = "input_ids", "attention_mask", "labels"
        inputs = {name: batch[:rows].clone() for name in names}
        trainer.training_step(trainer.model, inputs, batch.sum())

    failures = torch.cuda.memory_stats()["num_ooms"]
    with pytest.raises(fxpasses.MemoryBudgetError) as refused:
        step(64)
    assert refused.value.largest_batch >= 4
    step(refused.value.largest_batch)
    assert torch.cuda.memory_stats()["num_ooms"] == failures
