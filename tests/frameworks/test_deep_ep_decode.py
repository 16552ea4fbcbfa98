"""What servers rely on in low-latency mode: hooks that overlap, and queries that do not wait."""

import uuid
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from hybrid_ep import CapacityError, Executor, InputError, PeerError
from hybrid_ep.extension.deep_ep import Buffer, internals, low_latency
from hybrid_ep.extension.deep_ep.entry import _OPEN
from tests.frameworks.deep_ep_fixture import (
    HIDDEN,
    LOCAL,
    TOP_K,
    Batch,
    decode,
    decode_trip,
    opened,
)
from tests.suite.format_oracle import nvfp4
from tests.support.tensor_kinds import READABLE

MOST = 8
on_kernels = pytest.mark.only(when=lambda bed: bed.has_kernels)
on_gpu = pytest.mark.only(when=lambda bed: bed.has_kernels and bed.cuda)


@pytest.mark.only(when=lambda bed: bed.cuda or not bed.has_kernels)
def test_nvfp4_rows_have_deep_eps_layouts(world):
    batch, most = Batch(world), 70
    inverse = torch.full((LOCAL,), 8.0, device=world.device)
    codes, scales = (tensor.view(torch.uint8) for tensor in nvfp4(batch.all_x.cpu(), 1 / 8))
    column = torch.arange(scales.shape[1])
    with opened(world, "Buffer") as buffer:
        for given, later in ((inverse[0], False), (inverse, True)):
            options = {"use_nvfp4": True, "x_global_scale": given, "return_recv_hook": later}
            (rows, tiles), counts, _, _, hook = decode(buffer, batch, most, **options)
            if later:
                hook()
            height = world.size * most
            assert (rows.shape, rows.dtype) == ((height, HIDDEN // 2, LOCAL), torch.uint8)
            assert tiles.shape == (32, 4, -(-height // 128), 4, -(-HIDDEN // 64), LOCAL)
            assert tiles.dtype == torch.float8_e4m3fn and counts.tolist() == batch.counts
            assert rows.permute(2, 0, 1).is_contiguous()
            assert tiles.permute(5, 2, 4, 0, 1, 3).is_contiguous()
            for expert, cells in enumerate(batch.by_expert):
                tokens, row = cells[:, 0].cpu(), torch.arange(len(cells))[:, None]
                place = (row % 32, row // 32 % 4, row // 128, column % 4, column // 4, expert)
                assert torch.equal(rows[: len(cells), :, expert].cpu(), codes[tokens])
                assert torch.equal(tiles.view(torch.uint8).cpu()[place], scales[tokens])
        for message, options in [
            ("needs x_global_scale", {}),
            ("use_fp8=False", {"use_fp8": True, "x_global_scale": inverse}),
            ("global_scale is zero, negative", {"x_global_scale": inverse.cumsum(0)}),
        ]:
            with pytest.raises(InputError, match=message):
                for _ in range(2):  # A later call raises what a kernel has found.
                    decode(buffer, batch, most, use_nvfp4=True, **options)
                    if world.bed.cuda:
                        torch.cuda.synchronize()


def test_the_inputs_of_a_sending_half_may_be_reused_before_its_hook(world):
    with opened(world, "Buffer") as buffer:
        for zero_copy in (False, True):
            batch = Batch(world, [MOST] * world.size)
            x, ids, weights = batch.x.clone(), batch.ids.clone(), batch.weights.clone()
            rows, counts, handle, _, hook = buffer.low_latency_dispatch(
                x, ids, MOST, batch.experts, use_fp8=False, return_recv_hook=True
            )
            x.zero_(), ids.zero_(), hook()
            y = batch.batched_experts(rows, counts)
            if zero_copy:
                y = buffer.get_next_low_latency_combine_buffer(handle).copy_(y)
            out, _, hook = buffer.low_latency_combine(
                y, batch.ids, weights, handle, zero_copy=zero_copy, return_recv_hook=True
            )
            y.zero_(), hook(), hook()
            assert torch.equal(out, batch.output())


@pytest.mark.only(when=lambda bed: bed.nodes == 1 or not bed.has_kernels)
def test_a_combines_sending_half_waits_for_nobody(world):
    """Each rank begins its own only once that of the rank before it has ended."""
    batch, store = Batch(world, [MOST] * world.size), dist.group.WORLD.get_group_store()
    name = world.gather(uuid.uuid4().hex)[0]
    with opened(world, "Buffer") as buffer:
        rows, counts, handle, _, _ = decode(buffer, batch)
        y = batch.batched_experts(rows, counts)
        if world.rank:
            store.wait([f"{name}/{world.rank - 1}"])
        out, _, hook = buffer.low_latency_combine(
            y, batch.ids, batch.weights, handle, return_recv_hook=True
        )
        if world.bed.cuda:
            torch.cuda.synchronize()
        store.set(f"{name}/{world.rank}", "")
        hook()
        assert torch.equal(out, batch.output())


def test_a_slot_that_is_emptied_in_place_is_left_out_of_the_sum(world):
    batch = Batch(world)
    with opened(world, "Buffer") as buffer:
        rows, counts, handle, _, _ = decode(buffer, batch)
        y = batch.batched_experts(rows, counts)
        batch.ids[:, 0], batch.sent_weights[:, 0] = -1, 0
        out, _, _ = buffer.low_latency_combine(y, batch.ids, batch.weights, handle)
        assert torch.equal(out, batch.output())


def test_two_collectives_results_are_not_taken_for_the_same_ids(world):
    """Both have the address 0."""
    batch, lazy = Batch(world), READABLE["collective"]
    with opened(world, "Buffer") as buffer:
        rows, counts, handle, _, _ = buffer.low_latency_dispatch(
            lazy(batch.x), lazy(batch.ids.clone()), MOST, batch.experts, use_fp8=False
        )
        y = batch.batched_experts(rows, counts)
        batch.ids[:, 0], batch.sent_weights[:, 0] = -1, 0
        out, _, _ = buffer.low_latency_combine(lazy(y), lazy(batch.ids), batch.weights, handle)
        assert torch.equal(out, batch.output())


def test_one_executor_serves_every_declared_capacity(world):
    batch = Batch(world, [2] * world.size)
    with opened(world, "Buffer", enable_shrink=True) as buffer:
        sizes = [decode_trip(buffer, batch, most).entry.capacity for most in (3, 2, 5, 6, 7, 2, 8)]
        assert sizes == [3, 3, 8, 8, 8, 8, 8]
        assert sum(name in _OPEN for name in buffer.runtime._names) == 1
        buffer.low_latency_clean_mask_buffer()

        with pytest.raises(PeerError if world.rank else CapacityError, match=r"\[0\]|3 tokens"):
            decode(buffer, Batch(world, [3] + [1] * (world.size - 1)), 2)[2].entry.ep.check()
        decode_trip(buffer, batch, 2)


def test_an_outgrown_executor_keeps_the_calls_that_graphs_make_on_it(world):
    batch = Batch(world, [2] * world.size)
    with opened(world, "Buffer") as buffer:
        decode_trip(buffer, batch, 2)
        with mock.patch("hybrid_ep.extension.deep_ep.entry.capturing", return_value=not world.rank):
            decode_trip(buffer, batch, 2)
        sizes = [decode_trip(buffer, batch, most).entry.capacity for most in (4, 8, 2, 4)]
        assert sizes == [4, 8, 2, 8]


def test_a_buffer_builds_for_the_shape_whose_size_was_asked(world):
    batch = Batch(world)
    with mock.patch.object(low_latency, "_graph_device", return_value=world.device):
        size = Buffer.get_low_latency_rdma_size_hint(MOST, HIDDEN, world.size, batch.experts)
        with opened(world, "Buffer", 0, size, low_latency_mode=True) as buffer:
            with mock.patch("hybrid_ep.extension.deep_ep.pool.capturing", return_value=True):
                captured = decode_trip(buffer, batch).entry
            assert decode_trip(buffer, batch).entry is captured

        # With no capture, the first eager call gives the true width.
        size = Buffer.get_low_latency_rdma_size_hint(MOST, HIDDEN, world.size, batch.experts)
        with opened(world, "Buffer", 0, size, low_latency_mode=True) as buffer:
            assert len(buffer.runtime._names) == 1
            assert decode_trip(buffer, batch).entry.top_k == TOP_K

        Buffer.get_low_latency_rdma_size_hint(MOST + world.rank, HIDDEN, world.size, batch.experts)
        with opened(world, "Buffer", 0, 2 * size, low_latency_mode=True) as buffer:
            assert not buffer.runtime._names


def masked(buffer, status):
    buffer.low_latency_query_mask_buffer(status)
    return status.nonzero()[:, 0].tolist()


@on_kernels
def test_a_query_tells_of_a_failure_that_the_host_has_not_seen(world):
    batch, status = Batch(world), torch.ones(world.size, dtype=torch.int32, device=world.device)
    with opened(world, "Buffer", enable_shrink=True) as buffer:
        decode_trip(buffer, batch)  # Compiling would outlast the short timeout.
    with opened(world, "Buffer", enable_shrink=True, timeout=3) as buffer:
        decode_trip(buffer, batch)
        with mock.patch.object(Executor, "check", side_effect=AssertionError):
            assert masked(buffer, status) == []
            if world.rank != 1:
                decode(buffer, batch)
                # An emulated launch has ended when it returns, so the host must look away.
                with mock.patch.object(internals, "is_quiet", return_value=True):
                    assert masked(buffer, status) == [1]
        if world.rank != 1:
            assert masked(buffer, status) == [1]
        world.gather(None)


@on_gpu
def test_a_query_returns_while_the_stream_is_busy(world):
    batch, status = Batch(world), torch.ones(world.size, dtype=torch.int32, device=world.device)
    with opened(world, "Buffer", enable_shrink=True) as buffer:
        decode_trip(buffer, batch)
        assert masked(buffer, status) == []  # torch loads each kernel at its first launch.
        torch.cuda._sleep(500_000_000)
        buffer.low_latency_query_mask_buffer(status.fill_(1))
        assert not torch.cuda.current_stream().query()
        assert not status.any()
