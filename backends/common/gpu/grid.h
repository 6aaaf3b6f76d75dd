#pragma once

namespace strata {

// The launch configuration of a kernel.
struct Grid {
  int blocks_x;
  int blocks_y;         // at most 65,535
  int threads;          // per block: whole warps, up to the kernel's kMaxThreads
  int local_bytes = 0;  // dynamic shared memory, at most the vendor's kLargeLocalBytes
};

// Every vendor gives a block this much shared memory without an opt-in.
constexpr int kMaxLocalBytes = 48 * 1024;

}  // namespace strata
