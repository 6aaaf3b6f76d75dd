// A short causal convolution with no activation, whose taps may depend on the token.
//
// A task takes some channels of one token. The task of a sequence's first token also takes the others that read the
// history, so that it alone does and can then overwrite it.
#pragma once

#include "portable/arithmetic.h"
#include "portable/batch.h"

namespace strata {

constexpr int kShortConvChannels = 512;

constexpr int task_count(const ops::ShortConv& op) { return op.tokens * divide_up(op.width, kShortConvChannels); }

template <class Threads>
STRATA_DEVICE void perform(const ops::ShortConv& op, Threads threads, int task) {
  const int parts = divide_up(op.width, kShortConvChannels), row = task / parts, reach = op.taps - 1;
  const ops::Segment segment = segment_of(op.batch, row, op.tokens);
  const bool is_first = row == segment.first;
  if (row >= segment.last || (!is_first && row < segment.first + reach)) return;
  const int end = is_first ? lesser(row + reach, segment.last) : row + 1;
  const int first = task % parts * kShortConvChannels, last = lesser(first + kShortConvChannels, op.width);
  float* const history = state_of(op.history, op.batch, segment);

  for (int channel = first + threads.lane(); channel < last; channel += Threads::kLanes) {
    const auto input = [&](int at) {
      if (at >= segment.first) return op.source[size_t(at) * op.width + channel];
      return segment.position ? history[(at - segment.first + reach) * op.width + channel] : 0.0f;
    };
    for (int token = row; token < end; ++token) {
      float sum = input(token);
      for (int lag = 0; lag < op.taps; ++lag) {
        float weight = op.weights[lag * op.width + channel];
        if (op.dynamic) weight += op.dynamic[(size_t(token) * op.width + channel) / op.head_size * op.taps + lag];
        sum = multiply_add(weight, input(token - lag), sum);
      }
      op.out[size_t(token) * op.width + channel] = op.scale * sum;
    }
    for (int i = 0; is_first && i < reach; ++i) history[i * op.width + channel] = input(segment.last - reach + i);
  }
}

}  // namespace strata
