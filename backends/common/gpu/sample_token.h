// Draws or scores a token, with a block for each row and no sort. Top-k and min-p each give a least rank, the floor.
// Top-p is met by rejection: a token that has too much weight ahead of it raises the floor, and another is drawn.
// Every pass skips the groups that lie below the floor, which in a real distribution is nearly all of them.
#pragma once

#include "gpu/adjust_logits.h"

namespace strata {

// One row of a Distribution. The whole block calls each method, and every thread gets the same result.
class TokenRanking {
 public:
  static constexpr int kThreads = 512;

  static int local_bytes(int vocabulary) { return sizeof(Local) + logit_groups(vocabulary) * (sizeof(Rank) + 4); }

  STRATA_DEVICE TokenRanking(Item item, const ops::Distribution& distribution)
      : row(stage_sampling_row(item, distribution, item.block_x())),
        logits(distribution.logits + size_t(item.block_x()) * distribution.vocabulary),
        item_(item),
        vocabulary_(distribution.vocabulary),
        groups_(logit_groups(vocabulary_)),
        summaries_(&as<LogitSummary>(distribution.summaries) + item.block_x() * groups_),
        local_(as<Local>(item.local_memory())),
        group_bests_(&as<Rank>(&local_ + 1)),
        group_weights_(&as<float>(group_bests_ + groups_)) {
    for (int g = item.thread(); g < groups_; g += kThreads) best = greater(best, group_bests_[g] = summaries_[g].best);
    best = max_ranks(item, best);
    if (lane() == 0) local_.warp_bests[item.subgroup()] = best;
    if (item.thread() == 0) local_.listed = 0;
    item.barrier();
    for (const Rank other : local_.warp_bests) best = greater(best, other);
  }

  // Returns a floor that exactly `count` tokens reach. The groups' best tokens give a bound, which few others pass.
  STRATA_DEVICE Rank floor_of_top(int count) {
    const Rank bound = count > groups_ ? 0 : radix_select(count, [&](auto tally) {
      for (int g = item_.thread(); g < groups_; g += kThreads) tally(group_bests_[g]);
    });
    return greater(bound, radix_select(count, [&](auto tally) { for_each_token(bound, tally); }));
  }

  // Returns the weight of the tokens that reach a floor, and keeps each group's share for `draw`.
  STRATA_DEVICE float weigh(Rank floor) {
    for (int g = item_.thread(); g < groups_; g += kThreads)
      group_weights_[g] = floor ? 0 : summaries_[g].weight * weight(group_bests_[g]);
    item_.barrier();
    for (int g = item_.subgroup(); g < groups_ && floor; g += kWarps) {
      if (group_bests_[g] < floor) continue;
      float sum = 0;
      for_each_in_group(g, floor, [&](Rank rank) { sum += weight(rank); });
      sum = sum_lanes(item_, sum);
      if (lane() == 0) group_weights_[g] = sum;
    }
    return sum_segments(groups_, [&](int g) { return group_weights_[g]; });
  }

  // Returns the token at which the running sum of the weights passes `target`. It must follow `weigh`, of that floor.
  STRATA_DEVICE int draw(Rank floor, float target) {
    const auto [group, rest] = find(groups_, target, [&](int g) { return group_weights_[g]; });
    const int first = group * ops::kLogitGroup;
    if (const int token = first + item_.thread(); item_.thread() < ops::kLogitGroup) {
      const Rank rank = token < vocabulary_ ? rank_of(logits[token], token) : 0;
      local_.token_weights[item_.thread()] = rank && rank >= floor ? weight(rank) : 0;
    }
    const auto weight_at = [&](int i) { return local_.token_weights[i]; };
    sum_segments(ops::kLogitGroup, weight_at);
    return first + find(ops::kLogitGroup, rest, weight_at).index;
  }

  // Calls visit(place, rank) on some thread for each token that reaches a floor. The places count from 0.
  template <class Visit>
  STRATA_DEVICE void list(Rank floor, Visit visit) {
    for_each_token(floor, [&](Rank rank) { visit(item_.add_local(&local_.listed, 1), rank); });
  }

  const ops::SamplingRow& row;
  const float* const logits;
  Rank best = 0;

 private:
  static constexpr int kWarps = kThreads / kSubgroup, kDigits = 256, kSegment = 32;

  // The head of shared memory. Each group's best rank follows it, and then each group's weight.
  struct Local {
    ops::SamplingRow row;
    Rank warp_bests[kWarps];
    float segment_sums[logit_groups(ops::kMaxSampledVocabulary) / kSegment], token_weights[ops::kLogitGroup];
    int histogram[kDigits], listed;
  };
  struct Found {
    int index;
    float rest;  // the target, less the values before that index
  };

  STRATA_DEVICE int lane() const { return item_.thread() % kSubgroup; }
  STRATA_DEVICE float weight(Rank rank) const { return token_weight(logit_of(rank), logit_of(best), row.temperature); }

  // A warp visits the ranks in one group that reach a floor. Its loads come first, so that they are in flight together.
  template <class Visit>
  STRATA_DEVICE void for_each_in_group(int group, Rank floor, Visit visit) const {
    const int first = group * ops::kLogitGroup + lane();
    float own[ops::kLogitGroup / kSubgroup];
#pragma unroll
    for (int i = 0; i < ops::kLogitGroup / kSubgroup; ++i)
      own[i] = logits[lesser(first + i * kSubgroup, vocabulary_ - 1)];
#pragma unroll
    for (int i = 0; i < ops::kLogitGroup / kSubgroup; ++i)
      if (const int token = first + i * kSubgroup; token < vocabulary_ && rank_of(own[i], token) >= floor)
        visit(rank_of(own[i], token));
  }

  template <class Visit>
  STRATA_DEVICE void for_each_token(Rank floor, Visit visit) const {
    for (int g = item_.subgroup(); g < groups_; g += kWarps)
      if (group_bests_[g] >= floor) for_each_in_group(g, floor, visit);
  }

  // Returns a floor that exactly `count` of some ranks reach, a byte at a time from the top. It stops as soon as all
  // the ranks that share its bytes so far are wanted, which is usually after three.
  template <class ForEach>
  STRATA_DEVICE Rank radix_select(int count, ForEach for_each) {
    Rank floor = 0;
    for (int shift = 56; shift >= 0 && count; shift -= 8) {
      if (item_.thread() < kDigits) local_.histogram[item_.thread()] = 0;
      item_.barrier();
      for_each([&](Rank rank) {
        if (((rank ^ floor) >> shift) < kDigits) item_.add_local(&local_.histogram[~rank >> shift & 255], 1);
      });
      const auto ranks_in = [&](int bin) { return float(local_.histogram[bin]); };  // bin 0 has the highest digit
      sum_segments(kDigits, ranks_in);
      const auto [bin, rest] = find(kDigits, count - 1, ranks_in);
      floor |= Rank(255 - bin) << shift;
      count = rest + 1 < ranks_in(bin) ? int(rest) + 1 : 0;
      item_.barrier();
    }
    return floor;
  }

  // Returns the sum of value(0) to value(count - 1), and keeps the sum of each 32 for `find`.
  template <class Value>
  STRATA_DEVICE float sum_segments(int count, Value value) {
    item_.barrier();
    if (const int first = kSegment * item_.thread(); first < count) {
      float sum = 0;
#pragma unroll
      for (int i = 0; i < kSegment; ++i)  // each thread starts at another bank
        if (const int at = first + (i + item_.thread()) % kSegment; at < count) sum += value(at);
      local_.segment_sums[item_.thread()] = sum;
    }
    item_.barrier();
    float total = 0;
    for (int s = 0; s * kSegment < count; ++s) total += local_.segment_sums[s];
    return total;
  }

  // Finds the value at which the running sum passes `target`. It must follow `sum_segments`, of those values.
  template <class Value>
  STRATA_DEVICE Found find(int count, float target, Value value) const {
    const auto [segment, rest] =
        walk(0, divide_up(count, kSegment), target, [&](int s) { return local_.segment_sums[s]; });
    return walk(segment * kSegment, lesser((segment + 1) * kSegment, count), rest, value);
  }

  // If rounding has left the target beyond the sum, the result is the last value that is not zero.
  template <class Value>
  static STRATA_DEVICE Found walk(int first, int stop, float target, Value value) {
    Found found{first, 0};
#pragma unroll 8
    for (int i = first; i < stop; ++i) {
      const float weight = value(i);
      if (target >= 0 && weight > 0) found = {i, target};
      target -= weight;
    }
    return found;
  }

  const Item item_;
  const int vocabulary_, groups_;
  const LogitSummary* const summaries_;
  Local& local_;
  Rank* const group_bests_;
  float* const group_weights_;
};

struct SampleTokenKernel {
  static constexpr int kMaxThreads = TokenRanking::kThreads;
  ops::SampleToken op;

  // Returns a number in [0, 1), by SplitMix64.
  static STRATA_DEVICE float next_uniform(uint64_t& state) {
    uint64_t bits = state += 0x9E3779B97F4A7C15;
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
    return float(uint32_t(bits >> 40)) * 0x1p-24f;
  }

  static STRATA_DEVICE int sample(TokenRanking& ranking) {
    const ops::SamplingRow& row = ranking.row;
    Rank floor = row.top_k ? ranking.floor_of_top(row.top_k) : 0;
    float weight = ranking.weigh(floor);
    const float nucleus = row.top_p * weight;
    if (row.min_p > 0) {
      const float least = logit_of(ranking.best) + lesser(0.0f, row.temperature * logarithm(row.min_p));
      weight = ranking.weigh(floor = greater(floor, Rank(logit_key(least)) << 32));
    }
    for (uint64_t state = row.seed;;) {
      const int token = ranking.draw(floor, weight * next_uniform(state));
      if (row.top_p >= 1 || token == token_of(ranking.best)) return token;
      weight = ranking.weigh(floor = rank_of(ranking.logits[token], token) + 1);
      if (weight < nucleus) return token;
    }
  }

  STRATA_DEVICE void operator()(Item item) const {
    TokenRanking ranking(item, op.distribution);
    const float best = logit_of(ranking.best);
    const bool is_drawn = ranking.row.temperature > 0 && (to_bits(best) >> 23 & 255) != 255;  // finite
    const int token = is_drawn ? sample(ranking) : token_of(ranking.best);
    if (item.thread() == 0) op.tokens[item.block_x()] = token, op.best_logits[item.block_x()] = best;
  }

  static void enqueue(Queue& queue, const ops::SampleToken& op) {
    const int bytes = TokenRanking::local_bytes(op.distribution.vocabulary);
    launch(queue, {op.distribution.count, 1, kMaxThreads, bytes}, SampleTokenKernel{op});
  }
};

struct ScoreTokenKernel {
  static constexpr int kMaxThreads = TokenRanking::kThreads;
  ops::ScoreToken op;

  STRATA_DEVICE void operator()(Item item) const {
    TokenRanking ranking(item, op.distribution);
    const float best = logit_of(ranking.best), log_weight = logarithm(ranking.weigh(0));
    const auto store = [&](int place, int token) {
      const int at = item.block_x() * (1 + ops::kMaxAlternatives) + place;
      op.tokens[at] = token, op.logprobs[at] = ranking.logits[token] - best - log_weight;
    };
    if (item.thread() == 0) store(0, ranking.row.token);
    if (const int count = ranking.row.top_k)
      ranking.list(ranking.floor_of_top(count), [&](int place, Rank rank) { store(1 + place, token_of(rank)); });
  }

  static void enqueue(Queue& queue, const ops::ScoreToken& op) {
    const int bytes = TokenRanking::local_bytes(op.distribution.vocabulary);
    launch(queue, {op.distribution.count, 1, kMaxThreads, bytes}, ScoreTokenKernel{op});
  }
};

}  // namespace strata
