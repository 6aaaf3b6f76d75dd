// The CPU as a device. Work runs as it is enqueued, so there is never anything to wait for.
#pragma once

#include <unistd.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>

#include "host/clock.h"
#include "host/thread_pool.h"

namespace strata {

constexpr int kCacheLine = 64;

class Queue : public HostClock {
 public:
  struct Graph {};

  Queue(uintptr_t, int threads, bool, bool) : host_threads(threads) {}

  void select() {}
  void synchronise() {}
  void take_priority() {}
  void follow(Queue&) {}
  template <class Enqueue>
  void enqueue_on(uintptr_t, const Enqueue& enqueue) {
    enqueue();
  }
  Stamp stamp() { return now(); }

  void* allocate(size_t bytes, bool) {
    void* memory = nullptr;
    return posix_memalign(&memory, kCacheLine, bytes) == 0 ? memory : nullptr;
  }
  void free(void* memory, bool) { std::free(memory); }

  // The caller lowers this to what the host has available, as for any unified memory.
  size_t free_bytes() { return size_t(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE); }

  void* register_host(void* memory, size_t) { return memory; }
  void unregister_host(void*) {}

  void enqueue_copy(void* target, const void* source, size_t bytes) { std::memcpy(target, source, bytes); }

  static constexpr bool kAmendsGraphs = false;
  bool has_graphs() const { return false; }
  template <class Enqueue>
  Graph capture(const Enqueue&) {
    return {};
  }
  void replay(Graph&) {}

  ThreadPool host_threads;
};

}  // namespace strata
