// A counter that threads or processes can wait on.
#pragma once

#include <atomic>
#include <chrono>
#include <climits>
#include <cstdint>
#include <thread>

#ifdef __linux__
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

class alignas(64) Counter {
 public:
  uint32_t value() const { return count.load(); }

  void add(uint32_t n) {
    count += n;
    if (sleepers.load()) wake();
  }

  // Spins first, as the wait is usually shorter than a wake-up, and then sleeps. It never yields: on a busy
  // machine that gives the core away for a whole time slice, thousands of times a second.
  void wait_for(uint32_t target, long spin_microseconds) {
    auto reached = [&](uint32_t now) { return int32_t(now - target) >= 0; };
    auto deadline = std::chrono::steady_clock::now() + std::chrono::microseconds(spin_microseconds);
    do {
      for (int spins = 0; spins < 64; spins++) {
        if (reached(value())) return;
        pause();
      }
    } while (std::chrono::steady_clock::now() < deadline);
    sleepers++;
    for (uint32_t now; !reached(now = value());) sleep_while(now);
    sleepers--;
  }

 private:
  std::atomic<uint32_t> count{0}, sleepers{0};

  static void pause() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");
#endif
  }

#ifdef __linux__
  void sleep_while(uint32_t now) { syscall(SYS_futex, &count, FUTEX_WAIT, now, nullptr, nullptr, 0); }
  void wake() { syscall(SYS_futex, &count, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0); }
#else
  void sleep_while(uint32_t) { std::this_thread::sleep_for(std::chrono::milliseconds(1)); }
  void wake() {}
#endif
};
