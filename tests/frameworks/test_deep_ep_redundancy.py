"""`EPBuffer`'s transfers of redundant experts."""

import random
from unittest import mock

import pytest
import torch

from hybrid_ep import InputError, PeerError
from hybrid_ep.extension import deep_ep
from hybrid_ep.extension.deep_ep import redundancy
from tests.frameworks.deep_ep_fixture import opened

LOCAL, SLOTS, VALUES = 2, 3, 5000


def test_the_allocators_tensors_become_real(world):
    plan = deep_ep.BufferAllocator()
    first, second = plan.allocate((3, 5), torch.uint8), plan.allocate((2, 8), torch.float32)
    assert first.is_meta
    with opened(world, "EPBuffer", lb_allocation_plan_or_num_bytes=plan) as buffer:
        first.fill_(7), second.fill_(0.5)
        assert first.tolist() == [[7] * 5] * 3 and second.tolist() == [[0.5] * 8] * 2
        assert buffer.num_lb_bytes == plan.num_bytes and buffer.lb_get_theoretical_num_sms() > 0
    with pytest.raises(InputError, match="already belongs"):
        plan.allocate((1,), torch.uint8)


def test_weights_reach_their_slots_and_gradients_their_owners(world):
    """An expert has three rows, so two loans take pieces."""
    size, device = world.bed.ranks_per_node, world.device
    node, rank = divmod(world.rank, size)
    values = torch.arange(size * LOCAL * VALUES, device=device).view(-1, VALUES).float() + node
    scales = values[:, :32].to(torch.int32)
    own = slice(rank * LOCAL, (rank + 1) * LOCAL)
    with opened(world, "EPBuffer") as buffer, mock.patch.object(redundancy, "_ROWS", 4):
        for seed in range(4):
            draw = random.Random(10 * seed + node)
            ids = [draw.randrange(-1, size * LOCAL) if seed else -1 for _ in range(size * SLOTS)]
            mapping = torch.tensor(ids, dtype=torch.int32, device=device).view(size, SLOTS)
            mine = mapping[rank].long()

            slots = [values.new_full((SLOTS, 50, 100), -1), scales.new_full((SLOTS, 32), -1)]
            event = buffer.lb_prefetch_weights(slots, [values[own], scales[own]], mapping, 2)
            event.current_stream_wait()
            for found, whole in zip(slots, (values, scales), strict=True):
                assert found.flatten(1).equal(whole[mine].where(mine[:, None] >= 0, -1))

            grads = torch.ones_like(values[own])
            buffer.lb_reduce_grads(slots[0].flatten(1), grads, mapping, 2).current_stream_wait()
            copies = values.new_tensor([ids.count(expert) for expert in range(size * LOCAL)])
            assert grads.equal((1 + values * copies[:, None])[own])


def test_a_bad_mapping_leaves_no_rank_waiting(world):
    size = world.bed.ranks_per_node
    slots, experts = (torch.zeros(rows, 8, device=world.device) for rows in (1, LOCAL))
    good = torch.zeros(size, 1, dtype=torch.int32, device=world.device)
    odd = world.rank % size == 0
    with opened(world, "EPBuffer") as buffer:
        for _ in range(2):  # Before there is an executor, and after.
            with pytest.raises(
                InputError if odd else PeerError, match="expert 99" if odd else None
            ):
                buffer.lb_prefetch_weights(slots, experts, good + 99 * odd, 2)
                buffer._redundancy._latest.check()
            buffer.lb_prefetch_weights(slots, experts + 1, good, 2).current_stream_wait()
            assert slots.eq(1).all()
