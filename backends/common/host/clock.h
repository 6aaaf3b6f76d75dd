// Stamps for a queue that has no clock of its own.
#pragma once

#include <chrono>

namespace strata {

struct HostClock {
  using Stamp = std::chrono::steady_clock::time_point;

  static Stamp now() { return std::chrono::steady_clock::now(); }
  static double seconds_between(Stamp first, Stamp second) {
    return std::chrono::duration<double>(second - first).count();
  }
};

}  // namespace strata
