// The operations that each instruction set provides, here defined in generic vectors for any other CPU.
#pragma once

#include "vectors/types.h"

namespace strata {

STRATA_DEVICE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
STRATA_DEVICE Floats from_halves(Halves bits) {
  Floats values;
  for (int i = 0; i < kLanes; ++i) values[i] = from_half(bits[i]);
  return values;
}
STRATA_DEVICE Bits load_signed_bytes(const uint8_t* source) {
  return __builtin_convertvector(load<Vector<int8_t, kLanes> >(source), Bits);
}
STRATA_DEVICE Bits widened(Halves words) { return __builtin_convertvector(words, Bits); }
STRATA_DEVICE Bits look_up(Table table, Bits nibbles) {
  using Part = Vector<uint8_t, 16>;
  Part parts[sizeof nibbles / 16];
  store(parts, nibbles);
  for (Part& part : parts) part = __builtin_shuffle(Part(table), part);
  return load<Bits>(parts);
}

STRATA_DEVICE Floats repeated_half(const uint8_t* source) { return repeated(from_half(load<uint16_t>(source))); }

// `count` is a multiple of 8. Lanes from there on are zero, and their memory is not touched.
STRATA_DEVICE Floats load_halves(const uint16_t* source, [[maybe_unused]] int count) {
  return from_halves(load<Halves>(source));
}

STRATA_DEVICE Bits concatenated(Vector<uint32_t, 4> low, Vector<uint32_t, 4> high) {
  const decltype(low) both[] = {low, high};
  return load<Bits>(both);
}

// Loads each 16-byte segment of a vector from `address(segment)`.
template <class Address>
STRATA_DEVICE Bits load_segments(Address address) {
  const Table both[] = {load<Table>(address(0)), load<Table>(address(1))};
  return load<Bits>(both);
}

// In each 16-byte segment, this alternates the 16-bit words of the lower or the upper halves of `a` and `b`.
STRATA_DEVICE Bits interleave_words(Bits a, Bits b, bool upper) {
  constexpr Halves kLower{0, 8, 1, 9, 2, 10, 3, 11};
  Halves left[2], right[2];
  store(left, a), store(right, b);
  for (int i = 0; i < 2; ++i) left[i] = __builtin_shuffle(left[i], right[i], upper ? kLower + 4 : kLower);
  return load<Bits>(left);
}

STRATA_DEVICE Halves half_of(Bits words, bool upper) {
  return load<Halves>(reinterpret_cast<const uint8_t*>(&words) + upper * sizeof(Halves));
}

// Returns, in each lane, the dot product of 16 codes with 16 signed bytes from -127 up, whose sum is in `x_sums`.
template <int CodeBits>
STRATA_DEVICE Floats dot_bytes(const Bits (&codes)[4], const Bits (&x)[4], [[maybe_unused]] Floats x_sums) {
  Bits dots{};
  for (int first = 0; first < 4; first += kPairsInShort<CodeBits>) {
    Shorts pairs{};
    for (int i = first; i < first + kPairsInShort<CodeBits>; ++i) {
      const Shorts a = Shorts(codes[i]), b = Shorts(x[i]);
      pairs += (a << 8 >> 8) * (b << 8 >> 8) + (a >> 8) * (b >> 8);
    }
    dots += Bits((Ints(pairs) << 16 >> 16) + (Ints(pairs) >> 16));
  }
  return to_floats(dots);
}

}  // namespace strata
