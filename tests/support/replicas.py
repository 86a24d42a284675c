"""One of two processes that train together over gloo: `replicas.py STORE RANK`."""

import copy
import os
import sys

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import fewbits.torch as fbt


def model():
    torch.manual_seed(0)
    layers = torch.nn.Linear(16, 33), torch.nn.Tanh(), torch.nn.Linear(33, 1)  # uneven shards
    return torch.nn.Sequential(*layers).bfloat16()


def backward(network, seed):
    torch.manual_seed(seed)
    network.zero_grad()
    network(torch.randn(8, 16).bfloat16()).float().square().mean().backward()


def flat(params):
    return torch.cat([getattr(p, "full_tensor", p.detach)().flatten() for p in params]).detach()


def replicated(rank):
    network = torch.nn.parallel.DistributedDataParallel(model(), gradient_as_bucket_view=True)
    torch.manual_seed(rank)
    optimizer = fbt.optim.AdamW(network.parameters())
    for step in range(10):
        backward(network, 2 * step + rank)
        optimizer.step()
    mine = flat(network.parameters())
    dist.all_gather(both := [mine.clone(), mine.clone()], mine)
    assert torch.equal(*both)
    assert (mine != flat(model().parameters())).float().mean() > 0.9


def sharded(rank, **options):
    """The shards round as one machine does that is given the same gradients."""
    whole, parts = model(), fully_shard(model(), mesh=init_device_mesh("cpu", (2,)))
    alone, optimizer = (fbt.optim.AdamW(x.parameters(), **options) for x in (whole, parts))
    for step in range(6):
        if step == 3:
            saved = copy.deepcopy(get_optimizer_state_dict(parts, optimizer))
            parts.zero_grad()
            optimizer = fbt.optim.AdamW(parts.parameters(), **options)
            set_optimizer_state_dict(parts, optimizer, saved)
        backward(parts, 2 * step + rank)
        for param, shard in zip(whole.parameters(), parts.parameters(), strict=True):
            param.grad = shard.grad.full_tensor()
        alone.step()
        optimizer.step()
    assert torch.equal(flat(parts.parameters()), flat(whole.parameters()))
    assert not torch.equal(flat(whole.parameters()), flat(model().parameters()))


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    rank = int(sys.argv[2])
    dist.init_process_group("gloo", init_method=f"file://{sys.argv[1]}", rank=rank, world_size=2)
    replicated(rank)
    sharded(rank, update="kahan")
    sharded(rank, state_dtype="int8")
    dist.barrier()
    dist.destroy_process_group()
