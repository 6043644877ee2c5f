"""Stands in for NCCL itself: tensors go through the store at which vLLM's ranks meet. The rest is vLLM's."""

import torch
from vllm.distributed.utils import StatelessProcessGroup
from vllm.distributed.weight_transfer import nccl_common, nccl_engine


class Communicator:
    def __init__(self, address, port, rank, world_size, device):
        self.rank, self.world_size, self.device = rank, world_size, torch.device("cpu")
        self.group = StatelessProcessGroup.create(address, port, rank, world_size, store_timeout=120)
        assert self.group.all_gather_obj(rank) == list(range(world_size))

    def destroy(self):
        del self.group


def send(iterator, group, src, **_):
    for _, tensor in iterator:
        group.group.broadcast_obj(tensor, src)


def receive(iterator, group, src, post_unpack_func, **_):
    post_unpack_func([(name, group.group.broadcast_obj(None, src)) for name, _ in iterator])


def install(replace=setattr):
    replace(torch.accelerator, "current_device_index", lambda: 0)
    replace(nccl_common, "stateless_init_process_group", Communicator)
    replace(nccl_engine, "packed_nccl_broadcast_producer", send)
    replace(nccl_engine, "packed_nccl_broadcast_consumer", receive)
