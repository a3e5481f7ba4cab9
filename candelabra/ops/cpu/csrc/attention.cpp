// Paged attention on an fp16 or fp8 cache.
//
// A page of keys is [dim][PAGE] and a page of values is [dim / TILE][PAGE][TILE]. Both are then tiles, and the
// matmul's inner loop serves for scores and for outputs. The context is taken in chunks at fixed positions, and a
// masked position adds exactly zero, so a query's result does not depend on the queries beside it.
#include <cmath>

#include "operands.h"
#include "pool.h"
#include "simd.h"

ARGUMENTS(Attend, {
  float *out, *qkv;
  Attention layer;
  void* cache;
  long entry_bytes;
  Batch batch;

  float* head(long token, long index) const {  // queries, then keys, values and gates
    return qkv + (token * ((1 + layer.gated) * layer.heads + 2 * layer.kv_heads) + index) * layer.dim;
  }
  template <class Entry>
  Entry* keys(long row, long position, long kv_head) const {
    long page = batch.page_table[row * batch.table_width + position / PAGE];
    return (Entry*)cache + (page * 2 * layer.kv_heads + kv_head) * PAGE * layer.dim;
  }
  template <class Entry>
  Entry* values(long row, long position, long kv_head) const {
    return keys<Entry>(row, position, layer.kv_heads + kv_head);
  }
});

namespace {

static_assert(PAGE == TILE);
constexpr long CHUNK = 256;   // positions between two rescalings of the running softmax
constexpr long QUERIES = 48;  // in one task
constexpr long MAX_DIM = 512;

template <class Entry>
void store_clamped(Entry* to, Vec x) {
  constexpr float most = sizeof(Entry) == 1 ? 448 : 65504;
  store(to, min(splat(most), max(splat(-most), x)));
}

template <class Entry>
void rotate_and_store(const Attend& a, long token) {
  const Attention& layer = a.layer;
  const long position = a.batch.positions[token], row = a.batch.rows[token], half = layer.frequency_count;
  float cos[MAX_DIM / 2], sin[MAX_DIM / 2];
  for (long i = 0; i < half; i++) {
    long shift = a.batch.shifts ? a.batch.shifts[i % 3 * a.batch.token_count + token] : 0;
    float angle = (position + shift) * layer.frequencies[i];
    cos[i] = std::cos(angle) * float(layer.magnitude);
    sin[i] = std::sin(angle) * float(layer.magnitude);
  }
  for (long h = 0; h < layer.heads + layer.kv_heads; h++) {
    float* x = a.head(token, h);
    if (layer.q_norm) rms_norm(x, x, h < layer.heads ? layer.q_norm : layer.k_norm, layer.dim, layer.eps);
    for (long i = 0; i < half; i++) {
      float first = x[i], second = x[i + half];
      x[i] = first * cos[i] - second * sin[i];
      x[i + half] = second * cos[i] + first * sin[i];
    }
  }
  for (long h = 0, entry = position % PAGE; h < layer.kv_heads; h++) {
    const float *k = a.head(token, layer.heads + h), *v = a.head(token, layer.heads + layer.kv_heads + h);
    Entry *keys = a.keys<Entry>(row, position, h), *values = a.values<Entry>(row, position, h), rounded[LANES];
    for (long d = 0; d < layer.dim; d += LANES) {
      store_clamped(rounded, load(k + d) / float(layer.k_scale));
      for (long i = 0; i < LANES; i++) keys[(d + i) * PAGE + entry] = rounded[i];
      store_clamped(values + (d / TILE * PAGE + entry) * TILE + d % TILE, load(v + d) / float(layer.v_scale));
    }
  }
}

// Queries of one sequence that read one KV head. They are numbered token after token, head after head.
struct Task { long first_token, kv_head, first, count; };

struct Softmax {
  float most = -1e30f, total = 0;

  // Turns the scores in [from, to) into weights and the rest into zeros. Returns the factor for earlier sums.
  float update(float* scores, long length, long from, long to, float scale) {
    std::fill(scores, scores + std::clamp(from, 0L, length), -INFINITY);
    std::fill(scores + std::clamp(to, 0L, length), scores + length, -INFINITY);
    Vec tops = splat(most), sums = {};
    for (long i = 0; i < length; i += LANES) tops = max(load(scores + i) * scale, tops);
    float top = largest(tops), fade = std::exp(most - top);
    for (long i = 0; i < length; i += LANES) {
      Vec weight = exp(load(scores + i) * scale - top);
      store(scores + i, weight);
      sums += weight;
    }
    most = top;
    total = total * fade + sum(sums);
    return fade;
  }
};

template <class Entry>
void attend(const Attend& a, const Task& task) {
  const Attention& layer = a.layer;
  constexpr float unit = sizeof(Entry) == 1 ? E4M3_UNIT : 1;
  const long group = layer.heads / layer.kv_heads, row = a.batch.rows[task.first_token], count = task.count, dim = layer.dim;
  alignas(64) float scores[QUERIES][CHUNK + LANES];
  const float *queries[QUERIES], *weights[QUERIES], *gates[QUERIES];
  float *outs[QUERIES], fades[QUERIES];
  long ends[QUERIES];  // one past each query's position
  Softmax softmax[QUERIES];
  for (long i = 0; i < count; i++) {
    long token = task.first_token + (task.first + i) / group, head = task.kv_head * group + (task.first + i) % group;
    queries[i] = a.head(token, head);
    gates[i] = a.head(token, layer.heads + 2 * layer.kv_heads + head);
    weights[i] = scores[i];
    outs[i] = a.out + (token * layer.heads + head) * dim;
    ends[i] = a.batch.positions[token] + 1;
    std::fill_n(outs[i], dim, 0.0f);
  }

  const long end = ends[count - 1], window = layer.window ? layer.window : end;
  for (long base = std::max(0L, ends[0] - window) / CHUNK * CHUNK; base < end; base += CHUNK) {
    const long length = std::min(CHUNK, end - base);
    // Pages lie apart, so the processor cannot foresee them: reading keys fetches their values, and reading
    // values fetches the next keys.
    const Entry *values[CHUNK / PAGE], *next_keys[CHUNK / PAGE];
    for (long p = 0; p < length; p += PAGE) {
      const Entry* keys = a.keys<Entry>(row, base + p, task.kv_head);
      values[p / PAGE] = a.values<Entry>(row, base + p, task.kv_head);
      next_keys[p / PAGE] = a.keys<Entry>(row, std::min(base + p + CHUNK, end - 1), task.kv_head);
      in_runs<FLOAT_ROWS>(count, [&](long first, auto n) {
        Vec sums[n][SIDES] = {};
        accumulate<n>(sums, keys, values[p / PAGE], queries + first, 0, dim);
        UNROLL for (int m = 0; m < n.value; m++) {
          UNROLL for (int h = 0; h < SIDES; h++) store(scores[first + m] + p + h * LANES, sums[m][h]);
        }
      });
    }
    for (long i = 0; i < count; i++) {
      long from = std::max(ends[i] - window, std::min(layer.first, ends[i] - 1)), padded = ceil_div(length, PAGE) * PAGE;
      fades[i] = softmax[i].update(scores[i], padded, from - base, ends[i] - base, layer.scale * layer.k_scale * unit);
    }
    for (long d = 0; d < dim; d += TILE) {
      in_runs<FLOAT_ROWS>(count, [&](long first, auto n) {
        Vec sums[n][SIDES];
        UNROLL for (int m = 0; m < n.value; m++) {
          UNROLL for (int h = 0; h < SIDES; h++) sums[m][h] = load(outs[first + m] + d + h * LANES) * fades[first + m];
        }
        for (long p = 0; p < length; p += PAGE) {
          const Entry *tile = values[p / PAGE] + d * PAGE, *ahead = next_keys[p / PAGE] + d * PAGE;
          accumulate<n>(sums, tile, ahead, weights + first, p, std::min(PAGE, length - p));
        }
        UNROLL for (int m = 0; m < n.value; m++) {
          UNROLL for (int h = 0; h < SIDES; h++) store(outs[first + m] + d + h * LANES, sums[m][h]);
        }
      });
    }
  }

  for (long i = 0; i < count; i++) {
    for (long d = 0; d < dim; d += LANES) {
      Vec y = load(outs[i] + d) * float(layer.v_scale * unit / softmax[i].total);
      store(outs[i] + d, layer.gated ? y * sigmoid(load(gates[i] + d)) : y);
    }
  }
}

void attention(const Attend& a) {
  const Attention& layer = a.layer;
  static std::vector<Task> tasks;
  const Batch& batch = a.batch;
  const bool fp8 = a.entry_bytes == 1;
  parallel_for(batch.token_count, [&](long t) { (fp8 ? rotate_and_store<E4M3> : rotate_and_store<Half>)(a, t); });
  // A task reads its KV head once for all its queries, so they are split further only to give each thread some.
  const long size = std::min(QUERIES, ceil_div(batch.token_count * layer.heads, thread_count()));
  tasks.clear();
  for (long s = 0; s < batch.sequence_count; s = batch.next(s)) {
    long queries = (batch.starts[batch.next(s)] - batch.starts[s]) * (layer.heads / layer.kv_heads);
    for (long h = 0; h < layer.kv_heads; h++) {
      for (long i = 0; i < queries; i += size) tasks.push_back({batch.starts[s], h, i, std::min(size, queries - i)});
    }
  }
  parallel_for(tasks.size(), [&](long i) { (fp8 ? attend<E4M3> : attend<Half>)(a, tasks[i]); });
}

}  // namespace

EXPORT(attention, Attend);
