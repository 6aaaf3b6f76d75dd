// CopyIn and CopyOut, which convert another library's strided arrays to our buffers, and write the results back.
#pragma once

#include <cstdint>

#include "operations.h"
#include "portable/arithmetic.h"
#include "primitives.h"

namespace strata {

constexpr int kExchangeRun = 512;  // the elements of a row that make one task

template <class T>
STRATA_DEVICE T element_at(const uint8_t* address) {
  return *reinterpret_cast<const T*>(address);
}

STRATA_DEVICE uint32_t float_bits_at(const uint8_t* address, ops::Element element) {
  if (element == ops::kFloat32) return element_at<uint32_t>(address);
  const uint32_t half = element_at<uint16_t>(address);
  return element == ops::kBfloat16 ? half << 16 : to_bits(from_half(half));
}

STRATA_DEVICE int64_t integer_at(const uint8_t* address, ops::Element element) {
  if (element == ops::kInt64) return element_at<int64_t>(address);
  if (element == ops::kInt32) return element_at<int32_t>(address);
  if (element == ops::kInt16) return element_at<int16_t>(address);
  if (element == ops::kInt8) return element_at<int8_t>(address);
  if (element == ops::kUint32) return element_at<uint32_t>(address);
  if (element == ops::kUint16) return element_at<uint16_t>(address);
  if (element == ops::kUint8) return *address;
  return lesser<uint64_t>(element_at<uint64_t>(address), INT64_MAX);  // or UINT64_MAX would be read as -1
}

constexpr int runs_of_token(const ops::Strided& array) { return array.parts * divide_up(array.width, kExchangeRun); }

constexpr int task_count(const ops::CopyIn& op) {
  int runs = 0;
  for (const ops::Strided& array : op.arrays) runs += runs_of_token(array);
  return op.tokens * runs;
}

template <class Threads>
STRATA_DEVICE void perform(const ops::CopyIn& op, Threads threads, int task) {
  constexpr uint32_t kNotANumber = 0x7FC00000;
  if (task == 0 && threads.lane() == 0)
    for (int i = 0; i < ops::kMaxArrays; ++i) op.noted[i] = uint64_t(op.addresses[ops::kMaxArrays + i]);

  int index = 0;
  while (task >= op.tokens * runs_of_token(op.arrays[index])) task -= op.tokens * runs_of_token(op.arrays[index++]);
  const ops::Strided& array = op.arrays[index];
  const int runs = divide_up(array.width, kExchangeRun), row = task / runs, first = task % runs * kExchangeRun;
  const int token = row / array.parts, part = row % array.parts, end = lesser(first + kExchangeRun, array.width);
  const auto place = [&](int which, int column) {
    const int64_t* const strides = op.arrays[which].strides;
    return op.addresses[which] + token * strides[0] + part * strides[1] + column * strides[2];
  };
  uint32_t* const target = array.target + size_t(row) * array.width;

  if (!op.experts || index == 0) {
    for (int i = first + threads.lane(); i < end; i += Threads::kLanes)
      target[i] = float_bits_at(place(index, i), array.element);
    return;
  }
  for (int i = first + threads.lane(); i < end; i += Threads::kLanes) {
    const int64_t id = integer_at(place(1, i), op.arrays[1].element);
    const bool strays = id < -1 || id >= op.experts;
    if (index == 1)
      target[i] = strays ? 0 : uint32_t(id);
    else
      target[i] = strays ? kNotANumber : float_bits_at(place(index, i), array.element);
    if (strays) threads.store_relaxed(op.stray, id);
  }
}

constexpr int task_count(const ops::CopyOut& op) {
  int runs = 0;
  for (const int words : op.words) runs += divide_up(words, kExchangeRun);
  return runs;
}

template <class Threads>
STRATA_DEVICE void perform(const ops::CopyOut& op, Threads threads, int task) {
  int index = 0;
  while (task * kExchangeRun >= op.words[index]) task -= divide_up(op.words[index++], kExchangeRun);
  uint32_t* const target = reinterpret_cast<uint32_t*>(op.noted[index]);
  const int first = task * kExchangeRun, end = lesser(first + kExchangeRun, op.words[index]);
  for (int i = first + threads.lane(); i < end; i += Threads::kLanes) target[i] = op.sources[index][i];
}

}  // namespace strata
