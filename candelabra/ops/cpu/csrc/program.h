// How Python calls a kernel. A program is a list of 8-byte words: an Op's address, its arguments, the next Op...
// So every struct of arguments has only pointers, longs and doubles, in the order in which Python gives them.
#pragma once

#include <cstdint>

#define VISIBLE extern "C" __attribute__((visibility("default")))

struct Op {
  long words;  // of its arguments; Python checks each call against it
  void (*call)(const void* arguments);
};

#define EXPORT(name, Arguments) \
  VISIBLE const Op op_##name = {sizeof(Arguments) / 8, [](const void* a) { name(*(const Arguments*)a); }}

constexpr long PAGE = 16, MAX_DRAFTS = 8;  // as in limits.py

// As in ops/operands.py.
struct Batch {
  const int32_t *tokens, *positions, *rows, *starts;
  long singles, longest;
  const int32_t *page_table, *slots, *last_tokens, *depths, *folds, *shifts;
  long token_count, sequence_count, table_width;

  // The sequence after s and its drafts.
  long next(long s) const {
    while (++s < sequence_count && depths && depths[s]) {}
    return s;
  }
};
