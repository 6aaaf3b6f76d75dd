// The expert cache's eviction policy. It is all in integers, so every device decides exactly as
// strata_core/experts/policy.py does.
#pragma once

#include "operations.h"
#include "portable/arithmetic.h"
#include "primitives.h"

namespace strata {

constexpr uint32_t kNeverEvict = ~0u;

// Returns a past token's new match, after a layer in which it had `shared` experts in common with the newest token.
STRATA_DEVICE uint32_t next_match(uint32_t match, uint32_t shared) { return match - match / 8 + 16 * shared * shared; }

// Returns (match / greatest)⁸, in units of 2⁻¹⁵.
STRATA_DEVICE uint32_t similarity(uint32_t match, uint32_t greatest) {
  uint32_t share = match * ((1u << 31) / (greatest + 1)) >> 15;
#pragma unroll
  for (int i = 0; i < 3; ++i) share = share * share >> 16;
  return share >> 1;
}

// Returns the votes that a token casts for its experts, given the similarities of the kAhead tokens before it.
STRATA_DEVICE uint32_t votes_after(const ops::CacheLookup& op, const uint32_t* similarities) {
  uint32_t votes = 0;
#pragma unroll
  for (int i = 0; i < ops::kAhead; ++i) votes += op.votes_ahead[i] * similarities[i];
  return votes;
}

// Returns an expert's fraction of all the votes cast, in units of 2⁻³¹.
STRATA_DEVICE uint32_t forecast(uint32_t votes, uint32_t cast) {
  return (votes < cast ? votes : cast) * (~0u / (cast + 1)) >> 1;
}

// Returns what the history keeps of choice `column` of the token that is `back` places before the batch's last.
STRATA_DEVICE uint16_t history_id(const ops::CacheLookup& op, int back, int column) {
  const int choices = op.pairs / op.decay.tokens;
  return column < choices ? op.ids[op.pairs - (back + 1) * choices + column] : -1;
}

// Decays an expert's usage rates, adds this visit's uses, and returns its eviction score without the forecast.
STRATA_DEVICE uint32_t update_rates(const ops::CacheLookup& op, int expert, int uses) {
  uint32_t* const rates = op.pool.rates + size_t(op.layer) * ops::kRates * op.experts + expert;
  uint32_t old[ops::kRates], score = ops::kScoreLeast;
#pragma unroll
  for (int i = 0; i < ops::kRates; ++i) old[i] = rates[i * op.experts];
#pragma unroll
  for (int i = 0; i < ops::kRates; ++i) {
    const uint32_t added = uint32_t(uses < op.decay.tokens ? uses : op.decay.tokens) * op.decay.increment[i];
    score += rates[i * op.experts] = uint32_t(uint64_t(old[i]) * op.decay.keep[i] >> 16) + added;
  }
  return score;
}

// The slot with the least key is evicted first, and the lower slot on a tie. The clock may wrap around.
STRATA_DEVICE uint32_t eviction_key(const ops::CacheLookup& op, int slot, uint32_t now) {
  const uint32_t score = op.pool.score[slot], age = now - op.pool.last_used[slot], owner = op.pool.owner[slot];
  if (age == 0 || score == ops::kScoreLent) return kNeverEvict;
  if (score < ops::kScoreLeast) return score;
  if (op.lru) return kNeverEvict - (age < 1u << 31 ? age : 1u << 31);
  const uint32_t halvings = age / op.pool.stale_after;
  const int layer = owner / op.experts, later = layer - op.layer - 1;
  const int wait = op.waits ? op.waits[layer] : later < 0 ? later + op.pool.layers : later;
  const uint64_t fresh = score >> (halvings < 31 ? halvings : 31);
  return ops::kScoreLeast + uint32_t(fresh * (65536 - wait * (32768 / op.pool.layers)) >> 16);
}

// The part of a layer's misses that is offloaded to the CPU: whole experts, and perhaps the last rows of one's gate and
// up.
struct MissSplit {
  int whole, cut_off, amount;  // as in ops::Summary
};

STRATA_DEVICE MissSplit split_misses(const ops::OffloadSplit& split, uint32_t fraction, int misses) {
  if (split.most_admitted && misses) {
    const int nearest = (fraction * misses + ops::kShareOne / 2) / ops::kShareOne;
    const int whole = greater(lesser(nearest, misses - 1), misses - split.most_admitted);
    return {whole, 0, whole * ops::kShareOne};
  }
  if (!fraction || !misses) return {};
  // Round to the nearest possible split: after all of gate and up, the next larger one is a whole expert.
  const int wanted = fraction * misses,
            nearest = (wanted + (ops::kShareOne - split.inner_fraction) / 2) / ops::kShareOne;
  const int whole = nearest < misses ? nearest : misses - 1, rest = wanted - whole * ops::kShareOne;
  const int cut_off = rest <= 0                      ? 0
                      : rest >= split.inner_fraction ? ops::kCuts
                                                     : rest * ops::kCuts / split.inner_fraction;
  return {whole, cut_off, whole * ops::kShareOne + cut_off * split.inner_fraction / ops::kCuts};
}

// Gives a slot to an expert, and returns whether that evicted another.
STRATA_DEVICE bool admit(const ops::CacheLookup& op, int expert, int slot, uint32_t score, uint32_t now) {
  const int evicted = op.pool.owner[slot], admitted = op.layer * op.experts + expert;
  if (evicted >= 0) op.pool.slot_of[evicted] = -1;
  op.pool.slot_of[admitted] = slot;
  op.pool.owner[slot] = admitted;
  op.pool.score[slot] = score;
  op.pool.last_used[slot] = now;
  return evicted >= 0;
}

}  // namespace strata
