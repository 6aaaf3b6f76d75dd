// A counting sort of pairs by expert, in a single block.
#pragma once

#include "gpu/basics.h"
#include "portable/wave.h"

namespace strata {

// What the sort keeps in local memory for each expert.
struct Bucket {
  int uses, slot;
  int next_place;  // for its pairs, counting `capacity` places to a group

  static STRATA_DEVICE int32_t* group(const ops::Groups& groups, int index) {
    return groups.words + 1 + index * groups.stride;
  }

  // Once the uses are counted. `opened` counts every bucket's groups, in local memory.
  STRATA_DEVICE void open_groups(Item item, const ops::Groups& groups, int* opened) {
    const int pairs = uses, count = divide_up(pairs, groups.capacity), first = item.add_local(opened, count);
    next_place = first * groups.capacity;
    for (int i = 0; i < count; ++i) group(groups, first + i)[1] = lesser(groups.capacity, pairs - i * groups.capacity);
  }

  // Once the slot is known.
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

  // Local memory. A Bucket for each expert follows it.
  struct Tally {
    int groups, chosen;
  };

  STRATA_DEVICE void operator()(Item item) const {
    Tally& tally = as<Tally>(item.local_memory());
    Bucket* const buckets = &as<Bucket>(&tally + 1);

    if (item.thread() == 0) tally = {};
    if (op.slots || op.wave.ranks) item.await_previous_kernel();  // which may be the one that brings them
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
    // Another sub-group than the one that writes the groups, since this waits for a load.
    if (item.thread() == kMaxThreads - 1 && op.statistics) op.statistics[ops::kHits] += tally.chosen;
  }

  static void enqueue(Queue& queue, const ops::SortByExpert& op) {
    launch(queue, {1, 1, kMaxThreads, int(sizeof(Tally) + op.experts * sizeof(Bucket))}, SortByExpertKernel{op});
  }
};

}  // namespace strata
