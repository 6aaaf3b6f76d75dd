// The kernels that no weight type bears on.
#include "gpu/cache_lookup.h"
#include "gpu/causal_conv.h"
#include "gpu/chunked_delta_rule.h"
#include "gpu/decode_attention.h"
#include "gpu/delta_rule.h"
#include "gpu/elementwise.h"
#include "gpu/fetch.h"
#include "gpu/flash_attention.h"
#include "gpu/hyper_norm.h"
#include "gpu/offload.h"
#include "gpu/portable_runner.h"
#include "gpu/rms_norm.h"
#include "gpu/rope.h"
#include "gpu/score_groups.h"
#include "gpu/sort_by_expert.h"
#include "gpu/top_k.h"
#include "host/library.h"
#include "host/ring.h"

namespace strata {

template <class Kernel>
constexpr Entry shared() {
  return entry<decltype(Kernel::op), Kernel::enqueue>("shared");
}

void list_entries(std::vector<Entry>& entries) {
  entries = {
      shared<CopyKernel>(),
      shared<ActivateKernel>(),
      shared<CombineKernel>(),
      shared<NormaliseKernel>(),
      shared<RouteKernel>(),
      shared<SortKernel>(),
      shared<ResolveKernel>(),
      shared<PullKernel>(),
      shared<DelegateKernel>(),
      shared<FetchStagedKernel>(),
      shared<CollectKernel>(),
      shared<RotateKernel>(),
      shared<AttendKernel>(),
      shared<GatedNormKernel>(),
      shared<GatedMeanKernel>(),
      shared<ConvolveKernel>(),
      shared<RecurKernel>(),
      shared<ScoreGroupsKernel>(),
      entry<ops::ChunkedDeltaRule, tile_recur>("shared"),
      entry<ops::FlashAttention, tile_attend>("shared"),
      entry<ops::FetchThroughRing, pull_through_ring>("host", true),
  };
  add_team_entries<TeamKernel>(entries, "shared");
}

}  // namespace strata
