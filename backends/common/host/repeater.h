// The fast path for a call on another library's arrays, once strata_core/engine/array_layer.py has handled one with the
// same layouts.
#pragma once

#include <map>

#include "host/command_list.h"
#include "host/dlpack.h"

namespace strata {

// Launches a CopyIn and then a command list. The CopyIn's first words are offsets into a call's inputs and outputs.
class Launcher {
 public:
  Launcher(CommandList& commands, const Call& copy_in) : commands_(commands), copy_in_(copy_in), addressed_(copy_in) {}

  void launch(uintptr_t stream, const Addresses& addresses) {
    for (size_t i = 0; i < addresses.size(); ++i) addressed_.arguments[i] = copy_in_.arguments[i] + addresses[i];
    const nb::gil_scoped_release unlocked;
    commands_.run_on(stream, addressed_);
  }

 private:
  CommandList& commands_;
  Call copy_in_, addressed_;
};

// A cache of launchers for one layer and one array library, used under the layer's lock. The callables are those of a
// Library in strata_core/runtime/arrays.py.
class Repeater {
 public:
  Repeater(ArrayReader& reader, nb::object address) : reader_(reader), address_(address) {}

  // Caches the launcher for calls in this mode with the layouts of these arrays.
  void learn(int64_t mode, nb::tuple arrays, nb::object launcher, nb::object allocate, nb::object find_stream) {
    if (known_.size() == kMostKnown) known_.clear();
    known_[key_of(mode, arrays)] = {nb::cast<Launcher*>(launcher), launcher, allocate, find_stream};
  }

  // Returns the results, or None if the call must take the slow path, which also reports any error in it.
  nb::object repeat(nb::handle given_mode, nb::tuple arrays) {
    auto found = known_.end();
    try {
      if (int64_t mode; nb::try_cast(given_mode, mode)) found = known_.find(key_of(mode, arrays));
    } catch (const nb::python_error& error) {
      if (!error.matches(PyExc_Exception)) throw;
    }
    if (found == known_.end()) return nb::none();

    // Both are copied, since a signal handler may call this layer while Python runs below.
    const Known call = found->second;
    Addresses addresses = reader_.addresses;
    size_t next = ops::kMaxArrays;
    const uintptr_t stream = nb::cast<uintptr_t>(call.find_stream(arrays[0]));
    const nb::list results = nb::borrow<nb::list>(call.allocate());
    for (const nb::handle result : results) addresses.at(next++) = nb::cast<uintptr_t>(address_(result));
    call.launcher->launch(stream, addresses);
    return results;
  }

 private:
  static constexpr size_t kMostKnown = 1024;
  struct Known {
    Launcher* launcher;
    nb::object owner, allocate, find_stream;
  };

  const std::vector<int64_t>& key_of(int64_t mode, nb::tuple arrays) {
    reader_.look_at(arrays);
    reader_.layouts.push_back(mode);
    return reader_.layouts;
  }

  ArrayReader& reader_;
  nb::object address_;
  std::map<std::vector<int64_t>, Known> known_;
};

}  // namespace strata
