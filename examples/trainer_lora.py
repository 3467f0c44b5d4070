"""Hugging Face's Trainer on DistilGPT-2 with LoRA: its defaults, and then a memory budget."""

import tempfile

import transformers as hf
from trainers import lora_model, parse_options, sequences, settings, train_and_print

import fxpasses


def main() -> None:
    options = parse_options(__doc__)
    data = [{"input_ids": row, "labels": row} for row in sequences(options.length)]
    with tempfile.TemporaryDirectory() as folder:
        arguments = hf.TrainingArguments(folder, **settings(options))
        train_and_print(
            "defaults", hf.Trainer(lora_model(options.layers), arguments, train_dataset=data)
        )

        model = lora_model(options.layers)
        # Trainer's own `torch_compile_backend` takes only PyTorch's names. With Inductor, this is
        # model.compile(backend="fxpasses", options={"memory_budget": ...}).
        model.compile(
            backend=fxpasses.Backend(compiler=options.compiler, memory_budget=options.memory_budget)
        )
        train_and_print("fxpasses", hf.Trainer(model, arguments, train_dataset=data))


if __name__ == "__main__":
    main()
