// Each thread gets a run of neighbouring tasks, so that it streams through memory, and then steals from the
// others. A job is over when its tasks are, not when every thread has shown up: a thread that has no core at
// the moment holds up nobody.
#include "pool.h"

#include "counter.h"

namespace {

constexpr long MAX_THREADS = 256;
constexpr long SPIN = 300;  // microseconds: longer than Python takes between two steps
constexpr long VICTIMS = 4;  // how many shares a worker looks at; the caller looks at all

struct alignas(64) Share {
  std::atomic<long> left{0};
  long end = 0;
};

Share shares[MAX_THREADS];
Counter jobs, done;
std::atomic<long> threads{1};
long started = 1;
void (*job)(const void*, long);
const void* job_context;

// A claim that succeeds belongs to the present job, which cannot end before that task does.
void work(long self, long reach) {
  long finished = 0, count = threads;
  for (long i = 0; i < std::min(reach, count); i++) {
    Share& share = shares[(self + i) % count];
    for (long left; share.left.load(std::memory_order_relaxed) > 0 && (left = share.left--) > 0; finished++) {
      job(job_context, share.end - left);
    }
  }
  if (finished) done.add(finished);
}

void worker(long self) {
  [[maybe_unused]] FlushSubnormals flush;
  for (;;) {
    uint32_t seen = jobs.value();
    if (self < threads) work(self, VICTIMS);
    jobs.wait_for(seen + 1, SPIN);
  }
}

}  // namespace

long thread_count() { return threads; }

void use_threads(long count) {
  threads = std::min(count, MAX_THREADS);
  for (; started < threads; started++) std::thread(worker, started).detach();
}

void run_tasks(long count, void (*task)(const void*, long), const void* context) {
  long n = threads;
  if (count <= 1 || n == 1) {
    for (long i = 0; i < count; i++) task(context, i);
    return;
  }
  job = task;
  job_context = context;
  uint32_t target = done.value() + count;
  for (long t = 0; t < n; t++) {
    shares[t].end = ceil_div(count * (t + 1), n);
    shares[t].left.store(shares[t].end - ceil_div(count * t, n), std::memory_order_release);
  }
  jobs.add(1);
  work(0, n);
  done.wait_for(target, SPIN);
}
