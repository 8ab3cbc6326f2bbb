#include "pool.h"

#include <algorithm>
#include <chrono>
#include <stdexcept>

namespace tailrace {
namespace {

// Long enough to bridge the gaps within a step, and short enough to sleep between steps.
constexpr std::chrono::microseconds kStayAwake{200};
constexpr int kSpinsPerRound = 256;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("yield");
#endif
}

int64_t next_of(uint64_t range) { return static_cast<uint32_t>(range); }
int64_t pieces_in(uint64_t range) { return static_cast<int64_t>(range >> 32) - next_of(range); }

}  // namespace

template <typename Ready>
void Pool::Gate::wait(const Ready& ready, bool yielding) {
  if (ready()) return;
  const auto bedtime = std::chrono::steady_clock::now() + kStayAwake;
  do {
    for (int spin = 0; spin < kSpinsPerRound; ++spin) {
      if (ready()) return;
      relax();
    }
    if (yielding) std::this_thread::yield();
  } while (std::chrono::steady_clock::now() < bedtime);

  std::unique_lock<std::mutex> lock(mutex_);
  ++sleepers_;
  changed_.wait(lock, ready);
  --sleepers_;
}

void Pool::Gate::notify() {
  if (sleepers_ == 0) return;
  // A sleeper holds the mutex from its last look at the condition until it can hear this.
  mutex_.lock();
  mutex_.unlock();
  changed_.notify_all();
}

Pool::Pool(int threads) : shares_(threads) {
  try {
    for (int thread = 1; thread < threads; ++thread) {
      workers_.emplace_back([this, thread] { serve(thread); });
    }
  } catch (...) {
    stop();
    throw;
  }
}

Pool::~Pool() { stop(); }

void Pool::stop() {
  stopping_ = true;
  ++generation_;
  started_.notify();
  for (std::thread& worker : workers_) worker.join();
}

void Pool::share_out(int64_t pieces, int at_once, const void* work, Invoke invoke) {
  if (pieces > INT32_MAX) throw std::invalid_argument("the operation is too large");
  work_ = work;
  invoke_ = invoke;
  at_once_.store(at_once, std::memory_order_relaxed);
  unfinished_.store(pieces, std::memory_order_relaxed);
  for (int thread = 0; thread < threads(); ++thread) {
    const uint64_t first = pieces * thread / threads(), end = pieces * (thread + 1) / threads();
    shares_[thread].range.store(end << 32 | first, std::memory_order_release);
  }
  ++generation_;
  started_.notify();
  take_pieces(0);
  // A yield can cost a whole time slice, which a worker can spare but the step cannot.
  finished_.wait([this] { return unfinished_ == 0; }, /*yielding=*/false);
}

void Pool::take_pieces(int thread) {
  int64_t done = 0;
  for (int step = 0; step < threads(); ++step) {
    std::atomic<uint64_t>& range = shares_[(thread + step) % threads()].range;
    for (int64_t left; (left = pieces_in(range.load(std::memory_order_relaxed))) > 0;) {
      const int64_t wanted =
          std::clamp<int64_t>(left / 2, 1, at_once_.load(std::memory_order_relaxed));
      const uint64_t claim = range.fetch_add(wanted, std::memory_order_acquire);
      // Only a claim makes `work_` safe to read: the job cannot end before it is counted.
      for (int64_t i = 0; i < std::min(wanted, pieces_in(claim)); ++i, ++done) {
        invoke_(work_, next_of(claim) + i, thread);
      }
    }
  }
  if (done > 0 && (unfinished_ -= done) == 0) finished_.notify();
}

void Pool::serve(int thread) {
  for (uint64_t seen = 0;;) {
    started_.wait([&] { return generation_ != seen; }, /*yielding=*/true);
    seen = generation_;
    if (stopping_) return;
    take_pieces(thread);
  }
}

}  // namespace tailrace
