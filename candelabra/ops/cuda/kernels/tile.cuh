// Products of 16x16 tiles, for kernels that chain them without leaving the registers.
#pragma once
#include "common.cuh"

// Two mma accumulators side by side. A lane holds 2 rows and 4 columns: at[n][i] is in row(i), column(n, i).
struct Tile {
    float at[2][4];

    static DEVICE int row(int i) { return lane_id() / 4 + i / 2 * 8; }
    static DEVICE int column(int n, int i) { return 8 * n + lane_id() % 4 * 2 + i % 2; }
};
#define FOR_TILE(n, i) UNROLL for (int n = 0; n < 2; n++) UNROLL for (int i = 0; i < 4; i++)

// A tile of activations on the left of a product.
struct Operand {
    u32 pairs[4];
};

// A tile in shared memory is named by the 16 bytes at this row and column, which differ by lane.
DEVICE int tile_row() { return lane_id() % 16; }
DEVICE int tile_column() { return lane_id() / 16 * 8; }

DEVICE Operand load_operand(const act* tile) {
    Operand a;
    ldmatrix(a.pairs, tile);
    return a;
}

// An accumulator already has an operand's layout.
DEVICE Operand to_operand(const Tile& c) {
    Operand a;
    UNROLL for (int i = 0; i < 4; i++) a.pairs[i] = pack2(c.at[i / 2][i % 2 * 2], c.at[i / 2][i % 2 * 2 + 1]);
    return a;
}

// c += a b
DEVICE void add_product(Tile& c, const Operand& a, const act* b) {
    u32 m[4];
    ldmatrix_transposed(m, b);
    mma(c.at[0], a.pairs, m[0], m[1]);
    mma(c.at[1], a.pairs, m[2], m[3]);
}

// c(i, j) += the dot product of row i of a and row j of b
DEVICE void add_dots(Tile& c, const Operand& a, const act* b) {
    u32 m[4];
    ldmatrix(m, b);
    mma(c.at[0], a.pairs, m[0], m[2]);
    mma(c.at[1], a.pairs, m[1], m[3]);
}
