// Sample from the candidates that RANKS ranks have exchanged. See candidates.cuh.
#include "candidates.cuh"

// One block a pick.
KERNEL(DRAW_THREADS, 1) draw_candidates(
    const Candidates* candidates,  // [RANKS, picks]
    SamplingTables tables, Picks picks, u32* counters) {
    wait_for_inputs();
    const Pick pick(tables, picks, blockIdx.x);
    if (pick.is_skipped()) return;
    draw(AllRanks<RANKS>{candidates + pick.index, (int)gridDim.x}, tables, picks, gridDim.x, pick, counters);
}
