// Number formats and bit operations, written without branches where speed matters, so that they vectorise.
#pragma once
#include "registers.h"

INLINE u32 bits(f32 x) { return __builtin_bit_cast(u32, x); }
INLINE u64 bits(f64 x) { return __builtin_bit_cast(u64, x); }
INLINE f32 as_f32(u32 x) { return __builtin_bit_cast(f32, x); }
INLINE f64 as_f64(u64 x) { return __builtin_bit_cast(f64, x); }

enum Rounding { RN, RZ, RM, RP };

// A float narrower than f32. Without infinities, only the largest magnitude is a NaN.
template <int EXPONENT, int MANTISSA, bool INFINITIES = true>
struct Minifloat {
    static constexpr int BIAS = (1 << (EXPONENT - 1)) - 1, DROPPED = 23 - MANTISSA;
    static constexpr s32 SIGN = 1 << (EXPONENT + MANTISSA), NOT_A_NUMBER = SIGN - 1;
    static constexpr s32 LARGEST = INFINITIES ? SIGN - (1 << MANTISSA) - 1 : SIGN - 2;
    static constexpr s32 REBIAS = (127 - BIAS) << 23, TO_F32_SIGN = 31 - EXPONENT - MANTISSA;
    static constexpr f32 SMALLEST = EXPONENT == 8 ? 1 : 1.0f / (1 << (BIAS - 1 + MANTISSA) % 32);

    static INLINE f32 decode(u32 code) {
        if (EXPONENT == 8) return as_f32(code << 16);
        s32 magnitude = code & (SIGN - 1);
        u32 result = (magnitude << DROPPED) + REBIAS;
        result = magnitude < 1 << MANTISSA ? bits(magnitude * SMALLEST) : result;
        result = magnitude > LARGEST ? 0x7f800000 | magnitude << DROPPED : result;
        return as_f32(result | (code & SIGN) << TO_F32_SIGN);
    }

    static INLINE u32 encode(f32 x, Rounding rounding = RN, bool saturate = false) {
        s32 magnitude = bits(x) & 0x7fffffff, sign = bits(x) >> TO_F32_SIGN & SIGN;
        bool away = rounding == (sign ? RM : RP);
        s32 nearest = (1 << (DROPPED - 1)) - 1 + (magnitude >> DROPPED & 1);
        s32 code = (magnitude - REBIAS +
                    (rounding == RN ? nearest
                     : away         ? (1 << DROPPED) - 1
                                    : 0)) >>
                   DROPPED;
        if (EXPONENT < 8) {
            f32 steps = as_f32(magnitude) / SMALLEST;
            steps = rounding == RN ? __builtin_rintf(steps) : away ? __builtin_ceilf(steps) : steps;
            code = magnitude < REBIAS + (1 << 23) ? s32(steps) : code;
        }
        s32 limit = LARGEST + (!saturate && (rounding == RN || away || magnitude == 0x7f800000));
        return magnitude > 0x7f800000 ? NOT_A_NUMBER : sign | (code < limit ? code : limit);
    }
};

using F16 = Minifloat<5, 10>;
using BF16 = Minifloat<8, 7>;
using E4M3 = Minifloat<4, 3, false>;
using E5M2 = Minifloat<5, 2>;

// The 64 halves of a register, low before high.
template <class Format>
inline void unpack(const u32* __restrict pairs, f32* __restrict values) {
    for (int i = 0; i < 2 * LANES; i++) values[i] = Format::decode(reinterpret_cast<const u16*>(pairs)[i]);
}

template <class Format>
inline void pack(const f32* __restrict values, u32* __restrict pairs) {
    for (int i = 0; i < 2 * LANES; i++) reinterpret_cast<u16*>(pairs)[i] = Format::encode(values[i]);
}

using f32x8 = f32 __attribute__((vector_size(32), aligned(4)));

#ifdef __F16C__
using s16x8 = s16 __attribute__((vector_size(16), aligned(4)));

template <>
inline void unpack<F16>(const u32* pairs, f32* values) {
    for (int i = 0; i < 8; i++) ((f32x8*)values)[i] = __builtin_ia32_vcvtph2ps256(((const s16x8*)pairs)[i]);
}

template <>
inline void pack<F16>(const f32* values, u32* pairs) {
    for (int i = 0; i < 8; i++)
        ((s16x8*)pairs)[i] = __builtin_ia32_vcvtps2ph256(((const f32x8*)values)[i], 0);
}
#endif

// Truncate, and set the last bit if that was inexact: a second rounding then equals a single one.
inline f32 round_to_odd(long double x) {
    f32 near = x;
    if (near == x || x != x) return near;
    return as_f32((bits(near) - (__builtin_fabsl(near) > __builtin_fabsl(x))) | 1);
}

// `x` is whole already. The result saturates, and NaN gives 0.
template <class Integer, class Float>
INLINE Integer to_integer(Float x) {
    constexpr bool is_signed = Integer(-1) < 0;
    constexpr Integer high = ~0ull >> (64 - 8 * sizeof(Integer) + is_signed), low = ~high;
    return x != x ? 0 : x >= Float(high) ? high : x <= Float(low) ? low : Integer(x);
}

INLINE f32 flush(f32 x) { return bits(x) & 0x7f800000 ? x : as_f32(bits(x) & 0x80000000); }
INLINE f64 flush(f64 x) { return bits(x) << 1 >> 53 ? x : as_f64(bits(x) >> 63 << 63); }
template <class T>
INLINE T unit_clamp(T x) {
    return x > 0 ? (x < 1 ? x : 1) : 0;
}
template <class T>
INLINE T clamp(T x, T low, T high) {
    return x < low ? low : x > high ? high : x;
}

// A NaN loses against a number, and -0 is less than +0.
template <class T>
INLINE T float_min(T a, T b) {
    return a == b ? __builtin_bit_cast(T, bits(a) | bits(b)) : (a < b) | (b != b) ? a : b;
}

template <class T>
INLINE T float_max(T a, T b) {
    return a == b ? __builtin_bit_cast(T, bits(a) & bits(b)) : (a > b) | (b != b) ? a : b;
}

INLINE u32 choose_bits(u32 selector, u32 one, u32 zero) { return (selector & one) | (~selector & zero); }

// Bit (4a + 2b + c) of the table, at every position.
INLINE u32 lookup3(u32 a, u32 b, u32 c, u32 table) {
    auto by_c = [&](int row) { return choose_bits(c, -(table >> (row + 1) & 1), -(table >> row & 1)); };
    return choose_bits(a, choose_bits(b, by_c(6), by_c(4)), choose_bits(b, by_c(2), by_c(0)));
}

// Each nibble of the selector picks a byte of b:a; its top bit asks for that byte's sign instead.
INLINE u32 permute(u32 a, u32 b, u32 selector) {
    auto pick = [&](u32 nibble) {
        u32 byte = (nibble & 4 ? b : a) >> 8 * (nibble & 3) & 0xff;
        return nibble & 8 ? -(byte >> 7) & 0xff : byte;
    };
    return pick(selector) | pick(selector >> 4) << 8 | pick(selector >> 8) << 16 | pick(selector >> 12) << 24;
}

template <class T>
INLINE T shift_left(T x, u32 count) {
    return count < 8 * sizeof(T) ? T(x << count) : 0;
}

template <class T>
INLINE T shift_right(T x, u32 count) {
    return count < 8 * sizeof(T) ? T(x >> count) : x < 0 ? T(-1) : 0;
}

template <class T>
INLINE T extract_field(T x, u32 start, u32 length) {
    constexpr u32 width = 8 * sizeof(T);
    u32 unused = length < width ? width - length : 0;
    return length ? shift_right(shift_left(shift_right(x, start), unused), unused) : 0;
}

template <class T>
INLINE T insert_field(T field, T into, u32 start, u32 length) {
    T mask = shift_left(T(~shift_left(T(-1), length)), start);
    return (into & ~mask) | (shift_left(field, start) & mask);
}

template <class T>
INLINE T reverse_bits(T x) {
    T result = 0;
    for (u32 bit = 0; bit < 8 * sizeof(T); bit++) result = result << 1 | (x >> bit & 1);
    return result;
}

INLINE s32 highest_bit(u64 x) { return x ? 63 - __builtin_clzll(x) : -1; }
