// Operations that are light enough to be written once for GPUs and processors.
//
// Each has `task_count(op)` independent tasks, and `perform(op, team, task)`. A team is a block of threads on a GPU,
// and one thread on a processor. It gives `lane()` and `kLanes`, and for a value from each lane, the `sum` of all and
// the `sum_before` this one. Every lane must call those, and they order the team's reads and writes.
// Any lanes of any teams may `offer` a word for one place, which is left with one of them.
#pragma once

#include "host/library.h"
#include "portable/exchange.h"
#include "portable/hyper_connections.h"
#include "portable/indexer.h"
#include "portable/rows.h"

namespace strata {

template <template <class> class Runner, class... Ops>
void add_entries(std::vector<Entry>& entries, const char* name) {
  (entries.push_back(entry<Ops, Runner<Ops>::enqueue>(name)), ...);
}

// Runner<Op>::enqueue is a backend's way to run the tasks.
template <template <class> class Runner>
void add_portable_entries(std::vector<Entry>& entries, const char* name) {
  using namespace ops;
  add_entries<Runner, Add, Gather, CopyIn, CopyOut>(entries, name);
  add_entries<Runner, IndexTokens, SelectGroups, HyperActivate, NgramGate, MtpNorms>(entries, name);
}

}  // namespace strata
