"""torch.distributed operations that also work without a process group."""

import torch.distributed as distributed
from torch import Tensor


def get_rank() -> int:
    return distributed.get_rank() if distributed.is_initialized() else 0


def get_world_size() -> int:
    return distributed.get_world_size() if distributed.is_initialized() else 1


def all_reduce_sum(tensor: Tensor) -> Tensor:
    """Sum `tensor` over all ranks, in place."""
    if get_world_size() > 1:
        distributed.all_reduce(tensor)
    return tensor


def broadcast_object[T](value: T) -> T:
    """Return the `value` of rank 0. Other ranks block until it calls this."""
    objects = [value]
    if get_world_size() > 1:
        distributed.broadcast_object_list(objects)
    return objects[0]
