// A warp's registers and an assembled instruction: all that an arithmetic handler sees.
// No standard headers, because parsing them would cost more than compiling the handlers.
#pragma once

using u8 = unsigned char;
using s8 = signed char;
using u16 = unsigned short;
using s16 = short;
using u32 = unsigned;
using s32 = int;
using u64 = unsigned long long;
using s64 = long long;
using u128 = unsigned __int128;
using s128 = __int128;
using f32 = float;
using f64 = double;

#define INLINE inline __attribute__((always_inline))

constexpr int LANES = 32;
constexpr u32 ALL_LANES = ~0u;

// The byte offset of 32 values, one per lane. They are u64 if `wide`, and otherwise u32 whose bits beyond
// the register's own width mean nothing.
struct Operand {
    u32 code;
    bool constant() const { return code & 1; }
    bool wide() const { return code & 2; }
    u32 offset() const { return code & ~3u; }
};

enum Space : u8 { GENERIC, GLOBAL, SHARED, LOCAL, CONSTANT, PARAMETER };

struct Warp;

// Packed by program.py.
struct Instruction {
    void (*run)(Warp&, const Instruction&);
    s64 offset;     // added to the address, or the target of a branch
    Operand guard;  // 0 if there is none
    bool negated;
    Space space;
    u8 size, count;         // bytes per element, and elements
    bool is_signed, polls;  // a load extends the sign; it may be waiting for another thread
    Operand operands[15];   // outputs, then inputs
};

struct Registers {
    u8* bases[2];  // this warp's registers, and the kernel's constants
    u32 alive;     // lanes that have not exited
    u32 active;    // lanes that execute this instruction

    template <class T>
    INLINE T* lanes(Operand operand) const {
        return reinterpret_cast<T*>(bases[operand.constant()] + operand.offset());
    }

    // Handlers compute all lanes, which vectorises. So they may write in place only if no live lane is idle.
    template <class T>
    INLINE T* output(Operand operand, T* spare) const {
        return active == alive ? lanes<T>(operand) : spare;
    }

    template <class T>
    INLINE void commit(Operand operand, const T* spare) const {
        if (active != alive) merge(operand, spare);
    }

    template <class T>
    __attribute__((noinline)) void merge(Operand operand, const T* __restrict values) const {
        T* __restrict target = lanes<T>(operand);
        const u32 mask = active;
        for (u32 lane = 0; lane < LANES; lane++) {
            T keep = T(mask >> lane & 1) - 1;
            target[lane] = (target[lane] & keep) | (values[lane] & ~keep);
        }
    }
};
