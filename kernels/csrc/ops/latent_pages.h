// A cache of latent attention, which is `[pages][entries][width]`, and what a step appends to it.
#pragma once

#include "pages.h"

// An entry stands for `stride` tokens, and lies in the page of the last of them.
template <typename T>
struct LatentCache {
  View data;
  int64_t window, stride;

  Reach reach() const { return {window, false}; }

  // A token sees the entries from `first` up to `end`.
  int64_t first(int64_t position) const { return reach().first_key(position); }
  int64_t end(int64_t position) const { return (position + 1) / stride; }

  T* entry(const int64_t* plan, const Span& span, int64_t number) const {
    const int64_t last = (number + 1) * stride - 1;
    return data.at<T>(plan[reach().table(span).offset + last / kPageSize],
                      last % kPageSize / stride);
  }

  void check(const int64_t* plan) const {
    for (int64_t i = 0; i < plan[0]; ++i) check_pages(plan, spans_of(plan)[i], reach(), data.rows);
  }
};

template <typename T>
void narrow_row(T* to, const float* from, int64_t width) {
  int64_t i = 0;
  for (; i + kLanes <= width; i += kLanes) store(to + i, load(from + i));
  for (; i < width; ++i) store(to + i, from[i]);
}

// The row as float32, for which it may take `room`.
inline const float* wide_row(const float* row, int64_t, float*) { return row; }

inline const float* wide_row(const Bf16* row, int64_t width, float* room) {
  int64_t i = 0;
  for (; i + kLanes <= width; i += kLanes) {
    store(room + i, (Vec)(__builtin_convertvector(load<Halves>(row + i), Words) << 16));
  }
  for (; i < width; ++i) room[i] = to_float(row[i]);
  return room;
}

// `rope` may be left out.
template <typename T>
void append_latent(Context& context, const View& latent, const View& rope, const int64_t* plan,
                   const LatentCache<T>& cache) {
  cache.check(plan);
  std::vector<std::pair<int64_t, T*>> writes;
  int64_t row = 0;
  for (const Span* span = spans_of(plan); span < spans_of(plan) + plan[0]; row += span++->length) {
    const int64_t end = (span->start + span->length) / cache.stride;
    for (int64_t entry = span->start / cache.stride; entry < end; ++entry) {
      const int64_t last = (entry + 1) * cache.stride - 1;
      writes.emplace_back(row + last - span->start, cache.entry(plan, *span, entry));
    }
  }
  context.for_rows(writes.size(), cache.data.width, [&](int64_t index) {
    const auto [from, to] = writes[index];
    narrow_row(to, latent.at(from), latent.width);
    narrow_row(to + latent.width, rope.at(from), rope.width);
  });
}
