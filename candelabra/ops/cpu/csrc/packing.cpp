// Copy a stack of matrices, with any strides, into tiles. Most of the time goes into touching new pages, which
// the pool's threads do side by side.
#include "pool.h"
#include "program.h"
#include "simd.h"

ARGUMENTS(Pack, {
  void* out;  // [stack][tiles][columns][TILE]
  const void* x;
  long bytes, flip;  // of an element, and the bits to flip in each
  long stack, rows, columns;
  long stack_stride, row_stride, column_stride;
});

namespace {

constexpr long BAND = 8;  // tiles in one task

// One cache line of each row, if the rows are contiguous.
template <class T>
void pack_block(const Pack& a, T* out, const T* x, long rows, long columns) {
  constexpr long LINE = 64 / sizeof(T);
  const T flip = a.flip;
  if (rows >= TILE && columns >= LINE && a.column_stride == 1) {
    T block[TILE][LINE];
    for (long r = 0; r < TILE; r++) std::memcpy(block[r], x + r * a.row_stride, 64);
    for (long k = 0; k < LINE; k++) {
      UNROLL for (long r = 0; r < TILE; r++) out[k * TILE + r] = block[r][k] ^ flip;
    }
    return;
  }
  for (long k = 0; k < std::min(LINE, columns); k++, x += a.column_stride, out += TILE) {
    if (rows >= TILE && a.row_stride == 1) {
      for (long r = 0; r < TILE; r++) out[r] = x[r] ^ flip;
    } else {
      for (long r = 0; r < TILE; r++) out[r] = r < rows ? x[r * a.row_stride] ^ flip : 0;
    }
  }
}

template <class T>
void pack_as(const Pack& a) {
  const long tiles = ceil_div(a.rows, TILE), bands = ceil_div(tiles, BAND), band = a.row_stride == 1 ? BAND : 1;
  parallel_for(a.stack * bands, [&](long task) {
    const long matrix = task / bands, end = std::min(tiles, (task % bands + 1) * BAND);
    for (long first = task % bands * BAND; first < end; first += band) {  // in the order in which x lies
      for (long k = 0; k < a.columns; k += 64 / sizeof(T)) {
        for (long tile = first; tile < std::min(end, first + band); tile++) {
          auto x = (const T*)a.x + matrix * a.stack_stride + tile * TILE * a.row_stride + k * a.column_stride;
          pack_block(a, (T*)a.out + ((matrix * tiles + tile) * a.columns + k) * TILE, x, a.rows - tile * TILE,
                     a.columns - k);
        }
      }
    }
  });
}

void pack(const Pack& a) { (a.bytes == 1 ? pack_as<uint8_t> : a.bytes == 2 ? pack_as<uint16_t> : pack_as<uint32_t>)(a); }

}  // namespace

EXPORT(pack, Pack);
