// Timestamps from the host's clock, for a queue that has no timer on the device.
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
