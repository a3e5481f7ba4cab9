// linear, mlp and moe. All three multiply runs of inputs by tiles; a dense matrix is a stack of one expert.
#include <cmath>

#include "program.h"
#include "tile.h"

namespace {

// Which token goes to which expert: pairs sorted by expert, and cut into runs that one kernel call can take.
struct Routing {
  struct Pair { int32_t expert, token; float weight; };
  struct Run { long expert, first, count; };
  std::vector<Pair> pairs;
  std::vector<Run> runs;
  long tokens;

  void cut() {
    runs.clear();
    for (size_t i = 0; i < pairs.size(); i++) {
      if (runs.empty() || runs.back().expert != pairs[i].expert || runs.back().count == MAX_INPUTS) {
        runs.push_back({pairs[i].expert, long(i), 0});
      }
      runs.back().count++;
    }
  }
};

Routing& everyone(long tokens) {
  static Routing routing;
  routing.tokens = tokens;
  routing.pairs.resize(tokens);
  for (int32_t t = 0; t < tokens; t++) routing.pairs[t] = {0, t, 1};
  routing.cut();
  return routing;
}

// Each pair's input to one part of a matrix.
class Inputs {
 public:
  enum Rows { BY_TOKEN, BY_PAIR };  // what the rows of x are

  const Input* prepare(const Part& part, const Routing& routing, const float* x, long width, Rows rows) {
    auto& pairs = routing.pairs;
    bool shared = rows == BY_TOKEN && !part.perm;  // then all of a token's experts read the same input
    long count = shared ? routing.tokens : pairs.size(), bytes = input_bytes(part);
    char* room = rooms(count * bytes);
    Input *made = lists(count + pairs.size()), *by_pair = made + count;
    parallel_for(count, bytes ? ceil_div(8192, width) : count, [&](long i) {
      long row = shared || rows == BY_PAIR ? i : pairs[i].token;
      made[i] = prepare_input(part, shared ? 0 : pairs[i].expert, x + row * width, room + i * bytes);
    });
    for (size_t i = 0; i < pairs.size(); i++) by_pair[i] = made[shared ? pairs[i].token : i];
    return by_pair;
  }

 private:
  Scratch<char> rooms;
  Scratch<Input> lists;
};

// Calls body(run, tile) for every run and tile. A task is some 16 KB of one expert's tiles.
template <class Body>
void for_each_tile(const Routing& routing, long tiles, long tile_bytes, const Body& body) {
  parallel_for(routing.runs.size() * tiles, ceil_div(16384, tile_bytes),
               [&](long i) { body(routing.runs[i / tiles], i % tiles); });
}

struct Linear {
  float* out;
  long out_width;
  const float* x;
  long tokens, width;
  Matrix matrix;
};

void linear(const Linear& a) {
  static std::vector<Inputs> prepared;
  struct Span { const Part* part; const Input* inputs; long first_tile, first_output; };
  static std::vector<Span> spans;
  const Routing& routing = everyone(a.tokens);
  prepared.resize(std::max<size_t>(prepared.size(), a.matrix.count));
  spans.clear();
  long tiles = 0, outputs = 0;
  for (long p = 0; p < a.matrix.count; p++) {
    const Part& part = a.matrix.parts[p];
    const Input* inputs = p && same_input(part, *spans.back().part)
                              ? spans.back().inputs
                              : prepared[p].prepare(part, routing, a.x, a.width, Inputs::BY_TOKEN);
    spans.push_back({&part, inputs, tiles, outputs});
    tiles += part.tiles();
    outputs += part.rows;
  }
  for_each_tile(routing, tiles, a.matrix.parts->tile_bytes(), [&](const Routing::Run& run, long tile) {
    const Span* span = &spans.back();
    while (tile < span->first_tile) span--;
    tile -= span->first_tile;
    TileResult y;
    multiply_tile(*span->part, 0, tile, span->inputs + run.first, run.count, y);
    for (long m = 0; m < run.count; m++) {
      float* out = a.out + (run.first + m) * a.out_width + span->first_output;
      for (long h = 0, n = tile * TILE; h < SIDES; h++, n += LANES) store(out + n, y[m][h], span->part->rows - n);
    }
  });
}

struct Mlp {
  Matrix gate_up, down;
  long width;
};

struct Tokens {
  float* out;
  const float* x;
  long count, hidden;
};

// out[token] += weight * expert(x[token]) for each pair.
void add_experts(const Tokens& tokens, const Mlp& mlp, const Routing& routing) {
  static Inputs gate_inputs, up_inputs, down_inputs;
  static Scratch<float> scratch;
  const Part &gate = mlp.gate_up.parts[0], &up = mlp.gate_up.parts[1], &down = *mlp.down.parts;
  const long width = gate.tiles() * TILE, hidden = tokens.hidden;
  float* inner = scratch(routing.pairs.size() * width);

  const Input* x = gate_inputs.prepare(gate, routing, tokens.x, hidden, Inputs::BY_TOKEN);
  const Input* x_up = same_input(gate, up) ? x : up_inputs.prepare(up, routing, tokens.x, hidden, Inputs::BY_TOKEN);
  for_each_tile(routing, gate.tiles(), 2 * gate.tile_bytes(), [&](const Routing::Run& run, long tile) {
    TileResult g, u;
    multiply_tile(gate, run.expert, tile, x + run.first, run.count, g);
    multiply_tile(up, run.expert, tile, x_up + run.first, run.count, u);
    for (long m = 0; m < run.count; m++) {
      float* out = inner + (run.first + m) * width + tile * TILE;
      for (int h = 0; h < SIDES; h++) store(out + h * LANES, silu(g[m][h]) * u[m][h]);
    }
  });

  // A task owns some columns of `out` and adds the experts in order, so nothing is left to combine.
  const Input* y = down_inputs.prepare(down, routing, inner, width, Inputs::BY_PAIR);
  const long span = ceil_div(down.tiles(), 4 * thread_count());
  parallel_for(ceil_div(down.tiles(), span), [&](long task) {
    TileResult d;
    for (const Routing::Run& run : routing.runs) {
      for (long tile = task * span; tile < std::min(down.tiles(), (task + 1) * span); tile++) {
        multiply_tile(down, run.expert, tile, y + run.first, run.count, d);
        for (long m = 0; m < run.count; m++) {
          const Routing::Pair& pair = routing.pairs[run.first + m];
          float* out = tokens.out + pair.token * hidden;
          for (long h = 0, n = tile * TILE; h < SIDES; h++, n += LANES) {
            store(out + n, fma(d[m][h], splat(pair.weight), load(out + n, hidden - n)), hidden - n);
          }
        }
      }
    }
  });
}

struct DenseMlp {
  Tokens tokens;
  Mlp mlp;
};

void mlp(const DenseMlp& a) {
  std::fill_n(a.tokens.out, a.tokens.count * a.tokens.hidden, 0.0f);
  add_experts(a.tokens, a.mlp, everyone(a.tokens.count));
}

struct Moe {
  Tokens tokens;
  Matrix router;
  Mlp experts;
  long count, top_k, renormalize;
  Mlp shared;  // of width 0 if there is none
};

void route(const Moe& a, int32_t token, const float* logits, Routing::Pair* chosen) {
  long held = 0;
  for (int32_t e = 0; e < a.count; e++) {  // an insertion sort that keeps the first top_k
    if (held == a.top_k && !(logits[e] > chosen[held - 1].weight)) continue;
    long i = held < a.top_k ? held++ : held - 1;
    for (; i && logits[e] > chosen[i - 1].weight; i--) chosen[i] = chosen[i - 1];
    chosen[i] = {e, token, logits[e]};
  }
  float most = chosen[0].weight, total = 0;
  for (long i = 0; i < a.top_k; i++) total += chosen[i].weight = std::exp(chosen[i].weight - most);
  if (!a.renormalize) {
    total = 0;
    for (long e = 0; e < a.count; e++) total += std::exp(logits[e] - most);
  }
  for (long i = 0; i < a.top_k; i++) chosen[i].weight /= total;
}

void moe(const Moe& a) {
  static Scratch<float> scratch;
  static Routing routing;
  const long tokens = a.tokens.count, width = a.count + 1;
  float* logits = scratch(tokens * width);
  linear({logits, width, a.tokens.x, tokens, a.tokens.hidden, a.router});

  routing.tokens = tokens;
  routing.pairs.resize(tokens * a.top_k);
  parallel_for(tokens, 16, [&](long t) { route(a, t, logits + t * width, &routing.pairs[t * a.top_k]); });
  std::sort(routing.pairs.begin(), routing.pairs.end(),
            [](auto& p, auto& q) { return p.expert != q.expert ? p.expert < q.expert : p.token < q.token; });
  routing.cut();

  std::fill_n(a.tokens.out, tokens * a.tokens.hidden, 0.0f);
  add_experts(a.tokens, a.experts, routing);
  if (a.shared.width) {
    Routing& all = everyone(tokens);
    for (auto& pair : all.pairs) pair.weight = 1 / (1 + std::exp(-logits[pair.token * width + a.count]));
    add_experts(a.tokens, a.shared, all);
  }
}

}  // namespace

EXPORT(linear, Linear);
EXPORT(mlp, DenseMlp);
EXPORT(moe, Moe);
