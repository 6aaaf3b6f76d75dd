// Reads the addresses and layouts of another library's arrays (PyTorch, CuPy and so on) through DLPack.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <array>
#include <vector>

#include "operations.h"

namespace strata {

namespace nb = nanobind;

// DLPack's table of C functions, as every version 1.x lays it out. It costs a tenth of what a capsule does.
struct ExchangeTable {
  uint32_t major, minor;
  void *older, *allocate, *export_owned, *import_owned;
  int (*export_view)(void* array, nb::dlpack::dltensor* view);  // may be null
};

using Addresses = std::array<uintptr_t, 2 * ops::kMaxArrays>;  // a call's inputs, then its outputs

// Reads the arrays of one library. They keep their own memory alive, so no capsule is consumed.
class ArrayReader {
 public:
  // `to_capsule` exports an array without synchronising streams. It is used unless `table` is a usable ExchangeTable.
  ArrayReader(nb::type_object kind, nb::object to_capsule, nb::handle table) : kind_(kind), to_capsule_(to_capsule) {
    if (!PyCapsule_IsValid(table.ptr(), kTableName)) return;
    const auto* functions = static_cast<const ExchangeTable*>(PyCapsule_GetPointer(table.ptr(), kTableName));
    if (functions->major == 1) export_view_ = functions->export_view;
  }

  void look_at(nb::tuple arrays) {
    addresses = {};
    layouts.clear();
    size_t next = 0;
    for (const nb::handle array : arrays) {
      if (!PyObject_TypeCheck(array.ptr(), reinterpret_cast<PyTypeObject*>(kind_.ptr()))) {
        layouts.push_back(0);
        continue;
      }
      nb::dlpack::dltensor view;
      nb::object capsule;  // owns the view's shape and strides
      if (export_view_) {
        if (export_view_(array.ptr(), &view)) throw nb::python_error();
      } else {
        capsule = to_capsule_(array);
        const void* managed = PyCapsule_GetPointer(capsule.ptr(), "dltensor");
        if (!managed) throw nb::python_error();
        view = *static_cast<const nb::dlpack::dltensor*>(managed);
      }
      addresses.at(next++) = reinterpret_cast<uintptr_t>(view.data) + view.byte_offset;
      add_layout(view);
    }
  }

  // These describe the arrays of the last call to look_at.
  Addresses addresses;
  std::vector<int64_t> layouts;

 private:
  static constexpr const char* kTableName = "dlpack_exchange_api";

  // The format is the one that `read_layouts` in strata_core/runtime/arrays.py parses.
  void add_layout(const nb::dlpack::dltensor& view) {
    layouts.insert(layouts.end(), {view.device.device_type, view.device.device_id, view.dtype.code,
                                   view.dtype.bits * view.dtype.lanes, view.data != nullptr, view.ndim});
    layouts.insert(layouts.end(), view.shape, view.shape + view.ndim);
    for (int axis = 0; axis < view.ndim; ++axis) {
      uint64_t elements = view.strides ? view.strides[axis] : 1;
      for (int inner = axis + 1; !view.strides && inner < view.ndim; ++inner) elements *= view.shape[inner];
      layouts.push_back(elements * (view.dtype.bits / 8));
    }
  }

  nb::object kind_, to_capsule_;
  decltype(ExchangeTable::export_view) export_view_ = nullptr;
};

}  // namespace strata
