// Find races and uninitialised reads in shared memory, whatever order the threads happened to run in.
// Only barriers and __syncwarp order accesses: lanes of one warp are not assumed to run in step.
#pragma once
#include "machine.h"

INLINE bool ordered(const Warp& warp, u32 lane, Access earlier) {
    if (earlier.time < warp.barrier_time) return true;
    u32 other = earlier.thread - warp.first_thread;
    if (other >= LANES || earlier.spread == Access::MANY_WARPS) return false;
    if (other == lane && earlier.spread == Access::ONE_THREAD) return true;
    return earlier.time < warp.sync_times[lane] && earlier.time < warp.sync_times[other];
}

// Add an access that may rightly be concurrent with the earlier ones: a read, or an atomic.
INLINE void join(const Warp& warp, u32 lane, Access& earlier, Access now) {
    if (ordered(warp, lane, earlier)) {
        earlier = now;
        return;
    }
    bool same_warp = u32(earlier.thread - warp.first_thread) < LANES;
    earlier.spread =
        std::max<Access::Spread>(earlier.spread, same_warp ? Access::ONE_WARP : Access::MANY_WARPS);
    earlier.time = now.time;
}

// Two threads may store the same value: `unchanged` says that this store does.
INLINE void check_cell(const Warp& warp, u32 lane, u32 offset, Cell& cell, Access now, bool unchanged) {
    auto race = [&](const char* reason, Access other) {
        fail(warp, lane, reason, SHARED_WINDOW + offset, other.thread, other.pc);
    };
    bool reads = now.kind == Access::READ || now.kind == Access::ATOMIC;
    if (cell.write.time < warp.block->start_time) {
        if (reads) fail(warp, lane, "read of uninitialised shared memory", SHARED_WINDOW + offset);
    } else if (cell.write.kind == Access::IN_FLIGHT) {
        race("shared memory used before the wait for its cp.async", cell.write);
    } else if (!ordered(warp, lane, cell.write)) {
        bool harmless = now.kind == cell.write.kind && (now.kind == Access::ATOMIC || unchanged);
        if (!harmless) race(reads ? "race: read after write" : "race: write after write", cell.write);
    }
    if (now.kind == Access::READ) return join(warp, lane, cell.read, now);
    if (!ordered(warp, lane, cell.read)) race("race: write after read", cell.read);
    if (now.kind == Access::ATOMIC) join(warp, lane, cell.write, now);
    else cell.write = now;
}

template <class Visit>
INLINE void each_cell(const Warp& warp, u32 offset, u32 size, bool overwrites, Visit visit) {
    Block& block = *warp.block;
    u32 shift = __builtin_ctz(warp.machine->granule), per_wide = 16 >> shift, wide = offset / 16;
    if (!block.split[wide]) {
        if (size == 16 || per_wide == 1) return visit(block.wide_cells[wide]);
        std::fill_n(&block.narrow_cells[wide * per_wide], per_wide, block.wide_cells[wide]);
        block.split[wide] = true;
    }
    for (u32 i = offset >> shift; i <= (offset + size - 1) >> shift; i++) visit(block.narrow_cells[i]);
    if (size == 16 && overwrites) {
        block.wide_cells[wide] = block.narrow_cells[wide * per_wide];
        block.split[wide] = false;
    }
}

INLINE void check_shared(const Warp& warp, u32 lane, u64 address, u32 size, Access::Kind kind,
                         bool unchanged = false) {
    if (!warp.machine->check_shared) return;
    Access now{warp.machine->clock, warp.pc - 1, warp.first_thread + lane, Access::ONE_THREAD, kind};
    bool overwrites = kind == Access::WRITE || kind == Access::IN_FLIGHT;
    u32 offset = address - SHARED_WINDOW;
    each_cell(warp, offset, size, overwrites, [&](Cell& cell) __attribute__((always_inline)) {
        check_cell(warp, lane, offset, cell, now, unchanged);
    });
}

// A cp.async counts as a store by its thread at the time of the wait.
inline void land_copy(const Warp& warp, u32 offset, u32 size) {
    each_cell(warp, offset, size, false, [&](Cell& cell) {
        cell.write.kind = Access::WRITE;
        cell.write.time = warp.machine->clock;
    });
}
