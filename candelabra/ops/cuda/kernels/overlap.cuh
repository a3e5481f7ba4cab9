// Two ways to keep memory busy while a chain of short kernels waits on itself. Neither changes a result.
//
// From sm_90 on, a kernel's blocks may start while the kernels before it still run (CUDA's programmatic
// dependent launch). So every thread of every kernel must pass `wait_for_inputs`, even one with nothing to
// do: the next kernel waits for this one alone. Before that, it may only prefetch, and load weights.
// Read-only loads (`__ldg`, `__restrict__`) are for weights alone, as the compiler moves them above the wait.
#pragma once
#include "common.cuh"

DEVICE void wait_for_inputs() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents; griddepcontrol.wait;" ::: "memory");
#endif
}

// A hint to bring bytes into the L2 cache, which `lanes` threads give together. `from` and `bytes` must be
// multiples of 16.
DEVICE void prefetch(const void* from, u32 bytes, u32 lane = 0, u32 lanes = 1) {
#if __CUDA_ARCH__ >= 900
    if (lane == 0 && bytes)
        asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
#else
    constexpr u32 FETCHED = 64;  // by one miss of the cache
    ROLLED for (u32 at = lane * FETCHED; at < bytes; at += lanes * FETCHED)
        asm volatile("prefetch.global.L2 [%0];" ::"l"(static_cast<const char*>(from) + at));
#endif
}

// Weights that a later kernel will read: `prefetch.UpcomingStruct`.
struct Upcoming {
    const char *codes, *scales;
    u32 code_bytes, scale_bytes;  // of one matrix, if there is a stack

    // Each of `blocks` blocks calls this, with all of its first warp.
    DEVICE void prefetch_share(u32 block, u32 blocks, int expert = 0) const {
        if (warp_id() != 0) return;
        prefetch_pieces(codes + (i64)expert * code_bytes, code_bytes, block, blocks);
        prefetch_pieces(scales + (i64)expert * scale_bytes, scale_bytes, block, blocks);
    }

    static DEVICE void prefetch_pieces(const char* from, u32 bytes, u32 block, u32 blocks) {
        constexpr u32 PIECE = 8192;
        ROLLED for (u32 at = block * PIECE; at < bytes; at += blocks * PIECE)
            prefetch(from + at, min(PIECE, bytes - at), lane_id(), 32);
    }
};
