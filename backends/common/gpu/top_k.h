// Top-k routing of a token to its experts. A thread counts the logits that beat its own, which gives that expert's rank
// in one pass, where picking the best top_k times would take top_k reductions in a row. To keep the count short, it is
// first taken among the maxima of 64 parts of the logits. No chosen logit lies below the top_k'th of those, and few
// others lie above.
#pragma once

#include "gpu/basics.h"

namespace strata {

struct TopKKernel {
  static constexpr int kMaxThreads = 256, kParts = 64, kPartLanes = kMaxThreads / kParts;
  ops::TopK op;

  // Maps a float to an unsigned integer that sorts the same way, with NaN at 0 and the two zeros equal.
  static STRATA_DEVICE uint32_t ordered(float logit) {
    const uint32_t bits = logit == 0 ? 0 : to_bits(logit);
    return logit != logit ? 0 : bits >> 31 ? ~bits : bits | 0x80000000;
  }

  // The head of shared memory. A Candidate for each expert follows it, and then the top_k logits.
  struct Shortlist {
    uint32_t greatest[kParts];
    uint32_t floor;
    int candidates;
  };
  struct Candidate {
    uint32_t key;
    int expert;
    float logit;
  };

  static int local_bytes(const ops::TopK& op) {
    return sizeof(Shortlist) + op.experts * sizeof(Candidate) + 4 * op.top_k;
  }

  STRATA_DEVICE void operator()(Item item) const {
    route(item, item.local_memory(), [](int, int) {});
  }

  // Calls choose(place, expert) for each choice. The ids are visible to the whole block afterwards.
  template <class Choose>
  STRATA_DEVICE void route(Item item, uint8_t* local, Choose choose) const {
    const size_t token = item.block_x();
    Shortlist& shortlist = as<Shortlist>(local);
    Candidate* const candidates = &as<Candidate>(&shortlist + 1);
    float* const chosen = &as<float>(candidates + op.experts);
    const auto logit = [&](int e) { return op.logits[token * op.experts + e] + (op.biases ? op.biases[e] : 0); };
    const int part = item.thread() / kPartLanes, lane = item.thread() % kPartLanes;

    item.await_previous_kernel();
    uint32_t own = 0;
    for (int e = item.thread(); e < op.experts; e += kMaxThreads) own = greater(own, ordered(logit(e)));
    const uint32_t greatest = max_words(item, own, kPartLanes);
    if (lane == 0) shortlist.greatest[part] = greatest;
    if (item.thread() == 0) shortlist.floor = shortlist.candidates = 0;
    item.barrier();

    uint32_t ahead = 0;
#pragma unroll
    for (int first = 0; first < kParts; first += kPartLanes)
      ahead += first + lane < part ? shortlist.greatest[first + lane] >= greatest
                                   : shortlist.greatest[first + lane] > greatest;
    ahead = sum_words(item, ahead, kPartLanes);
    if (lane == 0 && int(ahead) == op.top_k - 1) shortlist.floor = greatest;
    item.barrier();

    for (int e = item.thread(); e < op.experts && own >= shortlist.floor; e += kMaxThreads)
      if (const float value = logit(e); ordered(value) >= shortlist.floor)
        candidates[item.add_local(&shortlist.candidates, 1)] = {ordered(value), e, value};
    item.barrier();

    for (int i = item.thread(), count = shortlist.candidates; i < count; i += kMaxThreads) {
      const auto [key, e, value] = candidates[i];
      int place = 0;
#pragma unroll 4
      for (int other = 0; other < count; ++other)
        place += candidates[other].expert < e ? candidates[other].key >= key : candidates[other].key > key;
      if (place >= op.top_k) continue;
      op.ids[token * op.top_k + place] = e;
      chosen[place] = value;
      choose(place, e);
    }
    item.barrier();

    for (int place = item.thread(); place < op.top_k; place += kMaxThreads) {
      float total = 0;
      for (int i = 0; i < op.top_k; ++i) total += exponential(chosen[i] - chosen[0]);
      op.weights[token * op.top_k + place] = exponential(chosen[place] - chosen[0]) / total;
    }
  }

  static void enqueue(Queue& queue, const ops::TopK& op) {
    launch(queue, {op.tokens, 1, kMaxThreads, local_bytes(op)}, TopKKernel{op});
  }
};

}  // namespace strata
