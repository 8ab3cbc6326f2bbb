// A thread pool for cores that are shared with other processes.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

namespace tailrace {

// Each thread starts on a contiguous share of the pieces, so that it streams through memory, and
// then helps with the other shares. The caller waits for pieces, never for threads: one that is
// asleep or has lost its core holds up nothing but the pieces in its hands.
class Pool {
 public:
  explicit Pool(int threads);  // The caller counts as one.
  ~Pool();

  int threads() const { return static_cast<int>(shares_.size()); }

  // Calls `work(piece, thread)` once for each piece. `work` must not throw.
  //
  // A claim waits for the thread's stores, which takes long if another core has their lines. So if
  // pieces are small and of equal cost, let a thread claim up to `at_once` of them together.
  template <typename Work>
  void run(int64_t pieces, const Work& work, int at_once = 1) {
    if (pieces <= 1 || threads() == 1) {
      for (int64_t piece = 0; piece < pieces; ++piece) work(piece, 0);
      return;
    }
    share_out(pieces, at_once, &work, [](const void* erased, int64_t piece, int thread) {
      (*static_cast<const Work*>(erased))(piece, thread);
    });
  }

 private:
  using Invoke = void (*)(const void* work, int64_t piece, int thread);
  static constexpr int kApart = 128;  // Some processors fetch cache lines in pairs.

  // The next piece is in the low half and the end in the high half. One atomic addition both claims
  // pieces and shows that the claim is valid, however late the thread comes.
  struct alignas(kApart) Share {
    std::atomic<uint64_t> range{0};
  };

  // Where threads wait for a condition on atomics: spinning at first, then asleep.
  class Gate {
   public:
    template <typename Ready>
    void wait(const Ready& ready, bool yielding);
    void notify();

   private:
    std::atomic<int> sleepers_{0};
    std::mutex mutex_;
    std::condition_variable changed_;
  };

  void share_out(int64_t pieces, int at_once, const void* work, Invoke invoke);
  void take_pieces(int thread);
  void serve(int thread);
  void stop();

  std::vector<Share> shares_;
  std::vector<std::thread> workers_;
  alignas(kApart) std::atomic<uint64_t> generation_{0};
  std::atomic<bool> stopping_{false};
  std::atomic<int> at_once_{1};  // A late thread may see another job's, which does no harm.
  const void* work_ = nullptr;
  Invoke invoke_ = nullptr;
  alignas(kApart) std::atomic<int64_t> unfinished_{0};
  alignas(kApart) Gate started_;
  Gate finished_;
};

}  // namespace tailrace
