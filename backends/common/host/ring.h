// Fetches missed experts when the GPU cannot read the file mapping. Host threads fill pieces of a pinned ring buffer,
// and whichever completes a piece hands it to the copy engine, so PCIe is busy while later pieces are filled.
#pragma once

#include <algorithm>
#include <cstring>
#include <deque>
#include <exception>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include "operations.h"
#include "portable/staging.h"
#include "queue.h"

namespace strata {

// A memcpy with non-temporal stores: the copy engine reads lines that are dirty in some core's cache a third slower.
// `target` is 16-byte aligned.
inline void copy_past_caches(uint8_t* target, const uint8_t* source, int64_t bytes) {
  int64_t done = 0;
#ifdef __SSE2__
  // The hardware prefetcher stops at each page's end, so several runs are copied side by side, and prefetched here.
  constexpr int kRuns = 4, kLine = 64, kStep = 2 * kLine, kAhead = 1024;
  const int64_t run_bytes = bytes / (kRuns * kStep) * kStep;
  for (int64_t offset = 0; offset < run_bytes; offset += kStep, done += kRuns * kStep)
    for (int64_t first = offset; first < kRuns * run_bytes; first += run_bytes) {
      for (int64_t at = first; at < first + kStep; at += kLine) __builtin_prefetch(source + at + kAhead, 0, 2);
      for (int64_t at = first; at < first + kStep; at += 16)
        _mm_stream_si128(reinterpret_cast<__m128i*>(target + at),
                         _mm_loadu_si128(reinterpret_cast<const __m128i*>(source + at)));
    }
  _mm_sfence();
#endif
  std::memcpy(target + done, source + done, bytes - done);
}

// A batch of copies, as many as the ring holds at once.
class RingBatch {
 public:
  // A piece is long enough to pay for its call to the driver, and short enough that the PCIe transfer starts soon.
  static constexpr int64_t kPieceBytes = 1 << 20;

  RingBatch(Queue& queue, const ops::FetchThroughRing& op) : queue_(queue), op_(op) {}

  void add(uint8_t* target, const uint8_t* source, int64_t bytes) {
    if (used_ + bytes > op_.ring_bytes) {
      send();
      queue_.synchronise();  // never rewrite what a copy may still be reading
    }
    pieces_.emplace_back(target, op_.ring + used_, source, bytes);
    used_ += whole_lines(bytes);
  }

  void send() {
    std::exception_ptr failure;
    std::once_flag first_failure;
    const auto fill = [&](int task) {
      Piece& piece = pieces_[task / kTasks];
      const int64_t share = whole_lines((piece.bytes + kTasks - 1) / kTasks), start = task % kTasks * share;
      if (start < piece.bytes)
        copy_past_caches(piece.staged + start, piece.source + start, std::min(share, piece.bytes - start));
      if (--piece.unfinished) return;
      try {
        queue_.select();
        queue_.enqueue_copy(piece.target, piece.staged, piece.bytes);
      } catch (...) {
        std::call_once(first_failure, [&] { failure = std::current_exception(); });
      }
    };
    queue_.host_threads.for_each(pieces_.size() * kTasks, fill, op_.threads);
    pieces_.clear();
    used_ = 0;
    if (failure) std::rethrow_exception(failure);
  }

 private:
  static constexpr int kTasks = 12;  // per piece

  struct Piece {
    Piece(uint8_t* target, uint8_t* staged, const uint8_t* source, int64_t bytes)
        : target(target), staged(staged), source(source), bytes(bytes) {}
    uint8_t *target, *staged;
    const uint8_t* source;
    int64_t bytes;
    std::atomic<int> unfinished{kTasks};
  };

  static int64_t whole_lines(int64_t bytes) { return (bytes + 63) / 64 * 64; }

  Queue& queue_;
  const ops::FetchThroughRing& op_;
  std::deque<Piece> pieces_;
  int64_t used_ = 0;
};

inline void fetch_through_ring(Queue& queue, const ops::FetchThroughRing& op) {
  queue.synchronise();  // the list of misses is complete, and nothing still reads the ring
  RingBatch batch(queue, op);
  const int32_t* words = op.misses.words;
  for (int miss = 0; miss < words[0]; ++miss) {
    for (const ops::Part& part : op.misses.parts) {
      const uint8_t* source = part.source + words[1 + 2 * miss] * part.source_stride;
      uint8_t* target = part.slab + words[2 + 2 * miss] * part.slot_stride;
      for (int64_t done = 0; done < part.nbytes; done += RingBatch::kPieceBytes)
        batch.add(target + done, source + done, std::min(RingBatch::kPieceBytes, part.nbytes - done));
    }
  }
  batch.send();
}

// Copies a job's misses into the staging buffer. Tasks are claimed in order, so the GPU reads the first pieces while
// later ones are still being copied. Once the last flag is set, the GPU may submit another job, so a task reads nothing
// after it sets its flag.
inline void stage_misses(Queue& queue, const ops::StageMisses& op) {
  const uint32_t job = op.bell[ops::kRung];
  queue.host_threads.for_each(op.misses.words[0] * pieces_per_miss(op.misses), [&](int index) {
    const StagedPiece piece = locate_piece(op.misses, index);
    copy_past_caches(op.staging.pieces + size_t(index) * ops::kStagingPiece, piece.source, piece.bytes);
    __atomic_store_n(op.staging.flags + index, job, __ATOMIC_RELEASE);
  });
}

}  // namespace strata
