// The process's one thread pool.
#pragma once

#include <algorithm>
#include <vector>

long thread_count();
void use_threads(long count);
void run_tasks(long count, void (*task)(const void* context, long index), const void* context);

// Calls task(i) for each i below count, on any threads, and returns when all are done.
template <class Task>
void parallel_for(long count, const Task& task) {
  run_tasks(count, [](const void* context, long i) { (*(const Task*)context)(i); }, &task);
}

inline long ceil_div(long a, long b) { return (a + b - 1) / b; }

// The same for items too small to be a task each: a task takes `grain` of them.
template <class Task>
void parallel_for(long count, long grain, const Task& task) {
  parallel_for(ceil_div(count, grain), [&](long run) {
    for (long i = run * grain; i < std::min(count, (run + 1) * grain); i++) task(i);
  });
}

// Memory that only grows, so a step allocates nothing unless it is the largest so far.
template <class T>
class Scratch {
 public:
  T* operator()(size_t count) {
    if (count * sizeof(T) > lines.size() * sizeof(Line)) {
      lines = {};
      lines.resize(count * sizeof(T) / sizeof(Line) + 1);
    }
    return (T*)lines.data();
  }

 private:
  struct alignas(64) Line { char bytes[64]; };
  std::vector<Line> lines;
};

// While one lives, this thread treats subnormal floats as zero. A decaying state would crawl through them.
class FlushSubnormals {
#ifdef __x86_64__
 public:
  FlushSubnormals() { __builtin_ia32_ldmxcsr(saved | 0x8040); }
  ~FlushSubnormals() { __builtin_ia32_ldmxcsr(saved); }

 private:
  unsigned saved = __builtin_ia32_stmxcsr();
#endif
};
