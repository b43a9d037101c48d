"""Two steps in two processes on gloo, under DDP and under FSDP with checkpointing. Each result is saved."""

import multiprocessing
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from specloom import module


def train(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    for kind in ("ddp", "fsdp"):
        model = module(folder / "base").train()
        if kind == "ddp":
            wrapped = torch.nn.parallel.DistributedDataParallel(model)
        else:
            model.gradient_checkpointing_enable()
            mesh = init_device_mesh("cpu", (2,))
            for layer in model.model.layers:
                fully_shard(layer, mesh=mesh)
            wrapped = fully_shard(model, mesh=mesh)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(2):
            ids = torch.arange(step, 40 + step).view(2, 20)[rank, None]
            optimizer.zero_grad()
            wrapped(ids, labels=ids).loss.backward()
            optimizer.step()
        model.save_pretrained(folder / kind)
    dist.destroy_process_group()


if __name__ == "__main__":
    context = multiprocessing.get_context("fork")  # the imports are then done once
    ranks = [context.Process(target=train, args=(rank, Path(sys.argv[1]))) for rank in range(2)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    sys.exit(any(process.exitcode for process in ranks))
