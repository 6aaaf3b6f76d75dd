// A thread pool for work that comes in bursts of microseconds. Workers spin between tasks, and sleep when left idle.
#pragma once

#include <unistd.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

namespace strata {

constexpr std::chrono::milliseconds kSpinTime{2};  // longer than the host's gap between two tokens

inline void spin_pause(uint32_t spins) {
  if (spins % 256 == 255) std::this_thread::yield();
#if defined(__x86_64__)
  __builtin_ia32_pause();
#endif
}

class ThreadPool {
 public:
  explicit ThreadPool(int threads) : size_(threads) {}

  ~ThreadPool() {
    if (is_forked()) {
      state_.release();  // waiting for threads that exist only in the parent would never end
      return;
    }
    stopping_ = true;
    wake_workers();
    for (std::thread& worker : state_->workers) worker.join();
  }

  int size() const { return size_; }

  // Calls task(i) for each i in [0, count), on this thread and the workers, and returns when all are done. It waits for
  // tasks, never for threads, so a descheduled worker delays nothing. With `most_threads`, the other workers stay idle
  // and leave their cores to another pool.
  template <class Task>
  void for_each(int count, const Task& task, int most_threads = 0) {
    if (count <= 1 || size_ == 1 || most_threads == 1) {
      for (int i = 0; i < count; ++i) task(i);
      return;
    }
    start_workers();
    task_ = &task;
    call_ = [](const void* erased, int i) { (*static_cast<const Task*>(erased))(i); };
    count_ = count;
    wanted_.store(most_threads ? most_threads : size_, std::memory_order_relaxed);
    unfinished_.store(count, std::memory_order_relaxed);
    unclaimed_ = count;
    wake_workers();
    work();
    for (uint32_t spins = 0; unfinished_.load(std::memory_order_acquire) > 0; ++spins) spin_pause(spins);
  }

 private:
  bool is_forked() const { return getpid() != process_; }

  // If the system allows no more threads, the existing ones do all the tasks: the doorbell's thread cannot handle an
  // exception.
  void start_workers() {
    try {
      for (; unstarted_ > 0 && !is_forked(); --unstarted_)
        state_->workers.emplace_back([this, number = size_ - unstarted_] { serve(number); });
    } catch (const std::system_error&) {
      unstarted_ = 0;
    }
  }

  void wake_workers() {
    if ((sleepers_ == 0 && !stopping_) || is_forked()) return;
    const std::lock_guard<std::mutex> lock(state_->mutex);
    state_->wake.notify_all();
  }

  // A successful claim keeps for_each from returning, which is what makes it safe to read the task after it.
  void work() {
    int done = 0;
    for (int left; (left = unclaimed_.fetch_sub(1, std::memory_order_acquire)) > 0; ++done) call_(task_, count_ - left);
    if (done) unfinished_.fetch_sub(done, std::memory_order_release);
  }

  // The caller of for_each is thread 0.
  void serve(int number) {
    const auto called = [&] { return (unclaimed_ > 0 && number < wanted_) || stopping_; };
    while (!stopping_) {
      const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
      for (uint32_t spins = 1; !called(); ++spins) {
        spin_pause(spins);
        if (spins % 256 || std::chrono::steady_clock::now() < deadline) continue;
        std::unique_lock<std::mutex> lock(state_->mutex);
        ++sleepers_;
        state_->wake.wait(lock, called);
        --sleepers_;
        break;
      }
      work();
    }
  }

  struct State {
    std::vector<std::thread> workers;
    std::mutex mutex;
    std::condition_variable wake;
  };

  const int size_;
  int unstarted_ = size_ - 1;
  const pid_t process_ = getpid();
  std::unique_ptr<State> state_ = std::make_unique<State>();
  std::atomic<int> sleepers_{0};
  std::atomic<bool> stopping_{false};

  alignas(64) std::atomic<int> unclaimed_{0};
  std::atomic<int> wanted_{0};
  const void* task_ = nullptr;
  void (*call_)(const void*, int) = nullptr;
  int count_ = 0;
  alignas(64) std::atomic<int> unfinished_{0};
};

}  // namespace strata
