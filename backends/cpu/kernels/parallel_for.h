// A parallel for over the thread pool. No result may depend on how the range is divided.
#pragma once

#include <algorithm>

#include "portable/arithmetic.h"
#include "queue.h"

namespace strata {

// These bound a task's size. A shorter one costs more to dispatch than to do, and a longer one leaves the other threads
// waiting on a slow one.
#ifdef __SANITIZE_THREAD__
constexpr int64_t kLeastBytes = 1;  // so that a test's small operations are divided too
#else
constexpr int64_t kLeastBytes = 24 << 10;
#endif
constexpr int64_t kMostBytes = 64 << 10, kMostRounds = 64;

// Calls work(first, last) on ranges that cover [0, count), where an item takes about as long as reading `item_bytes`.
template <class Work>
void parallel_for(Queue& queue, int64_t count, int64_t item_bytes, const Work& work) {
  const int64_t bytes = count * item_bytes, threads = queue.host_threads.size();
  const int64_t rounds = std::min(bytes / (threads * kMostBytes) + 1, kMostRounds);
  const int64_t tasks = std::min({threads == 1 ? 1 : threads * rounds, bytes / kLeastBytes, count});
  if (tasks <= 1) return work(int64_t(0), count);
  queue.host_threads.for_each(tasks, [&](int task) { work(count * task / tasks, count * (task + 1) / tasks); });
}

template <class Work>
void for_each_item(Queue& queue, int64_t count, int64_t item_bytes, const Work& work) {
  parallel_for(queue, count, item_bytes, [&](int64_t first, int64_t last) {
    for (int64_t item = first; item < last; ++item) work(item);
  });
}

}  // namespace strata
