// Sampling without a sort of the vocabulary. ops/reference/sampling.py is the specification.
#include <cfloat>
#include <cmath>

#include "operands.h"
#include "pool.h"
#include "simd.h"

ARGUMENTS(Sample, {
  float* logits;  // [ranks][count][shard]
  long count, shard;
  SamplingTables tables;
  Picks picks;
  long bias_width, answer_width;
});

namespace {

constexpr int32_t NOT_FINITE = -1, REJECTED = -2;

// Gumbel noise lies between -3.7 and 36.8, so a token this far below the best can never win.
constexpr float HOPELESS = -41;

// One row's logits, followed by -inf up to a whole vector.
struct Row {
  float* x;
  long size;

  float most() const {
    Vec top = splat(-INFINITY);
    for (long i = 0; i < size; i += LANES) top = max(load(x + i), top);
    return largest(top);
  }

  bool finite() const {
    Ints bad = {};
    for (long i = 0; i < size; i += LANES) bad |= ~(abs(load(x + i, size - i)) <= FLT_MAX);
    return !any(bad);
  }

  float log_sum_exp() const {
    float top = most();
    double total = 0;
    for (long i = 0; i < size; i += LANES) total += sum(exp(load(x + i) - top));
    return top + std::log(total);
  }

  // Visits the tokens at or above `floor`, which the visitor may raise.
  template <class Visit>
  void scan(const float& floor, const Visit& visit) const {
    for (long i = 0; i < size; i += LANES) {
      if (!any(load(x + i) >= floor)) continue;
      for (long t = i; t < std::min(size, i + LANES); t++) {
        if (x[t] >= floor) visit(t);
      }
    }
  }

  // The k likeliest tokens in order. Most tokens cost one comparison with the least in a heap.
  const int32_t* likeliest(long k) const {
    static thread_local Scratch<int32_t> scratch;
    int32_t* heap = scratch(k + 1);
    auto better = [&](int32_t a, int32_t b) { return x[a] > x[b] || (x[a] == x[b] && a < b); };
    float floor = -INFINITY;
    long held = 0;
    scan(floor, [&](long token) {
      heap[held++] = token;
      std::push_heap(heap, heap + held, better);
      if (held > k) std::pop_heap(heap, heap + held--, better);
      if (held == k) floor = x[*heap];
    });
    std::sort_heap(heap, heap + held, better);
    return heap;
  }
};

// The least logit that top-p keeps, of those at or above `floor`. A histogram of the mass finds the bin in which
// the cut falls, and only that bin is sorted.
float nucleus_floor(const Row& row, float floor, float top_p) {
  constexpr int BINS_PER_UNIT = 32;
  static thread_local std::vector<float> edge;
  double mass[1 - int(HOPELESS) * BINS_PER_UNIT] = {}, total = 0;
  auto bin_of = [](float x) { return int(-x * BINS_PER_UNIT); };
  for (long i = 0; i < row.size; i += LANES) {
    Vec x = load(row.x + i);
    if (!any(x >= floor)) continue;
    Vec weight = exp(x);
    for (int j = 0; j < LANES; j++) {
      if (x[j] >= floor) mass[bin_of(x[j])] += weight[j];
    }
  }
  for (double part : mass) total += part;
  double wanted = total * top_p;
  int bin = 0;
  for (; bin < bin_of(floor) && mass[bin] < wanted; bin++) wanted -= mass[bin];
  edge.clear();
  row.scan(std::max(floor, -(bin + 1.0f) / BINS_PER_UNIT), [&](long token) {
    if (bin_of(row.x[token]) == bin) edge.push_back(row.x[token]);
  });
  std::sort(edge.rbegin(), edge.rend());
  for (float x : edge) {
    floor = x;
    if ((wanted -= std::exp(x)) <= 0) break;
  }
  return floor;
}

uint64_t mix(uint64_t z) {
  z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9;
  z = (z ^ z >> 27) * 0x94D049BB133111EB;
  return z ^ z >> 31;
}

long gumbel_max(const Row& row, float floor, uint64_t seed, long position) {
  constexpr uint64_t GOLDEN = 0x9E3779B97F4A7C15;
  const uint64_t key = mix(mix(seed) + GOLDEN * (position + 1));
  double best = -INFINITY;
  long winner = 0;
  row.scan(floor, [&](long token) {
    uint64_t bits = mix(key + GOLDEN * (token + 1));
    // The noise is below -log(1 - u), which the leading ones bound. That spares nearly all the logarithms.
    if (row.x[token] + (__builtin_clzll(~bits | 1) + 1) * 0.6932 < best) return;
    double score = row.x[token] - std::log(-std::log(((bits >> 12) + 0.5) * 0x1p-52));
    if (score > best) best = score, winner = token;
  });
  return winner;
}

long choose(const Sample& a, const Row& row, long r) {
  const SamplingTables& tables = a.tables;
  const Picks& picks = a.picks;
  const long index = picks.rows[r];
  const Floats& f = tables.floats[index];
  const Longs& n = tables.ints[index];
  float* x = row.x;
  for (long i = index * a.bias_width, end = i + n.biases; i < end; i++) x[tables.bias_tokens[i]] += tables.bias_values[i];
  const bool penalised = f.presence != 0 || f.frequency != 0 || f.repetition != 1;
  int32_t* seen = tables.seen + index * tables.vocab;
  for (long t = 0; penalised && t < tables.vocab; t++) {
    if (!seen[t]) continue;
    x[t] = std::clamp(x[t] > 0 ? x[t] / f.repetition : x[t] * f.repetition, -1e37f, 1e37f);
    x[t] -= f.frequency * (seen[t] / 2) + f.presence * (seen[t] >= 2);
  }

  if (picks.masked && picks.masked[r]) {
    const uint32_t* mask = picks.masks + r * picks.mask_words;
    for (long t = 0; t < tables.vocab; t++) x[t] = mask[t / 32] >> t % 32 & 1 ? x[t] : -INFINITY;
  }

  long token;
  if (f.temperature == 0) {
    token = *row.likeliest(1);
  } else {
    float top = row.most(), floor = std::max<float>(HOPELESS, std::log(double(f.min_p)));
    for (long i = 0; i < tables.vocab; i += LANES) store(x + i, (load(x + i) - top) / f.temperature);
    if (n.top_k > 0 && n.top_k < tables.vocab) floor = std::max(floor, x[row.likeliest(n.top_k)[n.top_k - 1]]);
    if (f.top_p < 1) floor = nucleus_floor(row, floor, f.top_p);
    token = gumbel_max(row, floor, n.seed, picks.positions[r]);
  }
  tables.last_tokens[index] = token;
  if (tables.accepted) tables.accepted[index] = picks.depths ? picks.depths[r] : 0;
  if (penalised) seen[token] += 2;
  return token;
}

void sample_row(const Sample& a, long r) {
  const SamplingTables& tables = a.tables;
  const Picks& picks = a.picks;
  static thread_local Scratch<float> scratch;
  auto logit = [&](long token) { return a.logits + (token / a.shard * a.count + r) * a.shard + token % a.shard; };
  Row row = {scratch(tables.vocab + LANES), tables.vocab};
  for (long t = 0; t < tables.vocab; t += a.shard) std::copy_n(logit(t), std::min(a.shard, tables.vocab - t), row.x + t);
  std::fill_n(row.x + tables.vocab, LANES, -INFINITY);

  int32_t* tokens = picks.tokens + r * a.answer_width;
  if (!row.finite()) {
    tokens[0] = NOT_FINITE;
    return;
  }
  const long index = picks.rows[r], alternatives = std::min<long>(tables.ints[index].alternatives, tables.vocab);
  const float norm = alternatives >= 0 ? row.log_sum_exp() : 0;
  if (alternatives > 0) std::copy_n(row.likeliest(alternatives), alternatives, tokens + 1);
  tokens[0] = picks.targets[r] >= 0 ? picks.targets[r] : choose(a, row, r);
  for (long i = 0; i <= alternatives; i++) picks.logprobs[r * a.answer_width + i] = *logit(tokens[i]) - norm;
}

void sample(const Sample& a) {
  const SamplingTables& tables = a.tables;
  const Picks& picks = a.picks;
  auto is_draft = [&](long r) { return r < a.count && picks.depths && picks.depths[r]; };
  parallel_for(a.count, [&](long r) {
    if (is_draft(r)) return;
    sample_row(a, r);
    while (is_draft(++r)) {
      long draft = picks.drafts[r] < 0 ? tables.last_tokens[~picks.drafts[r] * tables.row_count + picks.rows[r]] : picks.drafts[r];
      picks.tokens[r * a.answer_width] = REJECTED;
      if (picks.tokens[(r - 1) * a.answer_width] == draft) sample_row(a, r);
    }
  });
}

}  // namespace

EXPORT(sample, Sample);
