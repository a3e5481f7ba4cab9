// The ops that treat each token alone.
#include "tile.h"

ARGUMENTS(Embed, {
  float* out;
  Matrix table;
  long first;
  double scale;
  Batch batch;
});

ARGUMENTS(AddNorm, {
  float *out, *residual;
  const float* x;
  double scale;
  const float* weight;
  double eps;
  long tokens, width;
});

// An index that is null counts up.
ARGUMENTS(MoveRows, {
  float* out;
  const float* x;
  const int32_t *targets, *sources;
  long count, width;
});

ARGUMENTS(AddAccepted, {
  int32_t* values;
  long lines, count;
  const int32_t *rows, *accepted;
});

namespace {

// The table is in tiles, since it may be the LM head too.
template <class W>
void read_row(float* out, const Part& table, long row, float scale) {
  auto w = (const W*)table.codes + row / TILE * table.columns * TILE + row % TILE / LANES * LANES;
  for (long k = 0; k < table.columns; k++) out[k] = load(w + k * TILE)[row % LANES] * scale;
}

void embed(const Embed& a) {
  const Part& table = *a.table.parts;
  auto read = table.kind == BF16 ? read_row<BFloat> : table.kind == FP16 ? read_row<Half> : read_row<float>;
  parallel_for(a.batch.token_count, [&](long t) {
    long token = a.batch.tokens[t];
    long row = (token < 0 ? a.batch.last_tokens[~token * a.batch.row_count + a.batch.rows[t]] : token) - a.first;
    float* out = a.out + t * table.columns;
    if (row >= 0 && row < table.rows) return read(out, table, row, a.scale);
    std::fill_n(out, table.columns, 0.0f);
  });
}

void add_norm(const AddNorm& a) {
  parallel_for(a.tokens, 8, [&](long t) {
    float *residual = a.residual + t * a.width, scale = a.scale;
    for (long i = 0; a.x && i < a.width; i++) residual[i] += scale * a.x[t * a.width + i];
    rms_norm(a.out + t * a.width, residual, a.weight, a.width, a.eps);
  });
}

void move_rows(const MoveRows& a) {
  for (long r = 0; r < a.count; r++) {
    long from = a.sources ? a.sources[r] : r, to = a.targets ? a.targets[r] : r;
    if (from >= 0 && to >= 0) std::copy_n(a.x + from * a.width, a.width, a.out + to * a.width);
  }
}

void add_accepted(const AddAccepted& a) {
  for (long i = 0; i < a.lines * a.count; i++) a.values[i] += a.accepted[a.rows[i % a.count]];
}

}  // namespace

EXPORT(embed, Embed);
EXPORT(add_norm, AddNorm);
EXPORT(move_rows, MoveRows);
EXPORT(add_accepted, AddAccepted);
