// The kernels that no weight type bears on.
#include "host/library.h"
#include "host/ring.h"
#include "kernels/attention.h"
#include "kernels/cache_lookup.h"
#include "kernels/delta_rule.h"
#include "kernels/fetch.h"
#include "kernels/hyper_connections.h"
#include "kernels/portable_runner.h"
#include "kernels/rows.h"
#include "kernels/top_k.h"

namespace strata {

inline void copy(Queue& queue, const ops::Copy& op) { queue.enqueue_copy(op.target, op.source, size_t(op.words) * 4); }
inline void pull(Queue& queue, const ops::Fetch& op) { pull_misses(queue, op.misses); }

void list_entries(std::vector<Entry>& entries) {
  entries = {
      entry<ops::HyperNorm, gated_norm>("host"),
      entry<ops::Copy, copy>("host"),
      entry<ops::Activate, activate_rows>("host"),
      entry<ops::Combine, combine>("host"),
      entry<ops::RmsNorm, normalise>("host"),
      entry<ops::TopK, route>("host"),
      entry<ops::SortByExpert, sort>("host"),
      entry<ops::CacheLookup, resolve>("host"),
      entry<ops::Fetch, pull>("host"),
      entry<ops::Rope, rotate>("host"),
      entry<ops::DecodeAttention, attend>("host"),
      entry<ops::ScoreGroups, score_groups>("host"),
      entry<ops::HyperMean, gated_mean>("host"),
      entry<ops::CausalConv, convolve>("host"),
      entry<ops::DeltaRule, recur>("host"),
      entry<ops::StageMisses, stage_misses>("host"),
      entry<ops::FetchThroughRing, pull_through_ring>("host", true),
  };
  add_team_entries<TeamRunner>(entries, "host");
}

}  // namespace strata
