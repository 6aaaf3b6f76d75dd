// Fetches missed experts from host memory into their cache slots, by zero-copy reads over PCIe.
#pragma once

#include "gpu/basics.h"
#include "quants/unit.h"

namespace strata {

// Clang keeps an array of structs in memory if they are only ever copied whole, so their words are named.
STRATA_DEVICE Words<4> in_registers(const Words<4>& words) { return {{words[0], words[1], words[2], words[3]}}; }
STRATA_DEVICE uint8_t in_registers(uint8_t byte) { return byte; }

// Reads over PCIe take microseconds, so each thread issues several before it waits for the first. A GGUF tensor is only
// 32-byte aligned, and a read that straddles a cache line crosses PCIe as two short packets, so the threads are aligned
// to the source's lines and not to the expert's start.
template <class Word>
STRATA_DEVICE void copy_strided(Word* target, const Word* source, uint32_t count, int thread, int threads) {
  constexpr int kInFlight = 4, kLineBytes = 512;
  const int skew = reinterpret_cast<uintptr_t>(source) % kLineBytes / sizeof(Word);
  for (int first = thread - skew; first < int(count); first += kInFlight * threads) {
    Word words[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i)
      if (const uint32_t at = first + i * threads; at < count) words[i] = source[at];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i)
      if (const uint32_t at = first + i * threads; at < count) target[at] = in_registers(words[i]);
  }
}

// Copies the part that falls to `block`, one of misses.blocks. A few blocks saturate PCIe, and leave the other SMs
// free.
STRATA_DEVICE void fetch_misses(Item item, const ops::Misses& misses, int block) {
  const int thread = block * item.threads() + item.thread(), threads = misses.blocks * item.threads();
  const int count = misses.words[0];
  const int cut_expert = misses.cut ? misses.cut[ops::kCutExpert] : -1,
            cut_off = misses.cut ? misses.cut[ops::kCutOff] : 0;
  for (int miss = 0; miss < count; ++miss) {
    const int expert = misses.words[1 + 2 * miss], slot = misses.words[2 + 2 * miss];
#pragma unroll
    for (const ops::Part& part : misses.parts) {
      const int64_t beyond = expert == cut_expert ? part.nbytes / ops::kCuts * cut_off & ~15 : 0;
      const int64_t first = misses.is_beyond_cut ? part.nbytes - beyond : 0;
      const int64_t bytes = misses.is_beyond_cut ? beyond : part.nbytes - beyond;
      uint8_t* target = part.slab + slot * part.slot_stride + first;
      const uint8_t* source = part.source + expert * part.source_stride + first;
      if ((reinterpret_cast<uintptr_t>(source) | part.nbytes) % 16 == 0)
        copy_strided(&as<Words<4>>(target), &as<Words<4>>(source), bytes / 16, thread, threads);
      else
        copy_strided(target, source, bytes, thread, threads);
    }
  }
}

struct FetchKernel {
  static constexpr int kMaxThreads = 256;
  ops::Fetch op;

  STRATA_DEVICE void operator()(Item item) const {
    item.await_previous_kernel();
    fetch_misses(item, op.misses, item.block_x());
  }

  static void enqueue(Queue& queue, const ops::Fetch& op) {
    launch(queue, {op.misses.blocks, 1, kMaxThreads}, FetchKernel{op});
  }
};

}  // namespace strata
