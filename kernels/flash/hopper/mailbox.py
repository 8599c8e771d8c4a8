"""How the loader tells the warpgroups which tile comes next, and how they tell it that one must be done again."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from flashgpt.kernels.flash.hopper.channel import Channel, make_barriers, receive, release, reserve, slot_of
from flashgpt.kernels.flash.hopper.intrinsics import count_to, sync_warps
from flashgpt.kernels.flash.schedule import Tile

STOP, WORK, REDO = (gl.constexpr(order) for order in range(3))
SLOTS = gl.constexpr(2)
FIELDS = gl.constexpr(len(Tile._fields))
PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.constexpr_function
def vector_layout(warps: int, per_thread: int = 1) -> gl.BlockedLayout:
    return gl.BlockedLayout([per_thread], [32], [warps], [0])


@gluon.jit
def make_mailbox(GROUPS: gl.constexpr) -> Channel:
    orders = gl.allocate_shared_memory(gl.int32, [SLOTS, 1], PLAIN)
    tiles = gl.allocate_shared_memory(gl.int32, [SLOTS * FIELDS, 1], PLAIN)
    failed_rows = gl.allocate_shared_memory(gl.int32, [SLOTS * GROUPS, 64], PLAIN)
    return Channel((), (orders, tiles, failed_rows), make_barriers(SLOTS, 1), make_barriers(SLOTS, GROUPS))


@gluon.jit
def write_word(words: gl.shared_memory_descriptor, index: gl.tensor, value: gl.tensor) -> None:
    words.index(index).store(gl.full([1], 0, gl.int32, vector_layout(gl.num_warps())) + value)


@gluon.jit
def read_word(words: gl.shared_memory_descriptor, index: gl.tensor) -> gl.tensor:
    return gl.sum(words.index(index).load(vector_layout(gl.num_warps())), 0)


@gluon.jit
def post(mailbox: Channel, count: gl.tensor, order: gl.tensor, tile: Tile) -> None:
    slot = reserve(mailbox, count)
    write_word(mailbox.buffers[0], slot, order)
    if tile is not None:
        for field in gl.static_range(FIELDS):
            write_word(mailbox.buffers[1], slot * FIELDS + field, tile[field])
    sync_warps()
    mbarrier.arrive(mailbox.full.index(slot))


@gluon.jit
def next_order(mailbox: Channel, count: gl.tensor) -> gl.tensor:
    return read_word(mailbox.buffers[0], receive(mailbox, count))


@gluon.jit
def read_tile(mailbox: Channel, count: gl.tensor) -> Tile:
    first = slot_of(mailbox, count) * FIELDS
    return Tile(*[read_word(mailbox.buffers[1], first + field) for field in count_to(FIELDS)])


@gluon.jit
def report(mailbox: Channel, count: gl.tensor, failed: gl.tensor, GROUP: gl.constexpr, GROUPS: gl.constexpr) -> None:
    """Close a tile, saying for each of the warpgroup's rows whether it failed."""
    mailbox.buffers[2].index(slot_of(mailbox, count) * GROUPS + GROUP).store(failed.to(gl.int32))
    sync_warps()
    release(mailbox, count)


@gluon.jit
def has_failed(mailbox: Channel, count: gl.tensor, GROUPS: gl.constexpr) -> gl.tensor:
    """Wait for the reports on a tile. A tile that was already done again cannot fail."""
    slot = reserve(mailbox, count + SLOTS)
    failed = gl.zeros([64], gl.int32, vector_layout(1, 2))
    for group in gl.static_range(GROUPS):
        failed |= mailbox.buffers[2].index(slot * GROUPS + group).load(vector_layout(1, 2))
    return (gl.max(failed, 0) != 0) & (read_word(mailbox.buffers[0], slot) == WORK)
