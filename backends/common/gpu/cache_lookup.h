// The expert cache's lookup, eviction and admission for one layer. It runs in a single block, so decode needs no host
// sync.
#pragma once

#include "gpu/forecast.h"
#include "gpu/sort_by_expert.h"
#include "portable/cache_policy.h"

namespace strata {

struct CacheLookupKernel {
  static constexpr int kMaxThreads = ops::kHistory;
  static constexpr int kSubgroups = kMaxThreads / kSubgroup;
  ops::CacheLookup op;

  // A victim has the slot's eviction key in its high word and the slot in its low word, so the least is evicted first.
  using Victim = uint64_t;
  static constexpr Victim kNoVictim = ~Victim(0);

  // The head of shared memory. An `Expert` for each of the layer's experts follows it, and then a byte for each.
  struct Tally {
    alignas(16) Victim victims[2][kSubgroups];  // double-buffered, which saves a barrier for each miss
    int groups, hits, misses, evictions;
    int cut_expert;
    HistoryEntry::VoteCounts counts;
  };
  struct Expert : Bucket {
    int nth_missing;  // a separate list: entry n is the nth miss found
    int score;        // holds its votes until look_up
  };

  static int local_bytes(const ops::CacheLookup& op) {
    return sizeof(Tally) + op.experts * sizeof(Expert) + 4 * divide_up(op.experts, 4);
  }

  STRATA_DEVICE void operator()(Item item) const {
    run(item, [item] { item.await_previous_kernel(); });
  }

  template <class AwaitIds>
  STRATA_DEVICE void run(Item item, AwaitIds await_ids) const {
    Tally& tally = as<Tally>(item.local_memory());
    Expert* const experts = &as<Expert>(&tally + 1);
    uint8_t* const is_newest = &as<uint8_t>(experts + op.experts);
    const int own_first = op.first + item.thread();

    // The forecast does not depend on this token's routing, so it is computed while the router still runs.
    const uint32_t now = *op.pool.clock + 1;
    const uint32_t fraction = op.split.fraction ? *op.split.fraction : 0;
    const HistoryEntry token(item, op);
    if (item.thread() == 0) tally.groups = tally.hits = tally.misses = tally.evictions = tally.cut_expert = 0;
    for (int e = own_first; e < op.last; e += kMaxThreads) {
      experts[e].uses = experts[e].score = 0;
      experts[e].slot = op.pool.slot_of[op.layer * op.experts + e];
    }
    for (int e = item.thread(); e < op.experts; e += kMaxThreads) is_newest[e] = false;
    token.vote(item, op, tally.counts, [&](int e, uint32_t votes) { item.add_local(&experts[e].score, votes); });
    await_ids();

    // The flags are bytes, set by atomic adds to their words, since a token may name an expert twice.
    if (const int i = kMaxThreads - 1 - item.thread(); i < ops::kHistoryWidth)
      if (const int e = history_id(op, 0, i); e < op.experts)
        item.add_local(&as<int>(is_newest) + e / 4, 1 << e % 4 * 8);
    for (int pair = item.thread(); pair < op.pairs; pair += kMaxThreads)
      if (const int e = op.ids[pair]; e >= op.first && e < op.last) item.add_local(&experts[e].uses, 1);
    item.barrier();

    for (int e = own_first; e < op.last; e += kMaxThreads) look_up(item, tally, experts, e, now);
    if (op.last == op.experts) token.shift_history(item, op, is_newest);  // last, so that all waves see one forecast
    item.barrier();
    const MissSplit split = split_misses(op.split, fraction, tally.misses);
    if (split.amount) offload_misses(item, tally, experts, split.whole);
    if (tally.misses) {
      choose_victims(item, tally, tally.misses - split.whole, now);
      admit_misses(item, tally, experts, now);
    }

    const ops::OffloadJob& job = op.split.job;
    for (int pair = item.thread(); pair < op.pairs; pair += kMaxThreads) {
      const int e = op.ids[pair];
      const bool is_chosen = e >= op.first && e < op.last, is_kept = is_chosen && experts[e].uses;
      if (is_kept) experts[e].add(item, op.groups, pair);
      if (!op.split.fraction) continue;
      job.whole[pair] = is_chosen && !is_kept ? e : -1;
      job.begun[pair] = is_chosen && (!is_kept || (split.cut_off && e == tally.cut_expert)) ? e : -1;
    }

    if (item.thread() == 0) {
      op.groups.words[0] = tally.groups;
      op.misses[0] = tally.misses - split.whole;
      *op.pool.clock = now;
    }
    if (const int i = item.thread(); op.split.fraction && i < ops::kSummaryWords)
      job.summary[i] = i == ops::kAmount ? split.amount : i == ops::kCutOff ? split.cut_off : tally.cut_expert;
    // Another warp than the one that writes the groups, since each of these waits for a load.
    if (const int i = kMaxThreads - 1 - item.thread(); i <= ops::kEvictions)
      op.statistics[i] += i == ops::kHits ? tally.hits : i == ops::kMisses ? tally.misses : tally.evictions;
  }

  STRATA_DEVICE void look_up(Item item, Tally& tally, Expert* experts, int e, uint32_t now) const {
    const int uses = experts[e].uses, slot = experts[e].slot;
    const uint32_t votes = experts[e].score + (uses ? votes_after(op, tally.counts.similarities) : 0);
    const uint32_t score = experts[e].score = update_rates(op, e, uses) + forecast(votes, tally.counts.cast);
    if (slot >= 0) op.pool.score[slot] = score;
    if (!uses) return;
    if (slot >= 0) {
      op.pool.last_used[slot] = now;
      item.add_local(&tally.hits, 1);
      experts[e].open_groups(item, op.groups, &tally.groups);
    } else {
      experts[item.add_local(&tally.misses, 1)].nth_missing = e;
    }
  }

  // Offloads the `whole` misses of lowest score to the CPU, by clearing their uses. The next is split between CPU and
  // GPU.
  STRATA_DEVICE void offload_misses(Item item, Tally& tally, Expert* experts, int whole) const {
    const auto key = [&](int miss) {
      const int e = experts[miss].nth_missing;
      return uint64_t(uint32_t(experts[e].score)) << 32 | e;
    };
    for (int miss = item.thread(); miss < tally.misses; miss += kMaxThreads) {
      int rank = 0;
      for (int other = 0; other < tally.misses; ++other) rank += key(other) < key(miss);
      if (rank < whole) experts[experts[miss].nth_missing].uses = 0;
      if (rank == whole) tally.cut_expert = experts[miss].nth_missing;
    }
    item.barrier();
  }

  // Finds the two least victims, from `least` on, among this thread's slots.
  STRATA_DEVICE void find_victims(Item item, uint32_t now, Victim least, Victim& first, Victim& second) const {
    first = second = kNoVictim;
#pragma unroll 8
    for (int slot = item.thread(); slot < op.pool.slots; slot += kMaxThreads) {
      const Victim found = Victim(eviction_key(op, slot, now)) << 32 | slot, victim = found < least ? kNoVictim : found;
      second = lesser(second, greater(first, victim));
      first = lesser(first, victim);
    }
  }

  // Each round picks one victim. It reads global memory again only if both of a thread's candidates are taken, which is
  // rare.
  STRATA_DEVICE void choose_victims(Item item, Tally& tally, int count, uint32_t now) const {
    Victim own = kNoVictim, spare = kNoVictim, best = 0;
    bool must_look = true;
    for (int round = 0; round < count; ++round) {
      if (must_look) find_victims(item, now, round ? best + 1 : 0, own, spare);
      best = own;
#pragma unroll
      for (int mask = 1; mask < kSubgroup; mask *= 2)
        best = lesser(best, Victim(item.shuffle_xor(best >> 32, mask)) << 32 | item.shuffle_xor(best, mask));
      if (item.thread() % kSubgroup == 0) tally.victims[round % 2][item.thread() / kSubgroup] = best;
      item.barrier();
      for (const Victim other : tally.victims[round % 2]) best = lesser(best, other);

      must_look = best == own && spare == kNoVictim;
      if (best == own) op.misses[2 + 2 * round] = int(own), own = spare, spare = kNoVictim;
    }
    item.barrier();
  }

  // Gives the victims' slots to the misses that were not offloaded, in the order of the experts' ids.
  STRATA_DEVICE void admit_misses(Item item, Tally& tally, Expert* experts, uint32_t now) const {
    for (int miss = item.thread(), misses = tally.misses; miss < misses; miss += kMaxThreads) {
      const int e = experts[miss].nth_missing;
      if (!experts[e].uses) continue;
      int rank = 0;
      for (int other = 0; other < misses; ++other)
        rank += experts[other].nth_missing < e && experts[experts[other].nth_missing].uses;
      op.misses[1 + 2 * rank] = e;
      experts[e].slot = op.misses[2 + 2 * rank];
      if (admit(op, e, experts[e].slot, experts[e].score, now)) item.add_local(&tally.evictions, 1);
      experts[e].open_groups(item, op.groups, &tally.groups);
    }
    item.barrier();
  }

  static void enqueue(Queue& queue, const ops::CacheLookup& op) {
    launch(queue, {1, 1, kMaxThreads, local_bytes(op)}, CacheLookupKernel{op});
  }
};

}  // namespace strata
