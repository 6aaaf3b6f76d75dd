// A layer's memory of its last tokens, and their vote on which experts come next. Thread j of a block has token j.
#pragma once

#include "gpu/basics.h"
#include "portable/cache_policy.h"
#include "quants/unit.h"

namespace strata {

class RememberedToken {
 public:
  struct Ballot {  // in local memory
    uint32_t greatest[ops::kHistory / kSubgroup];
    uint32_t likenesses[ops::kHistory + ops::kAhead];
    int cast;  // every token's votes, with the current one's
  };

  STRATA_DEVICE RememberedToken(Item item, const ops::CacheLookup& op) : match_(op.pool.matches[item.thread()]) {
#pragma unroll
    for (int i = 0; i < kWords; i += 4) {
      const Words<4> words = as<Words<4>>(row(op, item.thread()) + 2 * i);
#pragma unroll
      for (int k = 0; k < 4; ++k) ids_[i + k] = words[k];
    }
  }

  // Calls vote(expert, votes) for each of this token's. The barriers inside also publish what the caller has set up.
  template <class Vote>
  STRATA_DEVICE void vote(Item item, const ops::CacheLookup& op, Ballot& ballot, const Vote& vote) const {
    const int token = item.thread();
    uint32_t greatest = max_words(item, match_, kSubgroup);
    if (token % kSubgroup == 0) ballot.greatest[token / kSubgroup] = greatest;
    if (token < ops::kAhead) ballot.likenesses[ops::kHistory + token] = 0;
    if (token == 0) ballot.cast = 0;
    item.barrier();
    for (const uint32_t other : ballot.greatest) greatest = greater(greatest, other);
    ballot.likenesses[token] = likeness(match_, greatest);
    item.barrier();

    const uint32_t votes = votes_after(op, ballot.likenesses + token + 1);
    const uint32_t own = votes + (token == 0 ? votes_after(op, ballot.likenesses) : 0);
    const uint32_t cast = sum_words(item, own, kSubgroup);
    if (token % kSubgroup == 0) item.add_local(&ballot.cast, cast);
#pragma unroll
    for (int i = 0; i < ops::kHistoryWidth; ++i)
      if (votes && id(i) >= op.first && id(i) < op.last) vote(id(i), votes);
  }

  // Moves this token back by the window's, which take the first rows. `is_newest` flags the last one's experts.
  STRATA_DEVICE void grow_older(Item item, const ops::CacheLookup& op, const uint8_t* is_newest) const {
    const int token = item.thread(), window = op.decay.tokens;
    int shared = 0;
#pragma unroll
    for (int i = 0; i < ops::kHistoryWidth; ++i) shared += id(i) < op.experts && is_newest[id(i)];
    op.pool.matches[token] = next_match(match_, shared);
#pragma unroll
    for (int i = 0; i < kWords; i += 4)
      if (token + window < ops::kHistory)
        as<Words<4>>(row(op, token + window) + 2 * i) = {{ids_[i], ids_[i + 1], ids_[i + 2], ids_[i + 3]}};
    if (token < window * ops::kHistoryWidth)
      row(op, 0)[token] = remembered(op, token / ops::kHistoryWidth, token % ops::kHistoryWidth);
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
