// The interface between a compiled library of kernels and the binding: a list of named implementations.
#pragma once

#include <vector>

#include "operations.h"
#include "queue.h"

namespace strata {

struct Entry {
  const char* operation;
  const char* name;
  void (*enqueue)(Queue&, const void* arguments);
  bool needs_host;  // it waits for the device, so it cannot be part of a graph
};

template <class Op, void (*Enqueue)(Queue&, const Op&)>
constexpr Entry entry(const char* name, bool needs_host = false) {
  return {Op::kName, name, [](Queue& queue, const void* op) { Enqueue(queue, *static_cast<const Op*>(op)); },
          needs_host};
}

// Each library defines this function.
extern "C" __attribute__((visibility("default"))) void list_entries(std::vector<Entry>& entries);

}  // namespace strata
