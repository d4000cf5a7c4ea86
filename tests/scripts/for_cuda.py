"""Trains in the styles of well-known repositories, and prints the losses of the first rank."""

import io
import json
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

RANK, IS_DISTRIBUTED = int(os.environ.get("LOCAL_RANK", 0)), "WORLD_SIZE" in os.environ


def by_strings():
    """The device is a string that the script tests, and the model is made there and compiled."""
    device = f"cuda:{RANK}" if torch.cuda.is_available() else "cpu"
    kind = "cuda" if "cuda" in device else "cpu"
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = True
    dtype = torch.bfloat16 if torch.cuda.is_bf16_supported() else torch.float16
    with torch.device(kind):
        raw = nn.Sequential(nn.Embedding(8, 8), nn.Dropout(0.1), nn.Linear(8, 8))
    optimizer = torch.optim.AdamW(raw.parameters(), 0.1, fused=kind == "cuda")
    model = torch.compile(raw, mode="reduce-overhead")
    model = DistributedDataParallel(model, device_ids=[RANK]) if IS_DISTRIBUTED else model
    for _ in range(3):
        tokens = torch.randint(8, (4,)).pin_memory().to(device, non_blocking=True)
        with torch.amp.autocast(device_type=kind, dtype=dtype):
            logits = model(tokens)
            loss = F.cross_entropy(logits, tokens)
        assert logits.dtype == dtype
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.save(raw.state_dict(), saved := io.BytesIO())
        raw.load_state_dict(torch.load(io.BytesIO(saved.getvalue()), map_location=device))
        yield loss.item()


def by_methods():
    """Everything is moved with `.cuda`, and mixed precision has its older spelling."""
    model = nn.Linear(4, 2).cuda(RANK)
    model = DistributedDataParallel(model, device_ids=[RANK]) if IS_DISTRIBUTED else model
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.cuda.amp.GradScaler(8.0)
    generator = torch.Generator("cuda").manual_seed(RANK)
    for _ in range(3):
        x = torch.randn(4, 4).cuda(RANK, non_blocking=True)
        with torch.cuda.amp.autocast():
            loss = F.mse_loss(model(x), torch.randn(4, 2, device=RANK, generator=generator))
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        total = torch.cuda.FloatTensor([loss.item()])
        if torch.accelerator.current_accelerator().type == "cuda" and IS_DISTRIBUTED:
            dist.all_reduce(total)
        torch.cuda.synchronize()
        yield total.item()


if __name__ == "__main__":
    if IS_DISTRIBUTED:
        dist.init_process_group("nccl", device_id=torch.device("cuda", RANK))
    torch.cuda.set_device(RANK)
    torch.manual_seed(RANK)
    torch.cuda.manual_seed(10 + RANK)
    losses = [*by_strings(), *by_methods()]
    if IS_DISTRIBUTED:
        dist.barrier(device_ids=[RANK])
        dist.destroy_process_group()
    if RANK == 0:
        print(json.dumps(losses))
