// The gated delta rule (Gated DeltaNet) in recurrent form, for decode. The state stays in registers for all the tokens.
//
// A block takes a head of one sequence, so that it can also apply the output's RMSNorm and gate. Each element of the
// value has its own column of the state, [heads, values, keys] in memory, which four lanes share. Inputs are copied to
// shared memory a batch at a time, which leaves two reductions over those lanes as a token's only latency.
#pragma once

#include "gpu/activations.h"
#include "portable/delta_rule.h"

namespace strata {

// Eight lanes apply the RMSNorm and gate to one head's `values`, and store the output. The whole warp must call.
STRATA_DEVICE void gate_head(Item item, const ops::DeltaRule& op, int token, int head, const Quad* values,
                             const Quad* gates, const Quad* norm_weight, bool active) {
  constexpr int kBlocks = ops::kMaxDeltaSize / ops::kActivationBlock;
  const int lane = item.thread() % kQuadsInBlock, quads = op.size / 4;
  Quad gated[kBlocks];
  float squares = 0;
#pragma unroll
  for (int i = 0; i < kBlocks; ++i) {
    const int quad = lane + i * kQuadsInBlock;
    const bool exists = active && quad < quads;
    const Quad gate = exists ? gates[quad] : Quad{};
    gated[i] = exists ? norm_weight[quad] : Quad{};
    norm_first_pass(exists ? values[quad] : Quad{}, gated[i], squares);
#pragma unroll
    for (int j = 0; j < 4; ++j) gated[i].at[j] *= gate_of(op, gate.at[j]);
  }
  const float inverse = 1 / square_root(sum_lanes(item, squares, kQuadsInBlock) / float(op.size) + op.epsilon);
#pragma unroll
  for (int i = 0; i < kBlocks; ++i)
    if (i * kQuadsInBlock < quads)
      store_activations(item, op.out, token, head * quads + lane + i * kQuadsInBlock, scaled(inverse, gated[i]),
                        active);
}

struct DeltaRuleKernel {
  static constexpr int kLanes = 4, kMaxThreads = kLanes * ops::kMaxDeltaSize;
  static constexpr int kQuads = ops::kMaxDeltaSize / 4, kLaneQuads = kQuads / kLanes, kTokens = ops::kMaxGemvTokens;
  ops::DeltaRule op;

  struct Staged {
    Quad query[kQuads], key[kQuads], gates[kQuads];
    Quad value[kQuads];  // the output overwrites it
    float beta, decay;
  };
  struct Local {
    Staged tokens[kTokens];
    Quad norm_weight[kQuads];
  };

  STRATA_DEVICE void stage(Item item, Local& local, int head, int start, int count) const {
    for (int i = item.thread(); i < count * kQuads; i += item.threads()) {
      const int token = i / kQuads, quad = i % kQuads;
      if (4 * quad >= op.size) continue;
      const DeltaInputs inputs(op, start + token, head);
      Staged& staged = local.tokens[token];
      item.stage(staged.query + quad, inputs.query + 4 * quad);
      item.stage(staged.key + quad, inputs.key + 4 * quad);
      item.stage(staged.value + quad, inputs.value + 4 * quad);
      item.stage(staged.gates + quad, inputs.gates + 4 * quad);
    }
    if (const int token = item.thread(); token < count) {
      local.tokens[token].beta = beta_of(op, start + token, head);
      local.tokens[token].decay = exponential(log_decay_of(op, start + token, head));
    }
    item.await_staged();
  }

  STRATA_DEVICE float dot(Item item, const Quad (&state)[kLaneQuads], const Quad* vector) const {
    Quad sums{};
#pragma unroll
    for (int i = 0; i < kLaneQuads; ++i) {
      if (4 * i * kLanes >= op.size) continue;
      const Quad x = vector[item.thread() % kLanes + i * kLanes];
#pragma unroll
      for (int j = 0; j < 4; ++j) sums.at[j] = multiply_add(state[i].at[j], x.at[j], sums.at[j]);
    }
    return sum_lanes(item, (sums.at[0] + sums.at[1]) + (sums.at[2] + sums.at[3]), kLanes);
  }

  STRATA_DEVICE void operator()(Item item) const {
    const int head = item.block_x(), lane = item.thread() % kLanes, column = item.thread() / kLanes;
    const ops::Segment segment = segment_of(op.batch, item.block_y(), op.tokens);
    if (!starts_at(segment, item.block_y())) return item.await_previous_kernel();
    Quad* const stored =
        &as<Quad>(state_of(op.state, op.batch, segment) + size_t(head * op.size + column) * op.size) + lane;
    Local& local = as<Local>(item.local_memory());
    const float scale = 1 / square_root(float(op.size));

    // An earlier step wrote the state, so it can be loaded while the causal conv still runs.
    Quad state[kLaneQuads];
#pragma unroll
    for (int i = 0; i < kLaneQuads; ++i)
      state[i] = segment.position && 4 * i * kLanes < op.size ? stored[i * kLanes] : Quad{};
    if (4 * item.thread() < op.size) item.stage(local.norm_weight + item.thread(), op.norm_weight + 4 * item.thread());
    item.await_previous_kernel();

    for (int start = segment.first; start < segment.last; start += kTokens) {
      const int count = lesser(kTokens, segment.last - start);
      if (start > segment.first) item.barrier();
      stage(item, local, head, start, count);
      item.barrier();
      for (int t = 0; t < count; ++t) {
        Staged& token = local.tokens[t];
        float& value = token.value[column / 4].at[column % 4];
#pragma unroll
        for (Quad& quad : state) quad = scaled(token.decay, quad);
        const float change = token.beta * (value - dot(item, state, token.key));
#pragma unroll
        for (int i = 0; i < kLaneQuads; ++i)
          if (4 * i * kLanes < op.size) add_scaled(state[i], change, token.key[lane + i * kLanes]);
        const float out = scale * dot(item, state, token.query);
        item.subgroup_barrier();  // the other lanes have read the value: a shuffle orders no memory
        if (lane == 0) value = out;
      }
      item.barrier();
      if (const int t = item.thread() / kQuadsInBlock; item.thread() < round_up(count * kQuadsInBlock, kSubgroup))
        gate_head(item, op, start + t, head, local.tokens[t].value, local.tokens[t].gates, local.norm_weight,
                  t < count);
    }

#pragma unroll
    for (int i = 0; i < kLaneQuads; ++i)
      if (4 * i * kLanes < op.size) stored[i * kLanes] = state[i];
  }

  static void enqueue(Queue& queue, const ops::DeltaRule& op) {
    launch(queue, {op.heads, possible_starts(op.batch, op.tokens), kLanes * op.size, sizeof(Local)},
           DeltaRuleKernel{op});
  }
};

}  // namespace strata
