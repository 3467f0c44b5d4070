"""Under torchrun: a prepared step has the gradients of one process."""

import copy
import sys
import tempfile

import accelerate
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import fxpasses
from benchmarks.measure import peak_of
from tests.integrations.jobs import arguments, graphs, hf, llama, with_lora

CLASSES, LENGTH = 8000, 256


def assert_gradients(gradients, single, batch):
    single(batch, labels=batch).loss.backward()
    expected = [weight.grad for weight in single.parameters() if weight.requires_grad]
    torch.testing.assert_close(gradients, expected, rtol=1e-3, atol=1e-6)


def gradients_of(model):
    found = (weight.grad for weight in model.parameters() if weight.requires_grad)
    return [getattr(each, "full_tensor", each.clone)() for each in found]


def trainer_ddp(batch, adapt=lambda model: model):
    single, seen, before = adapt(llama(CLASSES)), [], graphs()

    class Gradients(hf.TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            seen.extend(gradients_of(model))

    with tempfile.TemporaryDirectory() as folder:
        settings = hf.TrainingArguments(**arguments(folder, max_grad_norm=0, ddp_backend="gloo"))
        data = [{"input_ids": row, "labels": row} for row in batch]
        trainer = hf.Trainer(copy.deepcopy(single), settings, None, data, callbacks=[Gradients()])
        fxpasses.prepare(trainer, compiler="eager").train()
    assert isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)
    assert_gradients(seen, single, batch)
    inputs, count = {"input_ids": batch[:2], "labels": batch[:2]}, torch.tensor(9)
    peak = peak_of(lambda: trainer.training_step(trainer.model_wrapped, dict(inputs), count))
    assert peak < 2 * LENGTH * CLASSES * 4
    assert graphs() - before <= 2


def trainer_ddp_lora(batch):
    trainer_ddp(batch, with_lora)


def accelerate_ddp(batch):
    steps = (
        accelerate.Accelerator(cpu=True).prepare,
        lambda m: fxpasses.prepare(m, compiler="eager"),
    )
    share = (batch := batch % 64).chunk(2)[dist.get_rank()]
    for first, second in steps, steps[::-1]:
        single = llama()
        model = second(first(copy.deepcopy(single)))
        assert isinstance(model, torch.nn.parallel.DistributedDataParallel)
        before = graphs()
        model(share, labels=share).loss.backward()
        assert_gradients(gradients_of(model), single, batch)
        assert graphs() > before


def fsdp2(batch):
    single, before = llama(layers=3), graphs()
    model, mesh = (
        fxpasses.prepare(copy.deepcopy(single), compiler="eager"),
        init_device_mesh("cpu", (2,)),
    )
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    for length in 5, LENGTH:
        share = (tokens := batch[:, :length] % 64).chunk(2)[dist.get_rank()]
        model(share, torch.ones_like(share), labels=share).loss.backward()
        assert_gradients(gradients_of(model), single, tokens)
    assert graphs() - before <= 3


if __name__ == "__main__":
    accelerate.PartialState(cpu=True, backend="gloo")
    for name in sys.argv[1:]:
        hf.set_seed(0)
        globals()[name](torch.randint(3, CLASSES, (4, LENGTH)))
        print(name, "passed")
    dist.destroy_process_group()
