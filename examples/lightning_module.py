"""Lightning on DistilGPT-2 with LoRA: as it comes, and then with one more line."""

import argparse
import contextlib

import lightning
import torch
import transformers as hf
from trainers import Steps, lora_model, parse_options, ragged_sequences, tokenizer

import fxpasses


class LanguageModel(lightning.LightningModule):
    def __init__(self, layers: int) -> None:
        super().__init__()
        self.model = lora_model(layers).train()

    def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        loss = self.model(**batch).loss
        self.log("loss", loss)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW([each for each in self.parameters() if each.requires_grad])


class Measuring(lightning.Callback):
    def __init__(self) -> None:
        self.steps, self._step = Steps(), contextlib.ExitStack()

    def on_train_batch_start(self, *_: object) -> None:
        self._step.enter_context(self.steps.measuring())

    def on_train_batch_end(self, trainer: lightning.Trainer, *_: object) -> None:
        self._step.close()
        self.steps.losses.append(trainer.callback_metrics["loss"])


def fit_and_print(name: str, module: LanguageModel, options: argparse.Namespace) -> None:
    data = [{"input_ids": row} for row in ragged_sequences(options.length)]
    collator, measuring = hf.DataCollatorForLanguageModeling(tokenizer(), mlm=False), Measuring()
    lightning.Trainer(
        devices=1,
        max_steps=options.steps,
        callbacks=measuring,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(module, torch.utils.data.DataLoader(data, 2, collate_fn=collator))
    measuring.steps.show(name)


def main() -> None:
    options = parse_options(__doc__)
    fit_and_print("defaults", LanguageModel(options.layers), options)

    module = LanguageModel(options.layers)
    fxpasses.prepare(module, options.memory_budget, compiler=options.compiler)
    fit_and_print("fxpasses", module, options)


if __name__ == "__main__":
    main()
