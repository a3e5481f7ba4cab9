#include "program.h"

#include "pool.h"

VISIBLE void run_program(const int64_t* words, long count, long threads) {
  [[maybe_unused]] FlushSubnormals flush;
  use_threads(threads);
  for (const int64_t* end = words + count; words < end;) {
    auto op = (const Op*)*words++;
    op->call(words);
    words += op->words;
  }
}

// Ask the portable build.
VISIBLE int has_avx2() {
#ifdef __x86_64__
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");  // every such processor has F16C
#else
  return 0;
#endif
}
