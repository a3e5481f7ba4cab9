// What every kernel shares. The define BF16 picks the activation type: 1 needs sm_80, 0 is fp16.
// Instructions that older cards lack have fallbacks with the same layout, so one source serves all cards.
#pragma once

#define DEVICE __device__ __forceinline__
#define KERNEL(...) extern "C" __global__ void __launch_bounds__(__VA_ARGS__)
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")

using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

constexpr u32 ALL_LANES = ~0u;
#define INFINITY __int_as_float(0x7f800000)

DEVICE int lane_id() { return threadIdx.x % 32; }
DEVICE int warp_id() { return threadIdx.x / 32; }
DEVICE constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

// ---- Activations. Two of them travel in a u32, the first in its low half. ----

// A bare 16-bit pattern: NVIDIA's half and bfloat16 headers would take longer to compile than most kernels.
struct act {
    unsigned short bits;
};

DEVICE float2 unpack_fp16(u32 pair) {
    float2 f;
    asm("{ .reg .b16 lo, hi; mov.b32 {lo, hi}, %2; cvt.f32.f16 %0, lo; cvt.f32.f16 %1, hi; }"
        : "=f"(f.x), "=f"(f.y)
        : "r"(pair));
    return f;
}

DEVICE float2 unpack_bf16(u32 pair) {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
}

DEVICE float2 unpack2(u32 pair) { return BF16 ? unpack_bf16(pair) : unpack_fp16(pair); }

DEVICE u32 pack2(float first, float second) {
    u32 pair;
#if BF16
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
#else
    asm("{ .reg .b16 lo, hi; cvt.rn.f16.f32 lo, %1; cvt.rn.f16.f32 hi, %2; mov.b32 %0, {lo, hi}; }"
        : "=r"(pair)
        : "f"(first), "f"(second));
#endif
    return pair;
}

DEVICE float to_float(act x) { return unpack2(x.bits).x; }
DEVICE act to_act(float x) { return {(unsigned short)pack2(x, 0)}; }

DEVICE void unpack8(float (&x)[8], uint4 packed) {
    const u32 pairs[] = {packed.x, packed.y, packed.z, packed.w};
    UNROLL for (int i = 0; i < 4; i++) {
        const float2 pair = unpack2(pairs[i]);
        x[2 * i] = pair.x, x[2 * i + 1] = pair.y;
    }
}

DEVICE uint4 pack8(const float (&x)[8]) {
    return {pack2(x[0], x[1]), pack2(x[2], x[3]), pack2(x[4], x[5]), pack2(x[6], x[7])};
}

DEVICE void operator+=(float4& a, float4 b) { a.x += b.x, a.y += b.y, a.z += b.z, a.w += b.w; }

DEVICE float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }
DEVICE float silu(float x) { return x * sigmoid(x); }

// ---- Accesses of 16 bytes, which must be aligned to 16 bytes. ----

DEVICE u32 word(uint4 v, int i) { return i == 0 ? v.x : i == 1 ? v.y : i == 2 ? v.z : v.w; }

DEVICE uint4 load16(const void* from) { return *static_cast<const uint4*>(from); }
DEVICE void store16(void* to, uint4 value) { *static_cast<uint4*>(to) = value; }

// For constant global memory that is read once, such as weights: it does not push anything out of L1.
DEVICE uint4 load16_once(const void* from) {
    uint4 v;
    asm("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
        : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
        : "l"(from));
    return v;
}

DEVICE void load8(float (&x)[8], const act* from) { unpack8(x, load16(from)); }
DEVICE void store8(act* to, const float (&x)[8]) { store16(to, pack8(x)); }

DEVICE void load8(float (&x)[8], const float* from) {
    const float4 a = reinterpret_cast<const float4*>(from)[0], b = reinterpret_cast<const float4*>(from)[1];
    x[0] = a.x, x[1] = a.y, x[2] = a.z, x[3] = a.w, x[4] = b.x, x[5] = b.y, x[6] = b.z, x[7] = b.w;
}

DEVICE void store8(float* to, const float (&x)[8]) {
    reinterpret_cast<float4*>(to)[0] = {x[0], x[1], x[2], x[3]};
    reinterpret_cast<float4*>(to)[1] = {x[4], x[5], x[6], x[7]};
}

// ---- Reductions. Their order is fixed, and every thread gets the same result. ----

struct Sum {
    template <class T> DEVICE T operator()(T a, T b) const { return a + b; }
};
struct Max {
    template <class T> DEVICE T operator()(T a, T b) const { return max(a, b); }
};

// Over each run of LANES neighbouring lanes. The whole warp must call it.
template <int LANES = 32, class T, class Op> DEVICE T warp_reduce(T x, Op op) {
    UNROLL for (int step = LANES / 2; step; step /= 2) x = op(x, __shfl_xor_sync(ALL_LANES, x, step));
    return x;
}
template <int LANES = 32, class T> DEVICE T warp_sum(T x) { return warp_reduce<LANES>(x, Sum{}); }
template <int LANES = 32, class T> DEVICE T warp_max(T x) { return warp_reduce<LANES>(x, Max{}); }

// Over a block of THREADS threads, a power of two from 32 up. It is also a barrier.
template <int THREADS, class T, class Op> DEVICE T block_reduce(T x, Op op) {
    __shared__ T of_warp[THREADS / 32];
    x = warp_reduce(x, op);
    __syncthreads();  // an earlier call may still be reading
    if (lane_id() == 0) of_warp[warp_id()] = x;
    __syncthreads();
    return warp_reduce<THREADS / 32>(of_warp[lane_id() % (THREADS / 32)], op);
}
template <int THREADS, class T> DEVICE T block_sum(T x) { return block_reduce<THREADS>(x, Sum{}); }
template <int THREADS, class T> DEVICE T block_max(T x) { return block_reduce<THREADS>(x, Max{}); }

// True in the last of `blocks` blocks to get here, which may then read what the others wrote, with __ldcg.
// `counter` is zero before and after. It is also a barrier.
DEVICE bool is_last_block(u32* counter, u32 blocks) {
    // One thread releases and acquires for the block: the barriers extend that to the others.
    u32 before = blocks;
    __syncthreads();
    if (threadIdx.x == 0)
        asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                     : "=r"(before)
                     : "l"(counter), "r"(blocks - 1)
                     : "memory");
    return __syncthreads_or(before == blocks - 1);
}

// ---- Copies from global to shared memory that run in the background (before sm_80: at once). ----

DEVICE u32 shared_address(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }

// Copy 16 bytes. If not `valid`, read nothing and write zeros.
DEVICE void cp_async(void* to, const void* from, bool valid = true) {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
                 "r"(valid ? 16 : 0)
                 : "memory");
#else
    store16(to, valid ? load16(from) : uint4{});
#endif
}

// Close a group of copies.
DEVICE void cp_commit() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Wait for all but this thread's PENDING newest groups. Other threads see the data after a barrier.
template <int PENDING> DEVICE void cp_wait() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
#endif
}

// ---- Tensor cores. Below, g = lane / 4 and t = lane % 4. ----

// Load four 8x8 matrices from shared memory. Lane 8 * i + r points at row r of matrix i,
// and m[i] gets its elements (g, 2t) and (g, 2t + 1).
DEVICE void ldmatrix(u32 (&m)[4], const void* row) {
#if __CUDA_ARCH__ >= 750
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(shared_address(row))
                 : "memory");
#else
    UNROLL for (int i = 0; i < 4; i++) {
        const u32 at = __shfl_sync(ALL_LANES, shared_address(row), 8 * i + lane_id() / 4) + lane_id() % 4 * 4;
        asm volatile("ld.shared.b32 %0, [%1];" : "=r"(m[i]) : "r"(at) : "memory");
    }
#endif
}

// The same, but m[i] gets the elements (2t, g) and (2t + 1, g).
DEVICE void ldmatrix_transposed(u32 (&m)[4], const void* row) {
#if __CUDA_ARCH__ >= 750
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(shared_address(row))
                 : "memory");
#else
    ldmatrix(m, row);
    const int g = lane_id() / 4, source = lane_id() % 4 * 8 + g / 2;
    UNROLL for (int i = 0; i < 4; i++) {
        const u32 even = __shfl_sync(ALL_LANES, m[i], source), odd = __shfl_sync(ALL_LANES, m[i], source + 4);
        m[i] = __byte_perm(even, odd, g % 2 ? 0x7632 : 0x5410);
    }
#endif
}

// C [16, 8] += A [16, 16] * B [16, 8], in the layout of mma.m16n8k16. Each lane holds pairs that start at:
//   a[0] = A(g, 2t)   a[1] = A(g + 8, 2t)   a[2] = A(g, 2t + 8)   a[3] = A(g + 8, 2t + 8)   along the row
//   b0 = B(2t, g)     b1 = B(2t + 8, g)                                                     along the column
//   c[0, 1] = C(g, 2t)   c[2, 3] = C(g + 8, 2t)                                             along the row
DEVICE void mma(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
#if __CUDA_ARCH__ >= 800
    asm("mma.sync.aligned.m16n8k16.row.col.f32."
#if BF16
        "bf16.bf16"
#else
        "f16.f16"
#endif
        ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#elif __CUDA_ARCH__ >= 750
    UNROLL for (int k = 0; k < 2; k++)
        asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
            "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
            : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
            : "r"(a[2 * k]), "r"(a[2 * k + 1]), "r"(k ? b1 : b0));
#else
    // Volta's tensor cores have another layout, so gather each output's operands and use plain arithmetic.
    ROLLED for (int k = 0; k < 8; k++) {
        const int row = (lane_id() & ~3) + k % 4, column = lane_id() % 4 * 8 + k % 4;
        float2 x[2], y[2];
        UNROLL for (int i = 0; i < 2; i++) {
            x[i] = unpack2(__shfl_sync(ALL_LANES, k < 4 ? a[i] : a[2 + i], row));
            y[i] = unpack2(__shfl_sync(ALL_LANES, k < 4 ? b0 : b1, column + 4 * i));
        }
        UNROLL for (int i = 0; i < 4; i++) c[i] += x[i / 2].x * y[i % 2].x + x[i / 2].y * y[i % 2].y;
    }
#endif
}
