// A recorded list of kernel launches, replayed as graphs (CUDA graphs, on NVIDIA). An operation that needs the host
// splits the list into segments, each with its own graph.
#pragma once

#include <dlfcn.h>

#include <cstring>
#include <filesystem>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "host/library.h"

namespace strata {

// Libraries stay loaded for the life of the process: vendors' runtimes keep pointers into them.
inline Entry find_entry(const std::filesystem::path& library, const std::string& operation, const std::string& name) {
  void* handle = dlopen(library.c_str(), RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
  void* list = handle ? dlsym(handle, "list_entries") : nullptr;
  if (!list) throw std::runtime_error(std::string(dlerror()) + "; delete that folder to build it again");
  std::vector<Entry> entries;
  reinterpret_cast<decltype(&list_entries)>(list)(entries);
  for (const Entry& entry : entries)
    if (operation == entry.operation && name == entry.name) return entry;
  throw std::runtime_error(library.string() + " has no implementation '" + name + "' of " + operation);
}

// A call is an implementation with an aligned copy of its arguments.
struct Call {
  Call(const Entry& entry, const void* packed, size_t bytes) : entry(entry), arguments(bytes / 8) {
    std::memcpy(arguments.data(), packed, bytes);
  }
  void enqueue(Queue& queue) const { entry.enqueue(queue, arguments.data()); }

  Entry entry;
  std::vector<uint64_t> arguments;
};

class CommandList {
 public:
  explicit CommandList(Queue& queue) : queue_(queue) {}
  CommandList(const CommandList&) = delete;

  // With a `fork` queue, the call runs on that stream after the earlier commands, and later commands do not wait for
  // it.
  void append(const Call& call, Queue* fork = nullptr) {
    if (segments_.empty() || call.entry.needs_host || segments_.back().needs_host)
      segments_.emplace_back().needs_host = call.entry.needs_host;
    segments_.back().commands.push_back({call, fork, std::exchange(joins_, false)});
  }

  // Makes the next command wait for the forked ones. The end of a segment does so too.
  void join() { joins_ = true; }

  void run() {
    queue_.select();
    capture();
    enqueue();
  }

  // Runs `first`, which differs on each run, and then the list, on another library's stream. No command may need the
  // host. Updating a graph's first kernel takes the host a seventh as long as launching that kernel separately.
  template <class AnyQueue = Queue>
  void run_on(uintptr_t stream, const Call& first) {
    AnyQueue& queue = queue_;
    const bool is_repeat = has_run_;
    const auto enqueue_all = [&] {
      first.enqueue(queue);
      enqueue();
    };
    queue.enqueue_on(stream, [&] {
      if constexpr (AnyQueue::kAmendsGraphs)
        if (amendable_) return queue.replay_amended(*amendable_, [&] { first.enqueue(queue); });
      enqueue_all();
    });

    // Capture comes after the launch: the caller may be capturing a graph, which our capture would invalidate.
    if constexpr (AnyQueue::kAmendsGraphs) {
      if (!is_repeat || !queue.has_graphs() || amendable_) return;
      queue.select();
      amendable_.emplace(queue.capture_amendable(enqueue_all));
    } else if (is_repeat) {
      capture();
    }
  }

  int segments() const { return static_cast<int>(segments_.size()); }

 private:
  struct Command {
    Call call;
    Queue* fork;
    bool joins;
  };
  struct Segment {
    std::vector<Command> commands;
    std::optional<Queue::Graph> graph;
    bool needs_host = false;
  };

  void enqueue_calls(const Segment& segment) {
    Queue* forked = nullptr;
    for (const auto& [call, fork, joins] : segment.commands) {
      if (joins && forked) queue_.follow(*std::exchange(forked, nullptr));
      if (fork) (forked = fork)->follow(queue_);
      call.enqueue(fork ? *fork : queue_);
    }
    if (forked) queue_.follow(*forked);
  }

  // Only a list that runs a second time is worth capturing, and by then its kernels are loaded.
  void capture() {
    for (Segment& segment : segments_) {
      if (!has_run_ || !queue_.has_graphs() || segment.needs_host || segment.graph) continue;
      queue_.select();
      segment.graph.emplace(queue_.capture([&] { enqueue_calls(segment); }));
    }
  }

  void enqueue() {
    for (Segment& segment : segments_) segment.graph ? queue_.replay(*segment.graph) : enqueue_calls(segment);
    has_run_ = true;
  }

  Queue& queue_;
  std::vector<Segment> segments_;
  std::optional<Queue::Graph> amendable_;  // holds run_on's first call, and then all the others
  bool has_run_ = false, joins_ = false;
};

}  // namespace strata
