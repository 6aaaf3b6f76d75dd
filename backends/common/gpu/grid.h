#pragma once

namespace strata {

// The shape of a launch.
struct Grid {
  int blocks_x;
  int blocks_y;         // at most 65,535
  int threads;          // whole sub-groups, up to the kernel's kMaxThreads
  int local_bytes = 0;  // at most kMaxLocalBytes
};

// The least that any vendor grants without being asked.
constexpr int kMaxLocalBytes = 48 * 1024;

}  // namespace strata
