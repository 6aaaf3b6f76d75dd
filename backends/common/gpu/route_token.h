// Top-k routing of a single token, with what follows it in the same block.
#pragma once

#include "gpu/cache_lookup.h"
#include "gpu/top_k.h"

namespace strata {

// A token's experts are distinct, so there is nothing to sort.
template <bool kSigmoid>
struct TopKAndSortKernel {
  static constexpr int kMaxThreads = TopKKernel<kSigmoid>::kMaxThreads;
  ops::TopKAndSort op;

  STRATA_DEVICE void operator()(Item item) const {
    const ops::SortByExpert& sort = op.sort;
    const bool counts = item.thread() == kMaxThreads - 1 && sort.statistics;
    const uint64_t hits = counts ? sort.statistics[ops::kHits] : 0;
    TopKKernel<kSigmoid>{op.top_k}.route(item, item.local_memory(), [&](int pair, int expert) {
      int32_t* const group = Bucket::group(sort.groups, pair);
      group[0] = expert, group[1] = 1, group[2] = pair;
    });
    if (item.thread() == 0) sort.groups.words[0] = sort.pairs;
    if (counts) sort.statistics[ops::kHits] = hits + sort.pairs;
  }

  static void enqueue(Queue& queue, const ops::TopKAndSort& op) {
    launch(queue, {1, 1, kMaxThreads, TopKKernel<kSigmoid>::local_bytes(op.top_k)}, TopKAndSortKernel{op});
  }
};

template <bool kSigmoid>
struct TopKAndLookupKernel {
  static constexpr int kMaxThreads = TopKKernel<kSigmoid>::kMaxThreads;
  static_assert(kMaxThreads == CacheLookupKernel::kMaxThreads);
  ops::TopKAndLookup op;
  int lookup_bytes;  // of shared memory

  STRATA_DEVICE void operator()(Item item) const {
    CacheLookupKernel{op.lookup}.run(
        item, [&] { TopKKernel<kSigmoid>{op.top_k}.route(item, item.local_memory() + lookup_bytes, [](int, int) {}); });
  }

  static void enqueue(Queue& queue, const ops::TopKAndLookup& op) {
    const int lookup_bytes = CacheLookupKernel::local_bytes(op.lookup);
    launch(queue, {1, 1, kMaxThreads, lookup_bytes + TopKKernel<kSigmoid>::local_bytes(op.top_k)},
           TopKAndLookupKernel{op, lookup_bytes});
  }
};

// Enqueues one of those kernels, for the kind of routing that the operation has.
template <template <bool> class Kernel>
void route_token(Queue& queue, const decltype(Kernel<false>::op)& op) {
  (op.top_k.sigmoid.selection_biases ? Kernel<true>::enqueue : Kernel<false>::enqueue)(queue, op);
}

}  // namespace strata
