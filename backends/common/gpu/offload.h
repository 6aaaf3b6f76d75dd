// The device side of CPU offload: kernels that submit a job to the CPU and wait for its results. host/doorbell.h is the
// host side.
#pragma once

#include "gpu/fetch.h"
#include "portable/staging.h"

namespace strata {

STRATA_DEVICE void copy_floats(float* target, const float* source, int count, int thread, int threads) {
  copy_strided(&as<Words<4>>(target), &as<Words<4>>(source), count / 4, thread, threads);
}

// Block 0 submits the job, so that the CPU starts no later than the PCIe transfer. The other blocks fetch the misses.
struct OffloadSubmitKernel {
  static constexpr int kMaxThreads = 256;
  ops::OffloadSubmit op;

  STRATA_DEVICE void operator()(Item item) const {
    item.await_previous_kernel();
    if (item.block_x() > 0) return fetch_misses(item, op.misses, item.block_x() - 1);
    const uint32_t rung = op.own_bell[ops::kRung] + 1;
    const bool offloads = op.job.summary[ops::kAmount];
    const int to_stage = op.posted_misses ? op.misses.words[0] : 0;
    if ((!offloads && !to_stage) || op.own_bell[ops::kTimedOut]) return;

    for (int word = item.thread(); op.posted_misses && word < 1 + 2 * to_stage; word += kMaxThreads)
      op.posted_misses[word] = op.misses.words[word];
    if (offloads) copy_floats(op.posted_inputs, op.inputs, op.input_floats, item.thread(), kMaxThreads);
    for (int pair = item.thread(); pair < op.pairs; pair += kMaxThreads) {
      op.posted.begun[pair] = op.job.begun[pair];
      op.posted.whole[pair] = op.job.whole[pair];
    }
    if (item.thread() < ops::kSummaryWords) op.posted.summary[item.thread()] = op.job.summary[item.thread()];
    if (item.thread() == 0) op.bell[ops::kJob] = op.job_number;
    item.barrier();
    if (item.thread() == 0) signal_host(op.bell + ops::kRung, op.own_bell[ops::kRung] = rung);
  }

  static void enqueue(Queue& queue, const ops::OffloadSubmit& op) {
    launch(queue, {1 + op.misses.blocks, 1, kMaxThreads}, OffloadSubmitKernel{op});
  }
};

// Copies staged misses into their slots. Blocks take the pieces round-robin, and each polls only its own piece's flag.
struct FetchStagedKernel {
  static constexpr int kMaxThreads = 256;
  ops::FetchStaged op;

  STRATA_DEVICE void await_piece(int index) const {
    if (op.own_bell[ops::kTimedOut]) return;
    const uint32_t job = op.own_bell[ops::kRung];
    for (int polls = 0; polls < op.timeout; ++polls) {
      if (watch_host(op.staging.flags + index) == job) return;
      if (polls == op.late_after) signal_host(op.bell + ops::kWasLate, 1);
    }
    op.bell[ops::kTimedOut] = op.own_bell[ops::kTimedOut] = 1;
  }

  STRATA_DEVICE void operator()(Item item) const {
    item.await_previous_kernel();
    const int pieces = op.misses.words[0] * pieces_per_miss(op.misses);
    for (int index = item.block_x(); index < pieces; index += op.misses.blocks) {
      const StagedPiece piece = locate_piece(op.misses, index);
      if (item.thread() == 0) await_piece(index);
      item.barrier();
      // A slot is a whole number of 16-byte words, so the last word may be copied whole.
      copy_strided(&as<Words<4>>(piece.target), &as<Words<4>>(op.staging.pieces + size_t(index) * ops::kStagingPiece),
                   divide_up(piece.bytes, 16), item.thread(), kMaxThreads);
    }
  }

  static void enqueue(Queue& queue, const ops::FetchStaged& op) {
    launch(queue, {op.misses.blocks, 1, kMaxThreads}, FetchStagedKernel{op});
  }
};

// Waits for the CPU's job, with a timeout, and copies its results to the device. A block takes one (token, expert)
// pair.
struct OffloadWaitKernel {
  static constexpr int kMaxThreads = 256;
  ops::OffloadWait op;

  STRATA_DEVICE void await_answer() const {
    if (op.own_bell[ops::kTimedOut]) return;
    const uint32_t rung = op.own_bell[ops::kRung];
    for (int polls = 0; polls < op.timeout; ++polls) {
      if (watch_host(op.bell + ops::kAnswered) == rung) return;
      if (op.fraction && polls == op.late_after) *op.fraction = 0, signal_host(op.bell + ops::kWasLate, 1);
    }
    op.bell[ops::kTimedOut] = op.own_bell[ops::kTimedOut] = 1;
  }

  STRATA_DEVICE void operator()(Item item) const {
    item.await_previous_kernel();
    const size_t pair = item.block_x();
    const bool is_whole = op.job.whole[pair] >= 0;
    if (op.job.begun[pair] < 0) return;
    if (op.bell && item.thread() == 0) await_answer();
    item.barrier();

    if (const size_t first = pair * op.own.hidden; is_whole)
      return copy_floats(op.own.outputs + first, op.posted.outputs + first, op.own.hidden, item.thread(), kMaxThreads);
    constexpr int kHalf = kMaxThreads / 2;  // half of the threads copy gate, and half copy up
    const int rows = op.own.width / ops::kCuts * op.job.summary[ops::kCutOff];
    const size_t first = (2 * pair + item.thread() / kHalf + 1) * op.own.width - rows;
    copy_floats(op.own.inner + first, op.posted.inner + first, rows, item.thread() % kHalf, kHalf);
  }

  static void enqueue(Queue& queue, const ops::OffloadWait& op) {
    launch(queue, {op.own.pairs, 1, kMaxThreads}, OffloadWaitKernel{op});
  }
};

}  // namespace strata
