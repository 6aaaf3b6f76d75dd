// The kernels that no weight type bears on.
#include "kernels/attention.h"
#include "kernels/attention_tiled.h"
#include "kernels/convolve.h"
#include "kernels/elementwise.h"
#include "kernels/errand.h"
#include "kernels/gated_norm.h"
#include "kernels/normalise.h"
#include "kernels/pull.h"
#include "kernels/recur.h"
#include "kernels/recur_tiled.h"
#include "kernels/resolve.h"
#include "kernels/ring.h"
#include "kernels/rotate.h"
#include "kernels/route.h"
#include "kernels/score_groups.h"
#include "kernels/sort.h"
#include "kernels/team.h"
#include "library.h"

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
