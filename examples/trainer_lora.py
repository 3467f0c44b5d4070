"""Hugging Face's Trainer on DistilGPT-2 with LoRA: as it comes, and then with one more line."""

import argparse
import tempfile

import transformers as hf
from trainers import (
    lora_model,
    parse_options,
    ragged_sequences,
    settings,
    tokenizer,
    train_and_print,
)

import fxpasses


def make_trainer(options: argparse.Namespace, folder: str) -> hf.Trainer:
    return hf.Trainer(
        lora_model(options.layers),
        hf.TrainingArguments(folder, **settings(options)),
        hf.DataCollatorForLanguageModeling(tokenizer(), mlm=False),
        train_dataset=[{"input_ids": row} for row in ragged_sequences(options.length)],
    )


def main() -> None:
    options = parse_options(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        train_and_print("defaults", make_trainer(options, folder))

        trainer = make_trainer(options, folder)
        fxpasses.prepare(trainer, options.memory_budget, compiler=options.compiler)
        train_and_print("fxpasses", trainer)


if __name__ == "__main__":
    main()
