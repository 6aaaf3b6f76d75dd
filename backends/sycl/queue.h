// One SYCL device and an in-order queue on it. docs/extending.md says what each method must do.
#pragma once

#include <cstdint>
#include <mutex>
#include <stdexcept>
#include <string>
#include <sycl/sycl.hpp>

#include "host/clock.h"
#include "host/thread_pool.h"

namespace strata {

// Runs a SYCL call, and turns its exception into a std::runtime_error that names the action, for Python.
template <class Call>
auto checked(const char* action, const Call& call) {
  try {
    return call();
  } catch (const sycl::exception& error) {
    throw std::runtime_error(std::string("SYCL failed to ") + action + ": " + error.what());
  }
}

class Queue : public HostClock {
  using Draft = sycl::ext::oneapi::experimental::command_graph<>;

 public:
  using Graph = decltype(std::declval<Draft>().finalize());

  // `device` is a sycl::device*, which is what dpctl's addressof_ref gives.
  Queue(uintptr_t device, int host_threads, bool graphs, bool)
      : host_threads(host_threads),
        stream(checked("open the device", [&] { return open(*reinterpret_cast<sycl::device*>(device)); })),
        graphs_(graphs && has(sycl::aspect::ext_oneapi_limited_graph)) {}

  void select() {}
  void synchronise() {
    checked("finish its work", [&] { stream.wait_and_throw(); });
  }

  void* allocate(size_t bytes, bool pinned) {
    const auto kind = pinned ? sycl::usm::alloc::host : sycl::usm::alloc::device;
    return checked("allocate memory", [&] { return sycl::aligned_alloc(256, bytes, stream, kind); });
  }
  void free(void* memory, bool) {
    checked("free memory", [&] { sycl::free(memory, stream); });
  }

  // Only Level Zero reports free memory; elsewhere this returns the device's total.
  size_t free_bytes() {
    return checked("measure free memory", [&]() -> size_t {
      const sycl::device device = stream.get_device();
      if (has(sycl::aspect::ext_intel_free_memory))
        return device.get_info<sycl::ext::intel::info::device::free_memory>();
      return device.get_info<sycl::info::device::global_mem_size>();
    });
  }

  // SYCL cannot register a mapping for kernels to read, but some devices can read any memory of the process.
  void* register_host(void* memory, size_t) { return has(sycl::aspect::usm_system_allocations) ? memory : nullptr; }
  void unregister_host(void*) {}

  void enqueue_copy(void* target, const void* source, size_t bytes) {
    checked("copy memory", [&] { stream.memcpy(target, source, bytes); });
  }

  void take_priority() {}

  // Both queues lie in their platform's default context, so they share memory and events.
  void follow(Queue& other) {
    checked("order two queues", [&] { stream.ext_oneapi_submit_barrier({other.stream.ext_oneapi_submit_barrier()}); });
  }

  // `handle` is a sycl::queue*. It may run out of order, so the work stays on ours, between two barriers.
  template <class Enqueue>
  void enqueue_on(uintptr_t handle, const Enqueue& enqueue) {
    sycl::queue& callers = *reinterpret_cast<sycl::queue*>(handle);
    if (callers.get_device() != stream.get_device() || callers.get_context() != stream.get_context())
      throw std::runtime_error("the arrays are on another SYCL device, or outside its default context");
    checked("order two queues", [&] { stream.ext_oneapi_submit_barrier({callers.ext_oneapi_submit_barrier()}); });
    enqueue();
    checked("order two queues", [&] { callers.ext_oneapi_submit_barrier({stream.ext_oneapi_submit_barrier()}); });
  }

  // The device's own clock needs a queue that profiles every launch.
  Stamp stamp() {
    synchronise();
    return now();
  }

  static constexpr bool kAmendsGraphs = false;
  bool has_graphs() const { return graphs_; }

  template <class Enqueue>
  Graph capture(const Enqueue& enqueue) {
    return checked("record a graph", [&] {
      Draft draft(stream.get_context(), stream.get_device());
      draft.begin_recording(stream);
      try {
        enqueue();
      } catch (...) {
        draft.end_recording();
        throw;
      }
      draft.end_recording();
      const std::lock_guard alone(kernels);
      return draft.finalize();
    });
  }
  void replay(Graph& graph) {
    const std::lock_guard alone(kernels);
    checked("launch a graph", [&] { stream.ext_oneapi_graph(graph); });
  }

  // Queues share each kernel and its arguments, and a graph has come out wrong when made or run during another thread's
  // launch. It is a member because each library would have a static of its own.
  std::mutex& kernels = one_for_all_queues();
  ThreadPool host_threads;
  sycl::queue stream;

 private:
  // Without a handler of its own, a queue ends the process at a kernel's failure.
  static sycl::queue open(const sycl::device& device) {
    const auto rethrow = [](sycl::exception_list errors) {
      for (const std::exception_ptr& error : errors) std::rethrow_exception(error);
    };
    return sycl::queue(device, rethrow, sycl::property::queue::in_order{});
  }

  static std::mutex& one_for_all_queues() {
    static std::mutex mutex;
    return mutex;
  }

  bool has(sycl::aspect aspect) const { return stream.get_device().has(aspect); }

  bool graphs_;
};

}  // namespace strata
