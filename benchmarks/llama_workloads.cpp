// Runs the workloads of strata_core/cli/workloads.py on llama.cpp 1.0, at the flags that suit it best: pinned
// loading, flash attention, whole prompts in one batch, and no share for the CPU.
//
// usage: llama_workloads MODEL resident|cached|mapped [OPENING DECODE_STEPS]
// `mapped` is `cached` from the file's mapping, for a model that does not fit in RAM.
// The model loads once. Each line of input, "CACHE_MIB WORKLOAD,...", is run from an empty cache and answered in JSON.
#include <algorithm>
#include <chrono>
#include <iostream>
#include <numeric>
#include <string>
#include <thread>
#include <vector>

#include "llama.h"

namespace {

constexpr int kWindowTokens = 512, kContext = 4096;

template <class Work>
double seconds(const Work& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

// Feeds the ids first, first + 1, ... and returns the greedy choice after them.
int feed(llama_context* context, int first, int count) {
  std::vector<llama_token> ids(count);
  std::iota(ids.begin(), ids.end(), first);
  if (llama_decode(context, llama_batch_get_one(ids.data(), count))) std::exit(1);
  const float* logits = llama_get_logits_ith(context, -1);
  const int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(llama_get_model(context)));
  int best = 0;
  float top = logits[0];
  for (int id = 1; id < vocabulary; ++id)
    if (logits[id] > top) top = logits[best = id];
  return best;
}

double first_token_seconds(llama_context* context, int first, int count, int stride) {
  double times[5];
  for (int request = 0; request < 5; ++request) {
    llama_memory_clear(llama_get_memory(context), false);
    times[request] = seconds([&] { feed(context, first + request * stride, count); });
  }
  std::sort(times, times + 5);
  return times[2];
}

void run(llama_context* context, const std::string& workloads, int opening, int decode_steps) {
  int token = feed(context, 0, opening);
  const auto report = [&](const char* name, const auto& measure) {
    if (workloads.find(name) != workloads.npos) std::cout << '"' << name << "\": " << measure() << ", ";
  };
  const auto decode = [&] {
    for (int step = 0; step < decode_steps; ++step) token = feed(context, token, 1);
  };
  const auto windows = [&] {
    for (int i = 0; i < kWindowTokens; i += 4) feed(context, opening + decode_steps + i, 4);
  };
  std::cout << '{';
  report("decode", [&] { return decode_steps / seconds(decode); });
  report("window4", [&] { return kWindowTokens / seconds(windows); });
  report("prompt158", [&] { return 1e3 * first_token_seconds(context, 2048, 158, 400); });
  report("prompt452", [&] { return 1e3 * first_token_seconds(context, 2048, 452, 398); });
  report("prompt4096", [&] { return 4096 / first_token_seconds(context, 4096, 4096, 0); });
  std::cout << "\"on_trace\": " << std::boolalpha << (token == opening + decode_steps) << '}' << std::endl;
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
    auto options = llama_context_default_params();
    options.moe_cache_size = cache_mib << 20;
    options.moe_cache_cpu_share = 0;
    options.n_ctx = options.n_batch = options.n_ubatch = kContext;
    options.n_outputs_max = 8;
    options.n_threads = options.n_threads_batch = std::thread::hardware_concurrency();
    options.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_ENABLED;
    llama_context* context = llama_init_from_model(model, options);
    if (!context) return 1;
    run(context, workloads, opening, decode_steps);
    llama_free(context);
    std::cout << "freed" << std::endl;
  }
  llama_model_free(model);
}
