// Run a launch: block after block, and in a block each warp until it must wait.
#include <list>

#include "collectives.h"

namespace {

void allocate(Block& block, const Machine& machine, u32 threads) {
    block.warps.resize((threads + LANES - 1) / LANES);
    Line poison;
    memset(&poison, 0xff, sizeof poison);
    block.registers.assign(block.warps.size() * machine.register_bytes / sizeof(Line), poison);
    block.shared.assign(machine.shared_bytes, 0xff);
    block.local.resize(block.warps.size() * LANES * machine.local_bytes);
    if (!machine.check_shared) return;
    u32 cells = (machine.shared_bytes + 15) / 16;
    block.wide_cells.resize(cells);
    block.split.resize(cells);
    if (machine.granule < 16) block.narrow_cells.resize(cells * 16 / machine.granule);
}

// The first registers are the special ones, in the order of SPECIAL in ptx.py.
void set_special(Warp& warp, u32 block_index, bool first_time) {
    const Machine& machine = *warp.machine;
    auto* special = reinterpret_cast<u32(*)[LANES]>(warp.bases[0]);
    for (u32 axis = 0; axis < 3; block_index /= machine.grid[axis++])
        std::fill_n(special[axis], LANES, block_index % machine.grid[axis]);
    for (u32 lane = 0; first_time && lane < LANES; lane++) {
        for (u32 axis = 0, thread = warp.first_thread + lane; axis < 3; thread /= machine.block[axis++]) {
            special[3 + axis][lane] = thread % machine.block[axis];
            special[6 + axis][lane] = machine.block[axis];
            special[9 + axis][lane] = machine.grid[axis];
        }
        u32 self = 1u << lane, below = self - 1;
        u32 rest[] = {lane, warp.first_thread / LANES, self, below, below | self, ~(below | self), ~below};
        for (u32 i = 0; i < std::size(rest); i++) special[12 + i][lane] = rest[i];
    }
}

void start(Block& block, Machine& machine, u32 index) {
    u32 threads = machine.block[0] * machine.block[1] * machine.block[2];
    bool first_time = block.warps.empty();
    if (first_time) allocate(block, machine, threads);
    std::fill(block.local.begin(), block.local.end(), 0xff);
    block.index = index;
    block.start_time = ++machine.clock;
    for (u32 i = 0; i < block.warps.size(); i++) {
        Warp& warp = block.warps[i] = Warp{};
        warp.bases[0] = reinterpret_cast<u8*>(block.registers.data()) + i * machine.register_bytes;
        warp.bases[1] = machine.constants;
        warp.machine = &machine;
        warp.block = &block;
        warp.first_thread = i * LANES;
        warp.alive = warp.launched = ALL_LANES >> (LANES - std::min<u32>(LANES, threads - i * LANES));
        warp.barrier_time = block.start_time;
        set_special(warp, index, first_time);
    }
}

bool choose_group(Warp& warp) {
    u32 ready = warp.alive & ~warp.waiting & ~warp.parked;
    if (!ready) return false;
    u32 pcs[LANES], lowest = NOWHERE, next = NOWHERE, group = 0;
    for (u32 lane = 0; lane < LANES; lane++) pcs[lane] = warp.pcs[lane] | ((ready >> lane & 1) - 1);
    for (u32 pc : pcs) lowest = std::min(lowest, pc);
    for (u32 pc : pcs) next = std::min(next, pc | -u32(pc == lowest));
    for (u32 lane = 0; lane < LANES; lane++) group |= u32(pcs[lane] == lowest) << lane;
    warp.pc = lowest;
    warp.rejoin = next;
    warp.group = group;
    return true;
}

void run_warp(Warp& warp) {
    const Instruction* code = warp.machine->code;
    u64 executed = 0;
    warp.parked = 0;
    while (!warp.barrier && choose_group(warp)) {
        for (; warp.pc < warp.rejoin; executed++) {
            const Instruction& ins = code[warp.pc++];
            warp.active = warp.group;
            if (ins.guard.code) warp.active &= warp.where(ins.guard) ^ -u32(ins.negated);
            if (warp.active) ins.run(warp, ins);
        }
        u32 group = warp.group, pc = warp.pc;
        for (u32 lane = 0; lane < LANES; lane++)
            warp.pcs[lane] = choose_bits(-(group >> lane & 1), pc, warp.pcs[lane]);
    }
    warp.machine->counts.instructions += executed;
    if (warp.waiting && !warp.parked) {
        u32 lane = first_lane(warp.waiting);
        warp.pc = warp.pcs[lane] + 1;
        EACH_LANE(other, warp.waiting)
            if (warp.pcs[other] != warp.pcs[lane])
                fail(warp, lane, "divergent barrier or warp collective", ~0ull, warp.first_thread + other,
                     warp.pcs[other]);
        fail(warp, lane, "divergent barrier or warp collective");
    }
}

// Whether the block has finished. If not, it is polling memory, perhaps for another block's result.
bool run_block(Block& block, bool reverse) {
    do {
        for (u32 i = 0, count = block.warps.size(); i < count; i++) {
            Warp& warp = block.warps[reverse ? count - 1 - i : i];
            if (warp.alive && !warp.barrier) run_warp(warp);
        }
    } while (release_barriers(block));
    for (Warp& warp : block.warps)
        if (warp.parked) return false;
    for (Warp& warp : block.warps)
        if (warp.barrier) fail(warp, 0, "divergent barrier: it never completes");
    return true;
}

void run_grid(Machine& machine) {
    u32 total = machine.grid[0] * machine.grid[1] * machine.grid[2], started = 0;
    std::list<Block> resident, spare;
    while (started < total || !resident.empty()) {
        if (started < total && resident.size() < machine.resident_blocks) {
            if (spare.empty()) spare.emplace_back();
            resident.splice(resident.end(), spare, spare.begin());
            start(resident.back(), machine, machine.reverse ? total - 1 - started : started);
            started++;
        }
        for (auto next = resident.begin(); next != resident.end();) {
            auto block = next++;
            if (run_block(*block, machine.reverse)) spare.splice(spare.begin(), resident, block);
        }
    }
}

}  // namespace

// Returns 1 after a fault.
extern "C" int run(const Launch* launch, Counts* counts, Fault* fault) {
    Machine machine{*launch};
    try {
        run_grid(machine);
    } catch (const Fault& caught) {
        *fault = caught;
        return 1;
    }
    *counts = machine.counts;
    return 0;
}
