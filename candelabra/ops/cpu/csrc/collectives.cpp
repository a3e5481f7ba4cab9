// Collectives between the ranks of one machine, through memory that they all map.
//
// In each round a rank posts a piece in its mailbox, waits for the others, and reads all the mailboxes.
// Rounds use two sets of them in turn: no rank can be two rounds ahead, so one barrier a round is enough.
#include "counter.h"
#include "pool.h"
#include "program.h"

ARGUMENTS(Group, {
  Counter* arrivals;  // shared
  float* mailboxes;   // shared: [2][size][room]
  uint32_t* rounds;   // this rank's own count
  long rank, size, room;
  long spin;  // microseconds

  // Calls read(offset, length, mailboxes) for each piece of x.
  template <class Read>
  void exchange(const float* x, long count, const Read& read) const {
    for (long offset = 0; offset < count; offset += room) {
      long length = std::min(room, count - offset);
      uint32_t round = ++*rounds;
      float* posted = mailboxes + round % 2 * size * room;
      std::copy_n(x + offset, length, posted + rank * room);
      arrivals->add(1);
      arrivals->wait_for(round * size, spin);
      read(offset, length, posted);
    }
  }
});

ARGUMENTS(AllReduce, {
  Group group;
  float* x;
  long count;
});

ARGUMENTS(AllGather, {
  Group group;
  float* out;
  const float* x;
  long count;
});

namespace {

// Every rank adds in the same order, and so gets the same bits.
void all_reduce(const AllReduce& a) {
  constexpr long GRAIN = 4096;
  a.group.exchange(a.x, a.count, [&](long offset, long length, const float* posted) {
    parallel_for(ceil_div(length, GRAIN), [&](long task) {
      long first = task * GRAIN, end = std::min(length, first + GRAIN);
      float* x = a.x + offset;
      std::copy(posted + first, posted + end, x + first);
      for (long r = 1; r < a.group.size; r++) {
        for (long i = first; i < end; i++) x[i] += posted[r * a.group.room + i];
      }
    });
  });
}

void all_gather(const AllGather& a) {
  a.group.exchange(a.x, a.count, [&](long offset, long length, const float* posted) {
    for (long r = 0; r < a.group.size; r++) {
      std::copy_n(posted + r * a.group.room, length, a.out + r * a.count + offset);
    }
  });
}

}  // namespace

EXPORT(all_reduce, AllReduce);
EXPORT(all_gather, AllGather);
