// Top-k routing of a token to its experts. A thread counts the logits that beat its own, which gives that expert's rank
// in one pass, where picking the best top_k times would take top_k reductions in a row. To keep the count short, it is
// first taken among the maxima of 64 parts of the logits. No chosen logit lies below the top_k'th of those, and few
// others lie above.
#pragma once

#include "gpu/basics.h"
#include "portable/sigmoid_routing.h"
#include "portable/sort_key.h"

namespace strata {

// Sigmoid routing is a kernel of its own, so that softmax routing pays for none of its branches.
template <bool kSigmoid>
struct TopKKernel {
  static constexpr int kMaxThreads = 256, kParts = 64, kPartLanes = kMaxThreads / kParts;
  ops::TopK op;

  // A NaN sorts last, so it is chosen only if too few logits are numbers.
  static STRATA_DEVICE uint32_t ordered(float logit) { return logit != logit ? 0 : sort_key(logit); }

  // The head of shared memory. A Candidate for each expert follows it, then the top_k logits or sigmoids, and then
  // a mask and a score for each group of sigmoid routing.
  struct Shortlist {
    uint32_t greatest[kParts];
    uint32_t floor;
    int candidates;
  };
  struct Candidate {
    uint32_t key;
    int expert;
    float score;
  };

  static int local_bytes(const ops::TopK& op) {
    return sizeof(Shortlist) + op.experts * sizeof(Candidate) + 4 * op.top_k + (kSigmoid ? 8 * op.sigmoid.groups : 0);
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
    const auto biased = [&](int e) { return expert_score(op.sigmoid, logit(e)) + op.sigmoid.selection_biases[e]; };
    const bool has_groups = kSigmoid && op.sigmoid.groups > 1;
    float* const masks = chosen + op.top_k;
    const auto score = [&](int e) {
      if constexpr (kSigmoid) return biased(e) + (has_groups ? masks[e / (op.experts / op.sigmoid.groups)] : 0);
      return logit(e);
    };
    const int part = item.thread() / kPartLanes, lane = item.thread() % kPartLanes;

    item.await_previous_kernel();
    if (has_groups) mask_groups(item, biased, &as<float>(candidates), masks);
    uint32_t own = 0;
    for (int e = item.thread(); e < op.experts; e += kMaxThreads) own = greater(own, ordered(score(e)));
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
      if (const float value = score(e); ordered(value) >= shortlist.floor)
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
      chosen[place] = kSigmoid ? expert_score(op.sigmoid, logit(e)) : value;
      choose(place, e);
    }
    item.barrier();

    for (int place = item.thread(); place < op.top_k; place += kMaxThreads) {
      if constexpr (kSigmoid) {
        op.weights[token * op.top_k + place] = chosen[place] * weight_factor(op.sigmoid, chosen, op.top_k);
      } else {
        float total = 0;
        for (int i = 0; i < op.top_k; ++i) total += exponential(chosen[i] - chosen[0]);
        op.weights[token * op.top_k + place] = exponential(chosen[place] - chosen[0]) / total;
      }
    }
  }

  // Fills masks[groups], with a thread for each group. `scores` is scratch for a float of each expert.
  template <class Score>
  STRATA_DEVICE void mask_groups(Item item, Score score, float* scores, float* masks) const {
    static_assert(ops::kMaxExpertGroups <= kMaxThreads);
    const int group = item.thread(), groups = op.sigmoid.groups, size = op.experts / groups;
    float* const group_scores = masks + groups;
    for (int e = item.thread(); e < op.experts; e += kMaxThreads) scores[e] = score(e);
    item.barrier();
    if (group < groups) group_scores[group] = group_score(scores + group * size, size);
    item.barrier();
    if (group < groups) masks[group] = group_mask(op.sigmoid, group_scores, group);
    item.barrier();
  }

  static void enqueue(Queue& queue, const ops::TopK& op) {
    launch(queue, {op.tokens, 1, kMaxThreads, local_bytes(op)}, TopKKernel{op});
  }
};

inline void top_k(Queue& queue, const ops::TopK& op) {
  (op.sigmoid.selection_biases ? TopKKernel<true>::enqueue : TopKKernel<false>::enqueue)(queue, op);
}

}  // namespace strata
