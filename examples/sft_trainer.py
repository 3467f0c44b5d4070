"""TRL's SFTTrainer on DistilGPT-2 with LoRA: as it comes, and then with one more line."""

import argparse
import tempfile

import datasets
import trl
from trainers import (
    lora_model,
    parse_options,
    ragged_sequences,
    settings,
    tokenizer,
    train_and_print,
)

import fxpasses


def make_trainer(options: argparse.Namespace, folder: str) -> trl.SFTTrainer:
    return trl.SFTTrainer(
        lora_model(options.layers),
        trl.SFTConfig(folder, **settings(options)),
        train_dataset=datasets.Dataset.from_dict({"input_ids": ragged_sequences(options.length)}),
        processing_class=tokenizer(),
    )


def main() -> None:
    options = parse_options(__doc__)
    datasets.disable_progress_bars()
    with tempfile.TemporaryDirectory() as folder:
        train_and_print("defaults", make_trainer(options, folder))

        trainer = make_trainer(options, folder)
        fxpasses.prepare(trainer, options.memory_budget, compiler=options.compiler)
        train_and_print("fxpasses", trainer)


if __name__ == "__main__":
    main()
