// Runs the workloads of `strata bench` (strata_core/cli/workloads.py and real_use.py) on llama.cpp 1.0, at the flags
// that suit it best: pinned loading, flash attention, batches of 4,096 tokens, and no share for the CPU.
// LLAMA_ARG_UBATCH sets a smaller micro-batch, as it does for llama.cpp's own programs.
//
// usage: llama_workloads MODEL resident|cached|mapped [OPENING DECODE_STEPS]
// `mapped` is `cached` from the file's mapping, for a model that does not fit in RAM.
// The model loads once. Each line of input, "CACHE_MIB WORKLOAD,...", is run from an empty cache and answered in JSON
// once its VRAM is free again. The standard workloads run only if decode is among them.
// `far_decode` is that of long_context.py, after OPENING tokens, and `int8` among the names quantises the KV cache.
#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <iostream>
#include <set>
#include <sstream>
#include <string>
#include <thread>
#include <vector>

#include "llama.h"

namespace {

constexpr int kWindowTokens = 512, kBatch = 4096, kTraceSteps = 8192, kSequenceStride = 1000;

template <class Work>
double seconds(const Work& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

template <class Measure>
double median_of_five(const Measure& measure) {
  double values[5];
  for (int index = 0; index < 5; ++index) values[index] = measure(index);
  std::sort(values, values + 5);
  return values[2];
}

// One line of input, and its answer.
struct Job {
  llama_model* model;
  size_t cache_mib;
  std::set<std::string> workloads;
  std::ostringstream answer;

  bool wants(const std::string& name) const { return workloads.count(name); }
  void report(const std::string& name, double value) { answer << '"' << name << "\": " << value << ", "; }
};

// Holds `tokens` in all, and starts with an empty expert cache.
class Context {
 public:
  Context(const Job& job, int tokens, int sequences = 1)
      : vocabulary_(llama_vocab_n_tokens(llama_model_get_vocab(job.model))), lengths_(sequences) {
    auto options = llama_context_default_params();
    options.moe_cache_size = job.cache_mib << 20;
    options.moe_cache_cpu_share = 0;
    options.n_ctx = tokens;
    options.n_seq_max = sequences;
    const char* const ubatch = std::getenv("LLAMA_ARG_UBATCH");
    options.n_batch = kBatch;
    options.n_ubatch = ubatch ? std::stoi(ubatch) : kBatch;
    options.n_outputs_max = 8;
    options.n_threads = options.n_threads_batch = std::thread::hardware_concurrency();
    options.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_ENABLED;
    if (job.wants("int8")) options.type_k = options.type_v = GGML_TYPE_Q8_0;
    context_ = llama_init_from_model(job.model, options);
    if (!context_) std::exit(1);
    batch_ = llama_batch_ext_init(context_);
  }
  Context(const Context&) = delete;
  ~Context() {
    llama_batch_ext_free(batch_);
    llama_free(context_);
  }

  int length() const { return lengths_[0]; }

  void clear() {
    llama_memory_clear(llama_get_memory(context_), false);
    std::fill(lengths_.begin(), lengths_.end(), 0);
  }

  // Feeds the ids first, first + 1, ..., which wrap at `period`, and returns the greedy choice after them.
  int feed(int first, int count, int period, int sequence = 0) {
    int row = 0;
    for (int done = 0; done < count; done += kBatch) {
      for (int index = done; index < std::min(count, done + kBatch); ++index)
        row = add(sequence, (first + index) % period, index == count - 1);
      process();
    }
    return choose(row);
  }
  int feed(int first, int count) { return feed(first, count, vocabulary_); }

  // Feeds a sequence the trace's next ids.
  void follow(int count, int sequence = 0) { feed(next_id(sequence), count, kTraceSteps, sequence); }

  // Decodes the trace's next id of every sequence in one batch.
  void follow_all() {
    std::vector<int> rows;
    for (size_t sequence = 0; sequence < lengths_.size(); ++sequence)
      rows.push_back(add(sequence, next_id(sequence), true));
    process();
    for (int row : rows) choose(row);
  }

 private:
  int next_id(int sequence) const { return (lengths_[sequence] + sequence * kSequenceStride) % kTraceSteps; }

  int add(int sequence, llama_token id, bool has_logits) {
    const llama_pos position = lengths_[sequence]++;
    const int row = llama_batch_ext_add_token(batch_, sequence, id);
    if (row < 0) std::exit(1);
    llama_batch_ext_set_pos(batch_, row, &position);
    llama_batch_ext_set_output_logits(batch_, row, has_logits);
    return row;
  }

  void process() {
    if (llama_process(context_, LLAMA_PROCESS_TYPE_DECODE, batch_)) std::exit(1);
    llama_batch_ext_clear(batch_);
  }

  int choose(int row) {
    const float* logits = llama_get_logits_ith(context_, row);
    int best = 0;
    float top = logits[0];
    for (int id = 1; id < vocabulary_; ++id)
      if (logits[id] > top) top = logits[best = id];
    chosen_ = best;
    return best;
  }

  llama_context* context_;
  llama_batch_ext* batch_;
  const int vocabulary_;
  std::vector<int> lengths_;
  volatile int chosen_;  // keeps the compiler from dropping a choice that nothing uses
};

// Returns whether decoding stayed on the trace.
bool run_standard(Job& job, int opening, int decode_steps) {
  Context context(job, kBatch);
  int token = context.feed(0, opening);
  const auto decode = [&] {
    for (int step = 0; step < decode_steps; ++step) token = context.feed(token, 1);
  };
  const auto windows = [&] {
    for (int i = 0; i < kWindowTokens; i += 4) context.feed(opening + decode_steps + i, 4);
  };
  const auto first_token = [&](int first, int count, int stride) {
    return median_of_five([&](int request) {
      context.clear();
      return seconds([&] { context.feed(first + request * stride, count); });
    });
  };
  job.report("decode", decode_steps / seconds(decode));
  if (job.wants("window4")) job.report("window4", kWindowTokens / seconds(windows));
  if (job.wants("prompt158")) job.report("prompt158", 1e3 * first_token(2048, 158, 400));
  if (job.wants("prompt452")) job.report("prompt452", 1e3 * first_token(2048, 452, 398));
  if (job.wants("prompt4096")) job.report("prompt4096", 4096 / first_token(4096, 4096, 0));
  return token == opening + decode_steps;
}

// A stretch of the conversation, as in real_use.py.
struct Stage {
  const char* name;
  int start, tokens, steps, warm_up;
  bool is_turn;
};
constexpr int kAnswer = 8;
constexpr Stage kStages[] = {
    {"turn24", 1152, 24, 5, 640, true},        {"long_prompt", 1312, 32768 - 1312, 1, 0, false},
    {"deep_decode", 32832, 1, 256, 64, false}, {"deep_window4", 33088, 4, 64, 0, false},
    {"deep_turn24", 33344, 24, 5, 0, true},    {"deep_turn200", 33504, 200, 5, 0, true},
};

void run_conversation(Job& job) {
  int end = 0;
  for (const Stage& stage : kStages)
    if (job.wants(stage.name)) end = stage.start + stage.steps * (stage.tokens + (stage.is_turn ? kAnswer : 0));
  if (!end) return;
  Context context(job, std::max(end, kBatch));
  const auto time_steps = [&](int tokens, int steps) {
    return seconds([&] {
      for (int step = 0; step < steps; ++step) context.follow(tokens);
    });
  };
  for (const Stage& stage : kStages) {
    if (!job.wants(stage.name)) continue;
    if (const int missing = stage.start - stage.warm_up - context.length()) context.follow(missing);
    time_steps(1, stage.warm_up);
    const auto turn = [&](int) {
      const double time = time_steps(stage.tokens, 1);
      time_steps(1, kAnswer);
      return time;
    };
    job.report(stage.name, stage.is_turn ? 1e3 * median_of_five(turn)
                                         : stage.tokens * stage.steps / time_steps(stage.tokens, stage.steps));
  }
}

void run_sequences(Job& job, int sequences) {
  constexpr int kRoom = 1024, kPrompt = 256, kWarmUp = 32, kSteps = 96;
  const std::string name = "parallel" + std::to_string(sequences);
  if (!job.wants(name)) return;
  Context context(job, kRoom * sequences, sequences);
  const auto decode = [&](int steps) {
    for (int step = 0; step < steps; ++step) context.follow_all();
  };
  for (int sequence = 0; sequence < sequences; ++sequence) context.follow(kPrompt, sequence);
  decode(kWarmUp);
  job.report(name, kSteps * sequences / seconds([&] { decode(kSteps); }));
}

void run_far_decode(Job& job, int depth, int steps) {
  constexpr int kWarmUp = 16;
  Context context(job, depth + kWarmUp + steps);
  const auto decode = [&](int count) {
    for (int step = 0; step < count; ++step) context.follow(1);
  };
  job.report("prefill", depth / seconds([&] { context.follow(depth); }));
  decode(kWarmUp);
  job.report("decode", steps / seconds([&] { decode(steps); }));
}

}  // namespace

int main(int count, char** arguments) {
  if (count != 3 && count != 5) return 2;
  const std::string mode = arguments[2];
  const int opening = count > 3 ? std::stoi(arguments[3]) : 512,
            decode_steps = count > 3 ? std::stoi(arguments[4]) : 1024;
  llama_backend_init();
  llama_log_set(
      [](ggml_log_level level, const char* text, void*) { std::cerr << (level == GGML_LOG_LEVEL_ERROR ? text : ""); },
      nullptr);

  const llama_model_tensor_buft_override on_host[] = {{"_exps", ggml_backend_cpu_buffer_type()}, {nullptr, nullptr}};
  auto loading = llama_model_default_params();
  loading.n_gpu_layers = -1;
  loading.load_mode = mode == "cached" ? LLAMA_LOAD_MODE_NONE : LLAMA_LOAD_MODE_MMAP;
  if (mode != "resident") loading.tensor_buft_overrides = on_host;
  llama_model* model = llama_model_load_from_file(arguments[1], loading);
  if (!model) return 1;

  size_t cache_mib;
  for (std::string workloads; std::cin >> cache_mib >> workloads;) {
    Job job{model, cache_mib, {}, {}};
    std::istringstream names(workloads);
    for (std::string name; std::getline(names, name, ',');) job.workloads.insert(name);
    const char* on_trace = "null";
    if (job.wants("decode")) on_trace = run_standard(job, opening, decode_steps) ? "true" : "false";
    if (job.wants("far_decode")) run_far_decode(job, opening, decode_steps);
    run_conversation(job);
    for (int sequences : {4, 8}) run_sequences(job, sequences);
    std::cout << '{' << job.answer.str() << "\"on_trace\": " << on_trace << '}' << std::endl;
  }
  llama_model_free(model);
}
