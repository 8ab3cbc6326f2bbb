// A block of keys and their values, as attention's products read it: in place, or from a copy.
#pragma once

#include "pages.h"

// The wider the vectors, the more keys it takes to repay what a tile spends once for each block.
constexpr int kKeyBlock = std::max(128, 16 * kLanes), kBlockPages = kKeyBlock / kPageSize;

// Some of a block's keys.
struct Keys {
  int begin, end;
};

template <typename T>
struct PagedBlock {
  using Element = T;
  static constexpr bool kPaged = true;

  T* pages[kBlockPages];  // Those that no query sees repeat one that some query does.
  int64_t dim;

  Page<T> page(size_t index) const { return {pages[index], dim}; }
  const T* key_lanes(size_t key) const {
    return pages[key / kPageSize] + key % kPageSize * kPerLane<T>;
  }
  const T* value_lanes(size_t key) const {
    return page(key / kPageSize).value_lanes(key % kPageSize);
  }
  int64_t value_step() const { return dim * kPerLane<T>; }
  static size_t value_offset(size_t column) { return column * kPerLane<T>; }
};

// A float32 copy, for many queries. Both products read it from end to end: keys a page at a time,
// and values in panels of as many columns.
struct WideBlock {
  using Element = float;
  static constexpr bool kPaged = false;

  // Copies the pages that hold `seen`.
  template <typename T>
  WideBlock(const PagedBlock<T>& block, Keys seen, float* room) : keys(room), dim(block.dim) {
    const auto copy = [](const T* from, float* to) {
      TAILRACE_UNROLL for (int part = 0; part < kPerLane<T>; ++part) {
        TAILRACE_UNROLL for (int i = 0; i < kPageSize; i += kLanes) {
          store(to + part * kPageSize + i, widen(from + i * kPerLane<T>, part));
        }
      }
    };
    for (int first = seen.begin / kPageSize * kPageSize; first < seen.end; first += kPageSize) {
      const T* from = block.key_lanes(first);
      float* to = key_lanes(first);
      for (int64_t i = 0; i < dim * kPageSize; i += kPerLane<T> * kPageSize) copy(from + i, to + i);
      for (int key = first; key < first + kPageSize; key += kPerLane<T>) {
        from = block.value_lanes(key), to = value_lanes(key);
        for (int64_t i = 0; i < dim; i += kPageSize) {
          copy(from + block.value_offset(i), to + value_offset(i));
        }
      }
    }
  }

  static int64_t size(int64_t dim) { return 2 * kKeyBlock * dim; }

  float* key_lanes(size_t key) const {
    return keys + key / kPageSize * kPageSize * dim + key % kPageSize;
  }
  float* value_lanes(size_t key) const { return keys + kKeyBlock * dim + key * kPageSize; }
  int64_t value_step() const { return kPageSize; }
  static size_t value_offset(size_t column) {
    return column / kPageSize * kPageSize * kKeyBlock + column % kPageSize;
  }

  float* const keys;
  const int64_t dim;
};

// Pages are scattered, so the processor cannot guess them. This fetches those of the next block, at
// an even pace, while the products work on the present one.
class Lookahead {
 public:
  Lookahead() = default;

  // `work` is the sum of what `advance` is going to be given.
  template <typename T>
  Lookahead(const PagedBlock<T>& block, int64_t page_bytes, int64_t work)
      : end_(page_bytes), pace_(ceil_div(page_bytes << kFractionBits, work)) {
    std::copy_n(block.pages, kBlockPages, pages_);
  }

  TAILRACE_INLINE void advance(int64_t work) {
    due_ += work * pace_;
    for (; offset_ < std::min(end_, due_ >> kFractionBits); offset_ += kCacheLine) {
      TAILRACE_UNROLL for (int page = 0; page < kBlockPages; ++page) {
        __builtin_prefetch(static_cast<const char*>(pages_[page]) + offset_);
      }
    }
  }

 private:
  static constexpr int kFractionBits = 20;
  const void* pages_[kBlockPages];
  int64_t offset_ = 0, end_ = 0, due_ = 0, pace_ = 0;
};
