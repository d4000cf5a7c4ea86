"""Trains with Accelerate or Trainer on different data in each rank, and says whether they agree."""

import os
import sys

import torch
import torch.distributed as dist


class Model(torch.nn.Linear):
    def forward(self, x):
        return {"loss": super().forward(x).square().mean()}


library, folder = sys.argv[1:]
torch.manual_seed(0)
model = Model(4, 1)
torch.manual_seed(1 + int(os.environ["RANK"]))
data = [{"x": x} for x in torch.randn(16, 4)]
if library == "trainer":
    from transformers import Trainer, TrainingArguments

    Trainer(
        model, TrainingArguments(folder, max_steps=2, learning_rate=0.1), train_dataset=data
    ).train()
else:
    from accelerate import Accelerator

    accelerator = Accelerator()
    prepared, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
    if library == "ddp":
        prepared = torch.nn.parallel.DistributedDataParallel(prepared)
    accelerator.backward(prepared(data[0]["x"].to(accelerator.device))["loss"])
    optimizer.step()
dist.all_gather_object(weights := [None, None], model.weight.tolist())
print(model.weight.device, "in step" if weights[0] == weights[1] else "apart")
