// Branches, exits, and the places where lanes wait for each other.
#pragma once
#include "machine.h"

// Take `lanes` out of the running group, to resume at `pc`.
inline void leave_group(Warp& warp, u32 lanes, u32 pc) {
    EACH_LANE(lane, lanes) warp.pcs[lane] = pc;
    warp.group &= ~lanes;
    warp.rejoin = 0;
}

// Whether all live lanes of `members` have reached this instruction. If not, those that have will wait.
inline bool gather(Warp& warp, u32 members) {
    if (!(members & warp.alive & ~warp.active)) return true;
    u32 here = warp.active;
    EACH_LANE(lane, warp.waiting) here |= u32(warp.pcs[lane] == warp.pc - 1) << lane;
    if (members & warp.alive & ~here) {
        warp.waiting |= warp.active;
        leave_group(warp, warp.active, warp.pc - 1);
        return false;
    }
    warp.waiting &= ~here;
    warp.group = warp.active = here;
    return true;
}

inline bool gather(Warp& warp, Operand member_masks) {
    const u32* masks = warp.lanes<u32>(member_masks);
    if (member_masks.constant() && masks[0] == ALL_LANES) return gather(warp, ALL_LANES);
    u32 members = 0;
    EACH_LANE(lane, warp.active) {
        if (!(masks[lane] >> lane & 1)) fail(warp, lane, "a lane is missing from its own member mask");
        members |= masks[lane];
    }
    return gather(warp, members);
}

inline bool gather_whole(Warp& warp) {
    if (!gather(warp, ALL_LANES)) return false;
    if (warp.active != ALL_LANES) fail(warp, first_lane(warp.active), "this instruction needs all 32 lanes");
    return true;
}

HANDLER(branch) {
    u32 target = ins.offset;
    if (target < warp.pc) {
        if (++warp.loops > warp.machine->max_loops) fail(warp, first_lane(warp.active), "endless loop");
        if (warp.polled) {
            warp.polled = false;
            warp.parked |= warp.active;
            return leave_group(warp, warp.active, target);
        }
    }
    if (warp.active == warp.group) warp.pc = target;
    else leave_group(warp, warp.active, target);
}

HANDLER(exit_thread) {
    warp.alive &= ~warp.active;
    warp.group &= ~warp.active;
    warp.waiting = 0;  // they may have been waiting for these lanes
    warp.rejoin = 0;
}

HANDLER(trap) { fail(warp, first_lane(warp.active), "trap or failed assertion"); }

HANDLER(sync_warp) {
    if (!gather(warp, ins.operands[0])) return;
    u32 now = ++warp.machine->clock;
    EACH_LANE(lane, warp.active | ~warp.alive) warp.sync_times[lane] = now;
}

// Operands: the result, the barrier's number, the thread count or 0, the predicate.
// The result is how many threads have the predicate set.
HANDLER(barrier) {
    if (!gather(warp, ALL_LANES)) return;
    if (warp.alive != warp.launched)
        fail(warp, first_lane(warp.alive), "divergent barrier: part of this warp has exited");
    warp.barrier = &ins;
    warp.rejoin = 0;
}

// Let go the warps of every barrier that is complete. Warps that have exited are not waited for.
inline bool release_barriers(Block& block) {
    auto operand = [](const Warp& warp, int index) { return warp.get(warp.barrier->operands[index], 0); };
    bool released = false;
    for (Warp& first : block.warps) {
        if (!first.barrier) continue;
        u32 arrived = 0, live = 0, votes = 0, threads = operand(first, 2);
        for (u32 index = 0; index < block.warps.size(); index++) {
            const Warp& warp = block.warps[index];
            live += warp.alive != 0;
            if (!warp.barrier || operand(warp, 1) != operand(first, 1)) continue;
            if (!threads && warp.barrier != first.barrier)
                fail(warp, 0, "divergent barrier", ~0ull, first.first_thread, first.pc - 1);
            arrived |= 1u << index;
            votes += __builtin_popcount(warp.where(warp.barrier->operands[3]) & warp.alive);
        }
        if (u32(__builtin_popcount(arrived)) != (threads ? threads / LANES : live)) continue;
        u32 now = ++first.machine->clock;
        EACH_LANE(index, arrived) {
            Warp& warp = block.warps[index];
            std::fill_n(warp.lanes<u32>(warp.barrier->operands[0]), LANES, votes);
            warp.barrier_time = now;
            warp.barrier = nullptr;
        }
        released = true;
    }
    return released;
}
