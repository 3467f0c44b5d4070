"""TRL's SFTTrainer on DistilGPT-2 with LoRA: its defaults, and then a memory budget.

By default TRL checkpoints every block and runs the head in tiles. A budget replaces both.
"""

import tempfile

import datasets
import torch
import trl
from trainers import lora_model, parse_options, sequences, settings, train_and_print

import fxpasses


def loss_of(model, inputs, count):
    """It returns no logits, so they are never whole."""
    return model(**inputs, use_cache=False, num_items_in_batch=count).loss


class BudgetedTrainer(trl.SFTTrainer):
    """It trains on the model's own loss, and so logs no entropy or accuracy while training."""

    def __init__(self, *args, backend, **kwargs):
        super().__init__(*args, **kwargs)
        self.loss_of = torch.compile(loss_of, backend=backend)

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        if not model.training:
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        loss = self.loss_of(model, inputs, num_items_in_batch)
        # The count is then that of all ranks, whose gradients are averaged.
        is_shared = self.args.average_tokens_across_devices and num_items_in_batch is not None
        return loss * self.accelerator.num_processes if is_shared else loss


def main() -> None:
    options = parse_options(__doc__)
    datasets.disable_progress_bars()
    data = datasets.Dataset.from_dict({"input_ids": sequences(options.length)})
    with tempfile.TemporaryDirectory() as folder:
        config = trl.SFTConfig(folder, **settings(options))
        train_and_print(
            "defaults", trl.SFTTrainer(lora_model(options.layers), config, train_dataset=data)
        )

        # Before transformers 5.23, the setting is `gradient_checkpointing`.
        config = trl.SFTConfig(folder, **settings(options), activation_checkpointing=False)
        backend = fxpasses.Backend(compiler=options.compiler, memory_budget=options.memory_budget)
        trainer = BudgetedTrainer(
            lora_model(options.layers), config, train_dataset=data, backend=backend
        )
        train_and_print("fxpasses", trainer)


if __name__ == "__main__":
    main()
