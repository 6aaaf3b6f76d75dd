// The host's side of the CPU's share: a thread that runs one of its recorded steps whenever a device rings.
// It touches neither Python nor the device's driver, so nothing that happens to those can hold it up.
#pragma once

#include <deque>
#include <thread>

#include "host/command_list.h"

namespace strata {

class Doorbell {
 public:
  // `bell` holds the words of ops::Bell, and `summary` those of the posted ops::OffloadJob.
  Doorbell(uint32_t* bell, const int32_t* summary) : bell_(bell), summary_(summary) {}
  ~Doorbell() { stop(); }

  // A job stages the posted misses, if it has a step for that, and computes the posted experts. Returns its number.
  // It may be added only while nothing can ring.
  int add(CommandList& compute, CommandList* stage) {
    jobs_.push_back({&compute, stage});
    return static_cast<int>(jobs_.size()) - 1;
  }

  // The thread watches the bell from here until a moment after `rest`, and otherwise sleeps.
  void attend() {
    set(State::kAttending);
    if (!server_->thread.joinable()) server_->thread = std::thread([this] { serve(); });
  }
  void rest() { set(State::kResting); }

  // The host can set an errand too, between `attend` and `rest`.
  void start(int job) { host_job_ = job; }
  void finish() const {
    for (uint32_t spins = 0; host_job_ != kNone; ++spins) spin_pause(spins);
  }

  // Experts computed, and the seconds from the last look that found no errand to the answer, since the last call.
  // So a thread that had lost its core is charged for the time in which it did not look.
  std::pair<double, double> take_totals() {
    return {double(amount_.exchange(0)) / ops::kShareOne, nanoseconds_.exchange(0) * 1e-9};
  }

  // Waits for any errand that has begun. `attend` starts another thread.
  void stop() {
    if (getpid() != process_) server_.release();  // the thread exists only in the parent
    if (!server_) return;
    set(State::kStopping);
    if (server_->thread.joinable()) server_->thread.join();
    host_job_ = kNone;
  }

 private:
  using Clock = std::chrono::steady_clock;
  enum class State { kResting, kAttending, kStopping };
  static constexpr int kNone = -1;

  void set(State state) {
    const std::lock_guard<std::mutex> lock(server_->mutex);
    state_ = state;
    server_->wake.notify_one();
  }

  // The device does not wait for a job that only stages, so the amount is read first, while it is still this job's.
  void run(int job, Clock::time_point since) {
    const auto [compute, stage] = jobs_[job];
    const int amount = summary_[ops::kAmount];
    if (stage) {
      stage->run();
      since = Clock::now();
      if (!amount) return;
    }
    compute->run();
    amount_ += amount;
    nanoseconds_ += std::chrono::nanoseconds(Clock::now() - since).count();
  }

  void serve() {
    Clock::time_point polled = Clock::now(), needed = polled;
    for (uint32_t spins = 0; state_ != State::kStopping; ++spins, polled = Clock::now()) {
      spin_pause(spins);
      if (state_ == State::kAttending) needed = polled;
      if (polled - needed > kSpinTime) {
        std::unique_lock<std::mutex> lock(server_->mutex);
        server_->wake.wait(lock, [this] { return state_ != State::kResting; });
      } else if (host_job_ != kNone) {
        run(host_job_, polled);
        host_job_ = kNone;
      } else if (const uint32_t rung = __atomic_load_n(bell_ + ops::kRung, __ATOMIC_ACQUIRE);
                 rung != bell_[ops::kAnswered]) {
        run(bell_[ops::kJob], polled);
        __atomic_store_n(bell_ + ops::kAnswered, rung, __ATOMIC_RELEASE);
      }
    }
  }

  struct Server {
    std::thread thread;
    std::mutex mutex;
    std::condition_variable wake;
  };

  uint32_t* const bell_;
  const int32_t* const summary_;
  const pid_t process_ = getpid();
  std::unique_ptr<Server> server_ = std::make_unique<Server>();
  std::deque<std::pair<CommandList*, CommandList*>> jobs_;
  std::atomic<State> state_{State::kResting};
  std::atomic<int> host_job_{kNone};
  std::atomic<int64_t> amount_{0}, nanoseconds_{0};
};

}  // namespace strata
