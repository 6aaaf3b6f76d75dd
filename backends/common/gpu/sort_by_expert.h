// A counting sort of (token, expert) pairs by expert, in a single block. It makes the groups of a grouped GEMV or GEMM.
#pragma once

#include "gpu/basics.h"
#include "portable/wave.h"

namespace strata {

// One expert's record in shared memory.
struct Bucket {
  int uses, slot;
  int next_place;  // for its pairs, counting `capacity` places to a group

  static STRATA_DEVICE int32_t* group(const ops::Groups& groups, int index) {
    return groups.words + 1 + index * groups.stride;
  }

  // Allocates this expert's groups, once its uses are counted. `opened` counts all experts' groups, in shared memory.
  STRATA_DEVICE void open_groups(Item item, const ops::Groups& groups, int* opened) {
    const int pairs = uses, count = divide_up(pairs, groups.capacity), first = item.add_local(opened, count);
    next_place = first * groups.capacity;
    for (int i = 0; i < count; ++i) group(groups, first + i)[1] = lesser(groups.capacity, pairs - i * groups.capacity);
  }

  // Adds a pair to this expert's groups, once its slot is known.
  STRATA_DEVICE void add(Item item, const ops::Groups& groups, int pair) {
    const int place = item.add_local(&next_place, 1);
    int32_t* const words = group(groups, place / groups.capacity);
    if (place % groups.capacity == 0) words[0] = slot;
    words[2 + place % groups.capacity] = pair;
  }
};

struct SortByExpertKernel {
  static constexpr int kMaxThreads = 256;
  ops::SortByExpert op;

  // The head of shared memory. A Bucket for each expert follows it.
  struct Tally {
    int groups, chosen;
  };

  STRATA_DEVICE void operator()(Item item) const {
    Tally& tally = as<Tally>(item.local_memory());
    Bucket* const buckets = &as<Bucket>(&tally + 1);

    if (item.thread() == 0) tally = {};
    if (op.slots || op.wave.ranks) item.await_previous_kernel();  // that kernel may be the one that writes them
    for (int e = item.thread(); e < op.experts; e += kMaxThreads)
      buckets[e] = {0, !is_in(op.wave, e) ? -1 : op.slots ? op.slots[e] : e};
    item.barrier();
    item.await_previous_kernel();

    for (int pair = item.thread(); pair < op.pairs; pair += kMaxThreads)
      if (const int e = op.ids[pair]; e >= 0 && buckets[e].slot >= 0) item.add_local(&buckets[e].uses, 1);
    item.barrier();

    for (int e = item.thread(); e < op.experts; e += kMaxThreads) {
      if (!buckets[e].uses) continue;
      item.add_local(&tally.chosen, 1);
      buckets[e].open_groups(item, op.groups, &tally.groups);
    }
    item.barrier();

    for (int pair = item.thread(); pair < op.pairs; pair += kMaxThreads)
      if (const int e = op.ids[pair]; e >= 0 && buckets[e].uses) buckets[e].add(item, op.groups, pair);
    if (item.thread() == 0) op.groups.words[0] = tally.groups;
    // This waits for a load, so it goes to another warp than the one that writes the groups.
    if (item.thread() == kMaxThreads - 1 && op.statistics) op.statistics[ops::kHits] += tally.chosen;
  }

  static void enqueue(Queue& queue, const ops::SortByExpert& op) {
    launch(queue, {1, 1, kMaxThreads, int(sizeof(Tally) + op.experts * sizeof(Bucket))}, SortByExpertKernel{op});
  }
};

}  // namespace strata
