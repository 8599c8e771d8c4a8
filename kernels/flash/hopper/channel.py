"""Rings of shared-memory slots between warps, each slot guarded by a pair of barriers.

Both ends count the messages that have passed; the count gives the slot and the barriers' phase.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from flashgpt.kernels.flash.hopper.intrinsics import barrier_arrive, barrier_wait, count_to, tma_load
from flashgpt.kernels.flash.hopper.tensor_maps import Place, allocate_blocks, coordinates


class Channel(NamedTuple):
    sources: Any  # the tensor map behind each buffer that TMA fills
    buffers: Any
    full: Any
    empty: Any  # barriers in shared memory, or the first hardware barrier and its number of threads


@gluon.jit
def make_barriers(SLOTS: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(SLOTS):
        mbarrier.init(barriers.index(slot), count=ARRIVALS)
    return barriers


@gluon.jit
def make_channel(sources: gl.tuple, SLOTS: gl.constexpr, READERS: gl.constexpr, PARTS: gl.constexpr) -> Channel:
    buffers = [allocate_blocks(source, SLOTS * PARTS) for source in sources]
    return Channel(sources, buffers, make_barriers(SLOTS, 1), make_barriers(SLOTS, READERS))


@gluon.jit
def make_stream(sources: gl.tuple, BARRIERS: gl.constexpr, TILES: gl.constexpr) -> Channel:
    """A channel for the inner loop, emptied through hardware barriers.

    Each warp arrives at those on its own, whereas Gluon's `mbarrier.arrive` stops the whole warpgroup twice.
    """
    gl.static_assert(TILES.stages <= 4)
    buffers = [allocate_blocks(source, TILES.stages * TILES.parts) for source in sources]
    return Channel(sources, buffers, make_barriers(TILES.stages, 1), (BARRIERS, 128 * TILES.groups + 32))


@gluon.jit
def operands_in(channel: Channel, slot: gl.tensor) -> gl.tuple:
    """For each source, the blocks that hold its parts."""
    PARTS: gl.constexpr = channel.buffers[0].shape[0] // channel.full.shape[0]
    return [[buffer.index(slot * PARTS + part) for part in count_to(PARTS)] for buffer in channel.buffers]


@gluon.jit
def slot_of(channel: Channel, count: gl.tensor) -> gl.tensor:
    return (count.to(gl.uint32) % channel.full.shape[0]).to(gl.int32)


@gluon.jit
def phase_of(channel: Channel, count: gl.tensor) -> gl.tensor:
    return (count.to(gl.uint32) // channel.full.shape[0]).to(gl.int32) & 1


@gluon.jit
def reserve(channel: Channel, count: gl.tensor) -> gl.tensor:
    """Wait until the readers have left the slot of message `count`."""
    slot = slot_of(channel, count)
    if isinstance(channel.empty, gl.tuple):
        if count != slot:
            barrier_wait(channel.empty[0] + slot, channel.empty[1])
    else:
        mbarrier.wait(channel.empty.index(slot), phase_of(channel, count) ^ 1)
    return slot


@gluon.constexpr_function
def total_bytes(*block_types: Any) -> int:
    return sum(block_type.nbytes for block_type in block_types)


@gluon.jit
def fill(channel: Channel, slot: gl.tensor, place: Place) -> None:
    """Start the copies into a reserved slot. It counts as full when they have landed."""
    full, operands = channel.full.index(slot), operands_in(channel, slot)
    PARTS: gl.constexpr = len(operands[0])
    mbarrier.expect(full, PARTS * total_bytes(*[source.block_type for source in channel.sources]))
    for i in gl.static_range(len(channel.sources)):
        for part in gl.static_range(PARTS):
            corner = Place(place.batch, place.head * PARTS + part, place.end, place.row, place.column)
            tma_load(channel.sources[i], coordinates(channel.sources[i], corner), full, operands[i][part])


@gluon.jit
def receive(channel: Channel, count: gl.tensor) -> gl.tensor:
    slot = slot_of(channel, count)
    mbarrier.wait(channel.full.index(slot), phase_of(channel, count))
    return slot


@gluon.jit
def release(channel: Channel, count: gl.tensor) -> None:
    if isinstance(channel.empty, gl.tuple):
        barrier_arrive(channel.empty[0] + slot_of(channel, count), channel.empty[1])
    else:
        mbarrier.arrive(channel.empty.index(slot_of(channel, count)))
