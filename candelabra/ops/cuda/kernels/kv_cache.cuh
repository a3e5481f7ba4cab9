// The KV cache, [pages, 2, kv_heads, PAGE * DIM]. Only this file knows its type and the order inside a page.
// Defines: DIM, the head size; PAGE, the entries of a page; FP8_CACHE.
//
// A piece is 8 dims of one entry. Attention always wants the same piece of entries e and e + 8 together, so
// an fp8 page keeps the two side by side, [e][piece][2] 8 bytes, and its loads stay 16 bytes wide.
// A 16-bit page is plain [entry][dim]. Products are taken in the cache's units: the scales apply outside.
#pragma once
#include "small_floats.cuh"

static_assert(PAGE == 16, "a page is the depth of one mma");

// Where a page's keys start. Its values are `value_offset` further on.
DEVICE i64 key_offset(int page, int kv_head, int kv_heads) {
    return ((i64)page * 2 * kv_heads + kv_head) * PAGE * DIM;
}
DEVICE int value_offset(int kv_heads) { return kv_heads * PAGE * DIM; }

// Unlike `load16_once`, it stays on its side of a barrier.
DEVICE uint4 load_cached(const void* from) {
    uint4 v;
    asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "l"(from));
    return v;
}

#if FP8_CACHE

using cached = unsigned char;

// The activation that stands for x in the cache.
DEVICE float as_cached(float x, float inverse_scale) { return round_to_fp8(x * inverse_scale); }

DEVICE int piece_offset(int entry, int dim) { return entry % 8 * 2 * DIM + 2 * dim + entry / 8 * 8; }

DEVICE void store_piece(cached* page, int entry, int dim, uint4 x) {
    const uint2 bytes = {to_fp8(x.x) | to_fp8(x.y) << 8, to_fp8(x.z) | to_fp8(x.w) << 8};
    *reinterpret_cast<uint2*>(page + piece_offset(entry, dim)) = bytes;
}

// The same piece of entries e and e + 8. Whatever was never stored reads as finite, so it needs no care.
struct TwoPieces {
    uint4 bytes;

    DEVICE void load(const cached* page, int e, int dim, int = 0, int = 0) {
        bytes = load_cached(page + piece_offset(e, dim));
    }
    DEVICE uint4 operator[](int n) const {
        const u32 early = word(bytes, 2 * n), late = word(bytes, 2 * n + 1);
        return {from_fp8(early, 0), from_fp8(early, 8), from_fp8(late, 0), from_fp8(late, 8)};
    }
};

#else

using cached = act;

DEVICE float as_cached(float x, float) { return x; }
DEVICE int piece_offset(int entry, int dim) { return entry * DIM + dim; }
DEVICE void store_piece(cached* page, int entry, int dim, uint4 x) {
    store16(page + piece_offset(entry, dim), x);
}

// Entries outside `first` to `last` may hold NaN, so they read the nearest of those.
struct TwoPieces {
    uint4 pieces[2];

    DEVICE void load(const cached* page, int e, int dim, int first, int last) {
        UNROLL for (int n = 0; n < 2; n++)
            pieces[n] = load_cached(page + piece_offset(min(max(e + 8 * n, first), last), 0) + dim);
    }
    DEVICE uint4 operator[](int n) const { return pieces[n]; }
};

#endif
