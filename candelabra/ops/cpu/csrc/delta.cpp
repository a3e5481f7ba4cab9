// Gated DeltaNet. A head's state is stored in strips of value columns, [dim / STRIP][dim keys][STRIP]. Columns do
// not interact, so a strip stays in the first-level cache while all of a sequence's tokens pass over it.
#include <cmath>

#include "pool.h"
#include "program.h"
#include "simd.h"

namespace {

constexpr int VECS = 4;
constexpr long STRIP = VECS * LANES;

struct DeltaNet {
  float* out;
  const float* x;
  long key_heads, value_heads, dim;
  const float *conv, *decay, *dt_bias, *norm;
  double eps;
  float *window, *state;
  Batch batch;

  long channels() const { return (2 * key_heads + value_heads) * dim; }
  const float* inputs(long token) const { return x + token * (channels() + value_heads * (dim + 2)); }
};

struct Sequence {
  long first, end, slot;
  bool fresh;

  Sequence(const Batch& batch, long s)
      : first(batch.starts[s]), end(batch.starts[s + 1]), slot(batch.slots[batch.rows[first]]),
        fresh(batch.positions[first] == 0) {}
};

// The convolution of one head of q, k or v, into mixed [heads][tokens][dim]. Queries and keys get their length.
void convolve(const DeltaNet& a, const Sequence& seq, long head, float* mixed) {
  const long channels = a.channels(), dim = a.dim;
  mixed += head * a.batch.token_count * dim;
  float* window = a.window + seq.slot * 3 * channels + head * dim;
  const float* taps = a.conv + head * dim;
  for (long i = 0; seq.fresh && i < 3; i++) std::fill_n(window + i * channels, dim, 0.0f);
  auto input = [&](long t) { return t < seq.first ? window + (t - seq.first + 3) * channels : a.inputs(t) + head * dim; };

  for (long t = seq.first; t < seq.end; t++) {
    const float* u[4] = {input(t - 3), input(t - 2), input(t - 1), input(t)};
    float* y = mixed + t * dim;
    for (long d = 0; d < dim; d += LANES) {
      Vec total = {};
      UNROLL for (int i = 0; i < 4; i++) total = fma(load(u[i] + d), load(taps + i * channels + d), total);
      store(y + d, silu(total));
    }
    if (head >= 2 * a.key_heads) continue;
    float scale = 1 / std::sqrt((sum_of_squares(y, dim) + 1e-6f) * (head < a.key_heads ? dim : 1));
    for (long d = 0; d < dim; d += LANES) store(y + d, load(y + d) * scale);
  }
  for (long i = 0; i < 3; i++) std::copy_n(input(seq.end - 3 + i), dim, window + i * channels);
}

// One token's update of one strip. Its output replaces v.
INLINE void update(float* strip, long dim, const float* q, const float* k, float* v, float alpha, float beta) {
  Vec recalled[2][VECS] = {}, delta[VECS], out[VECS] = {};  // two sums, as each addition waits for the one before
  for (long i = 0; i < dim; i += 2) {
    UNROLL for (int j = 0; j < 2 * VECS; j++) {
      Vec& total = recalled[j / VECS][j % VECS];
      total = fma(load(strip + i * STRIP + j * LANES), splat(k[i + j / VECS]), total);
    }
  }
  UNROLL for (int j = 0; j < VECS; j++) delta[j] = beta * (load(v + j * LANES) - alpha * (recalled[0][j] + recalled[1][j]));
  for (long i = 0; i < dim; i++) {
    Vec key = splat(k[i]), query = splat(q[i]);
    UNROLL for (int j = 0; j < VECS; j++) {
      Vec memory = fma(key, delta[j], alpha * load(strip + i * STRIP + j * LANES));
      store(strip + i * STRIP + j * LANES, memory);
      out[j] = fma(query, memory, out[j]);
    }
  }
  UNROLL for (int j = 0; j < VECS; j++) store(v + j * LANES, out[j]);
}

void run_head(const DeltaNet& a, const Sequence& seq, long head, float* mixed) {
  static thread_local Scratch<float> scratch;
  const long dim = a.dim, key_head = head / (a.value_heads / a.key_heads), plane = a.batch.token_count * dim;
  const float *q = mixed + key_head * plane, *k = q + a.key_heads * plane;
  float* v = mixed + (2 * a.key_heads + head) * plane;
  float *alpha = scratch(2 * seq.end), *beta = alpha + seq.end;
  for (long t = seq.first; t < seq.end; t++) {
    const float* b = a.inputs(t) + a.channels() + a.value_heads * dim + head;
    float rate = b[a.value_heads] + a.dt_bias[head];
    alpha[t] = std::exp(a.decay[head] * (rate > 20 ? rate : std::log1p(std::exp(rate))));
    beta[t] = 1 / (1 + std::exp(-*b));
  }

  float* state = a.state + (seq.slot * a.value_heads + head) * dim * dim;
  if (seq.fresh) std::fill_n(state, dim * dim, 0.0f);
  for (long d = 0; d < dim; d += STRIP) {
    for (long t = seq.first; t < seq.end; t++) {
      update(state + d * dim, dim, q + t * dim, k + t * dim, v + t * dim + d, alpha[t], beta[t]);
    }
  }

  for (long t = seq.first; t < seq.end; t++) {
    float* out = a.out + (t * a.value_heads + head) * dim;
    const float* z = a.inputs(t) + a.channels() + head * dim;
    rms_norm(out, v + t * dim, a.norm, dim, a.eps);
    for (long d = 0; d < dim; d += LANES) store(out + d, load(out + d) * silu(load(z + d)));
  }
}

void delta_net(const DeltaNet& a) {
  static Scratch<float> scratch;
  float* mixed = scratch(a.batch.token_count * a.channels());
  const long count = a.batch.sequence_count;
  parallel_for(count * a.channels() / a.dim, [&](long i) { convolve(a, {a.batch, i % count}, i / count, mixed); });
  parallel_for(count * a.value_heads, [&](long i) { run_head(a, {a.batch, i % count}, i / count, mixed); });
}

}  // namespace

EXPORT(delta_net, DeltaNet);
