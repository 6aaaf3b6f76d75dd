// The Python binding of every plugin. `Queue` implements the Runtime of strata_core/runtime/interface.py.
#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>

#include "host/doorbell.h"
#include "host/repeater.h"

namespace nb = nanobind;
using namespace strata;

// A timestamp. nanobind registers a type by its name, so it is wrapped in this namespace, which is unique to the
// plugin.
namespace strata {
struct Stamp {
  Queue::Stamp native;
};
}  // namespace strata

namespace {

void* pointer(uintptr_t address) { return reinterpret_cast<void*>(address); }
uintptr_t address_of(void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }

// Makes the queue's device current. Any Python thread may call, and another library may have changed that thread's
// device.
Queue& on(Queue& queue) {
  queue.select();
  return queue;
}

}  // namespace

// The builder defines `strata` as a name unique to the build; the extra macro lets it expand before pasting.
#define STRATA_MODULE(name, variable) NB_MODULE(name, variable)

STRATA_MODULE(strata, module) {
  using Unlocked = nb::call_guard<nb::gil_scoped_release>;
  nb::set_leak_warnings(false);  // a model left open at exit is not an error

  nb::class_<Queue>(module, "Queue")
      .def(nb::init<uintptr_t, int, bool, bool>())
      .def("allocate", [](Queue& q, size_t bytes, bool pinned) { return address_of(on(q).allocate(bytes, pinned)); })
      .def("free", [](Queue& q, uintptr_t address, bool pinned) { on(q).free(pointer(address), pinned); })
      .def("free_bytes", [](Queue& q) { return on(q).free_bytes(); })
      .def(
          "register_host",
          [](Queue& q, uintptr_t address, size_t bytes) {
            return address_of(on(q).register_host(pointer(address), bytes));
          },
          Unlocked())
      .def("unregister_host", [](Queue& q, uintptr_t address) { on(q).unregister_host(pointer(address)); })
      .def(
          "copy",
          [](Queue& q, uintptr_t target, uintptr_t source, size_t bytes) {
            on(q).enqueue_copy(pointer(target), pointer(source), bytes);
            q.synchronise();
          },
          Unlocked())
      .def(
          "synchronise", [](Queue& q) { on(q).synchronise(); }, Unlocked())
      .def("take_priority", [](Queue& q) { on(q).take_priority(); })
      .def("follow", [](Queue& q, Queue& other) { on(q).follow(other); })
      .def("stamp", [](Queue& q) { return Stamp{on(q).stamp()}; })
      .def("seconds_between", [](Queue& q, Stamp& a, Stamp& b) { return on(q).seconds_between(a.native, b.native); });
  nb::class_<Stamp>(module, "Stamp");

  nb::class_<Entry>(module, "Entry").def("enqueue", [](const Entry& entry, Queue& q, nb::bytes op) {
    const Call call(entry, op.data(), op.size());
    const nb::gil_scoped_release unlocked;
    call.enqueue(on(q));
  });
  module.def("find_entry", &find_entry);

  nb::class_<CommandList>(module, "CommandList")
      .def(
          "__init__", [](CommandList* list, Queue& q) { new (list) CommandList(q); }, nb::keep_alive<1, 2>())
      .def("append",
           [](CommandList& list, const Entry& entry, nb::bytes op) { list.append({entry, op.data(), op.size()}); })
      .def(
          "append_forked",
          [](CommandList& list, const Entry& entry, nb::bytes op, Queue& q) {
            list.append({entry, op.data(), op.size()}, &q);
          },
          nb::keep_alive<1, 4>())
      .def("join", &CommandList::join)
      .def("run", &CommandList::run, Unlocked())
      .def_prop_ro("segments", &CommandList::segments);

  nb::class_<ArrayReader>(module, "ArrayReader")
      .def(nb::init<nb::type_object, nb::object, nb::handle>(), nb::arg(), nb::arg(), nb::arg().none())
      .def("read", [](ArrayReader& reader, nb::tuple arrays) {
        reader.look_at(arrays);
        return nb::make_tuple(reader.addresses, nb::bytes(reader.layouts.data(), 8 * reader.layouts.size()));
      });
  nb::class_<Launcher>(module, "Launcher")
      .def(
          "__init__",
          [](Launcher* launcher, CommandList& list, const Entry& entry, nb::bytes op) {
            new (launcher) Launcher(list, {entry, op.data(), op.size()});
          },
          nb::keep_alive<1, 2>())
      .def("launch", &Launcher::launch);
  nb::class_<Repeater>(module, "Repeater")
      .def(nb::init<ArrayReader&, nb::object>(), nb::keep_alive<1, 2>())
      .def("learn", &Repeater::learn)
      .def("repeat", &Repeater::repeat);

  nb::class_<Doorbell>(module, "Doorbell")
      .def("__init__",
           [](Doorbell* doorbell, uintptr_t bell, uintptr_t summary) {
             new (doorbell) Doorbell(static_cast<uint32_t*>(pointer(bell)), static_cast<int32_t*>(pointer(summary)));
           })
      .def("add", &Doorbell::add, nb::arg(), nb::arg().none(), nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>())
      .def("attend", &Doorbell::attend)
      .def("rest", &Doorbell::rest)
      .def("start", &Doorbell::start)
      .def("finish", &Doorbell::finish, Unlocked())
      .def("take_totals", &Doorbell::take_totals)
      .def("stop", &Doorbell::stop, Unlocked());
}
