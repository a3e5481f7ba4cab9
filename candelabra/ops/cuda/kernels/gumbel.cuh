// The sampler's noise: a function of the seed, the position and the token, as in the reference.
#pragma once
#include "common.cuh"

struct Gumbel {
    static constexpr u64 GOLDEN = 0x9E3779B97F4A7C15;
    static constexpr float ERROR = 1e-3f;  // far more than `estimate` is ever off
    u64 key;

    DEVICE Gumbel(u64 seed, int position) : key(mix(mix(seed) + GOLDEN * (position + 1))) {}

    // SplitMix64's output function.
    static DEVICE u64 mix(u64 z) {
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9;
        z = (z ^ z >> 27) * 0x94D049BB133111EB;
        return z ^ z >> 31;
    }

    // No two tokens have the same random bits. The larger they are, the larger is the noise.
    DEVICE u64 bits(int token) const { return mix(key + GOLDEN * (token + 1)); }

    // A uniform number, in units of 2^-64: 52 random bits and a half, so never 0 or 1.
    DEVICE u64 uniform(int token) const { return bits(token) & ~0xfffull | 0x800; }

    DEVICE double exact(int token) const { return -log(-log(uniform(token) * 0x1p-64)); }

    // Consumer cards are 64 times slower in fp64. The winners are the uniforms close to 1, where fp32 has no
    // digits left, so work with the distance to the nearer end.
    DEVICE float estimate(int token) const {
        const u64 u = uniform(token), nearer = u >> 63 ? -u : u;
        const float gap = (u32)(nearer >> 32) * 0x1p-32f + (u32)nearer * 0x1p-64f;
        const float wait = u >> 63 && gap < 0.01f ? gap + gap * gap / 2 : -__logf(u >> 63 ? 1 - gap : gap);
        return -__logf(wait);
    }
};
