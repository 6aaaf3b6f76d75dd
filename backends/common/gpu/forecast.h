// The expert cache's forecast. A layer keeps the routing of its last tokens, and those vote on which experts come next.
// Thread j of the block holds token j of that history.
#pragma once

#include "gpu/basics.h"
#include "portable/cache_policy.h"
#include "quants/unit.h"

namespace strata {

class HistoryEntry {
 public:
  struct VoteCounts {  // in shared memory
    uint32_t greatest[ops::kHistory / kSubgroup];
    uint32_t similarities[ops::kHistory + ops::kAhead];
    int cast;  // the total of all tokens' votes, with the current one's
  };

  STRATA_DEVICE HistoryEntry(Item item, const ops::CacheLookup& op) : match_(op.pool.matches[item.thread()]) {
#pragma unroll
    for (int i = 0; i < kWords; i += 4) {
      const Words<4> words = as<Words<4>>(row(op, item.thread()) + 2 * i);
#pragma unroll
      for (int k = 0; k < 4; ++k) ids_[i + k] = words[k];
    }
  }

  // Calls vote(expert, votes) for each of this token's experts. Its barriers also publish the caller's earlier writes.
  template <class Vote>
  STRATA_DEVICE void vote(Item item, const ops::CacheLookup& op, VoteCounts& counts, const Vote& vote) const {
    const int token = item.thread();
    uint32_t greatest = max_words(item, match_, kSubgroup);
    if (token % kSubgroup == 0) counts.greatest[token / kSubgroup] = greatest;
    if (token < ops::kAhead) counts.similarities[ops::kHistory + token] = 0;
    if (token == 0) counts.cast = 0;
    item.barrier();
    for (const uint32_t other : counts.greatest) greatest = greater(greatest, other);
    counts.similarities[token] = similarity(match_, greatest);
    item.barrier();

    const uint32_t votes = votes_after(op, counts.similarities + token + 1);
    const uint32_t own = votes + (token == 0 ? votes_after(op, counts.similarities) : 0);
    const uint32_t cast = sum_words(item, own, kSubgroup);
    if (token % kSubgroup == 0) item.add_local(&counts.cast, cast);
#pragma unroll
    for (int i = 0; i < ops::kHistoryWidth; ++i)
      if (votes && id(i) >= op.first && id(i) < op.last) vote(id(i), votes);
  }

  // Shifts this token back in the history, whose first rows go to the batch's tokens. `is_newest` flags the experts of
  // the batch's last token.
  STRATA_DEVICE void shift_history(Item item, const ops::CacheLookup& op, const uint8_t* is_newest) const {
    const int token = item.thread(), batch = op.decay.tokens;
    int shared = 0;
#pragma unroll
    for (int i = 0; i < ops::kHistoryWidth; ++i) shared += id(i) < op.experts && is_newest[id(i)];
    op.pool.matches[token] = next_match(match_, shared);
#pragma unroll
    for (int i = 0; i < kWords; i += 4)
      if (token + batch < ops::kHistory)
        as<Words<4>>(row(op, token + batch) + 2 * i) = {{ids_[i], ids_[i + 1], ids_[i + 2], ids_[i + 3]}};
    if (token < batch * ops::kHistoryWidth)
      row(op, 0)[token] = history_id(op, token / ops::kHistoryWidth, token % ops::kHistoryWidth);
  }

 private:
  static constexpr int kWords = ops::kHistoryWidth / 2;
  static_assert(ops::kMaxGemvTokens * ops::kHistoryWidth <= ops::kHistory);

  static STRATA_DEVICE uint16_t* row(const ops::CacheLookup& op, int token) {
    return op.pool.history + (size_t(op.layer) * ops::kHistory + token) * ops::kHistoryWidth;
  }
  STRATA_DEVICE int id(int i) const { return ids_[i / 2] >> i % 2 * 16 & 0xFFFF; }

  uint32_t ids_[kWords];
  uint32_t match_;
};

}  // namespace strata
