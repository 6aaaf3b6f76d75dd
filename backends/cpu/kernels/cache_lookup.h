// The expert cache's lookup, eviction and admission for one layer.
#pragma once

#include "kernels/top_k.h"
#include "portable/cache_policy.h"

namespace strata {

// A layer's history holds the routing of its last tokens, which vote on which experts come next.
class History {
 public:
  explicit History(const ops::CacheLookup& op)
      : op_(op), rows_(op.pool.history + size_t(op.layer) * ops::kHistory * kWidth), votes_(op.experts) {
    uint32_t similarities[ops::kHistory + ops::kAhead] = {};
    const uint32_t greatest = *std::max_element(op.pool.matches, op.pool.matches + ops::kHistory);
    for (int token = 0; token < ops::kHistory; ++token)
      similarities[token] = similarity(op.pool.matches[token], greatest);
    cast_ = current_ = votes_after(op, similarities);
    for (int token = 0; token < ops::kHistory; ++token) {
      const uint32_t votes = votes_after(op, similarities + token + 1);
      cast_ += votes;
      if (votes) for_experts_of(token, [&](int e) { votes_[e] += votes; });
    }
  }

  uint32_t forecast_for(int expert, bool is_used) const { return forecast(votes_[expert] + is_used * current_, cast_); }

  void add_batch() const {
    std::vector<uint8_t> is_newest(op_.experts);
    for (int i = 0; i < kWidth; ++i)
      if (const int e = history_id(op_, 0, i); e < op_.experts) is_newest[e] = true;
    for (int token = 0; token < ops::kHistory; ++token) {
      int shared = 0;
      for_experts_of(token, [&](int e) { shared += is_newest[e]; });
      op_.pool.matches[token] = next_match(op_.pool.matches[token], shared);
    }
    const int added = op_.decay.tokens * kWidth;
    std::copy_backward(rows_, rows_ + ops::kHistory * kWidth - added, rows_ + ops::kHistory * kWidth);
    for (int i = 0; i < added; ++i) rows_[i] = history_id(op_, i / kWidth, i % kWidth);
  }

 private:
  static constexpr int kWidth = ops::kHistoryWidth;

  template <class Visit>
  void for_experts_of(int token, const Visit& visit) const {
    for (int i = 0; i < kWidth; ++i)
      if (const int e = rows_[token * kWidth + i]; e < op_.experts) visit(e);
  }

  const ops::CacheLookup& op_;
  uint16_t* rows_;
  std::vector<uint32_t> votes_;
  uint32_t current_, cast_;  // the votes of the token now being routed, and of all
};

inline void admit_misses(const ops::CacheLookup& op, const uint32_t* score, uint32_t now) {
  std::vector<uint64_t> victims(op.pool.slots);  // the key, and below it the slot
  for (int slot = 0; slot < op.pool.slots; ++slot) victims[slot] = uint64_t(eviction_key(op, slot, now)) << 32 | slot;
  std::partial_sort(victims.begin(), victims.begin() + op.misses[0], victims.end());
  for (int miss = 0; miss < op.misses[0]; ++miss) {
    const int expert = op.misses[1 + 2 * miss], slot = op.misses[2 + 2 * miss] = uint32_t(victims[miss]);
    op.statistics[ops::kEvictions] += admit(op, expert, slot, score[expert], now);
  }
}

inline void cache_lookup(Queue&, const ops::CacheLookup& op) {
  const Buckets buckets(op.ids, op.pairs, op.experts, {op.first, op.last});
  const History history(op);
  const int32_t* const slots = op.pool.slot_of + op.layer * op.experts;
  const uint32_t now = ++*op.pool.clock;
  uint32_t score[ops::kMaxExperts];
  int misses = 0;
  for (int e = op.first; e < op.last; ++e) {
    const int uses = buckets.uses(e);
    score[e] = update_rates(op, e, uses) + history.forecast_for(e, uses);
    if (slots[e] >= 0) op.pool.score[slots[e]] = score[e];
    if (slots[e] >= 0 && uses) op.pool.last_used[slots[e]] = now;
    if (slots[e] < 0 && uses) op.misses[1 + 2 * misses++] = e;
  }
  if (op.last == op.experts) history.add_batch();  // last, so that all waves see one forecast
  if ((op.misses[0] = misses)) admit_misses(op, score, now);
  op.statistics[ops::kHits] += buckets.chosen() - misses;
  op.statistics[ops::kMisses] += misses;
  buckets.fill(op.groups, slots);
}

}  // namespace strata
