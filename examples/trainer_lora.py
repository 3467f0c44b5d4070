"""Hugging Face's Trainer on a PEFT LoRA model, with and without fxpasses.

The model is a small Llama with random weights, so nothing is downloaded.
"""

import argparse
import tempfile

import peft
import torch
import transformers as hf

import fxpasses


def lora_model() -> torch.nn.Module:
    hf.set_seed(0)
    config = hf.LlamaConfig(
        vocab_size=4096,
        hidden_size=64,
        intermediate_size=192,
        num_hidden_layers=2,
        num_attention_heads=4,
        use_cache=False,
    )
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=8, target_modules=["q_proj", "v_proj"])
    return peft.get_peft_model(hf.LlamaForCausalLM(config), lora)


def train(model: torch.nn.Module) -> list[float]:
    rows = [(start + torch.arange(256)) % 16 for start in range(64)]
    with tempfile.TemporaryDirectory() as folder:
        arguments = hf.TrainingArguments(
            folder,
            max_steps=4,
            per_device_train_batch_size=8,
            gradient_accumulation_steps=2,
            learning_rate=1e-2,
            logging_steps=1,
            disable_tqdm=True,
            report_to="none",
        )
        data = [{"input_ids": row, "labels": row} for row in rows]
        trainer = hf.Trainer(model, arguments, train_dataset=data)
        trainer.remove_callback(hf.PrinterCallback)
        trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compiler", default="inductor", choices=["inductor", "eager"])
    backend = fxpasses.Backend(compiler=parser.parse_args().compiler)
    model = lora_model()
    # Trainer's own `torch_compile_backend` takes only PyTorch's names. Without the report, this
    # line is model.compile(backend="fxpasses").
    model.compile(backend=backend)
    losses = {"eager": train(lora_model()), "fxpasses": train(model)}
    print(backend.report, end="\n\n")
    for name, values in losses.items():
        print(f"{name:8}", *(f"{loss:.5f}" for loss in values))


if __name__ == "__main__":
    main()
