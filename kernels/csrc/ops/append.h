// Appends a step's keys and values to the cache.
#pragma once

#include "pages.h"

// A head's rows lie too far apart for the processor to guess, and often in another core's cache.
constexpr int64_t kRowsAhead = 8;

// Rounds a head to whole numbers from -127 to 127, in place, and returns its scale. That is NaN
// unless every element is finite.
float round_to_bytes(float* head, int64_t dim) {
  constexpr float kLargest = 127, kRounder = 0x1.8p23f, kSmallestTop = 1e-20f;
  Vec tops = splat(kSmallestTop), zeros{};
  for (int64_t i = 0; i < dim; i += kLanes) {
    const Vec x = load(head + i);
    tops = larger(tops, larger(x, -x));
    zeros += x - x;
  }
  const float scale = largest_lane(tops) / kLargest + sum_lanes(zeros);
  for (int64_t i = 0; i < dim; i += kLanes) {
    store(head + i, scale > 0 ? load(head + i) / scale + kRounder - kRounder : Vec{});
  }
  return scale / kByteUnit;
}

TAILRACE_INLINE void store(Byte* to, Vec whole) {
  using Bytes = int8_t __attribute__((vector_size(kLanes)));
  const Bytes bytes = __builtin_convertvector(__builtin_convertvector(whole, Ints), Bytes);
  __builtin_memcpy(to, &bytes, sizeof bytes);
}

// Each element as a `T`, in the low bits of its lane.
template <typename T>
TAILRACE_INLINE Words narrowed(Vec x) {
  if constexpr (kScaled<T>) return (Words) __builtin_convertvector(x, Ints) & 0xFFu;
  return std::is_same_v<T, Bf16> ? round_to_bf16((Words)x) : (Words)x;
}

// `head` is room for one padded head.
template <typename T>
void append_key(const Page<T>& page, int slot, const float* key, int64_t width, float* head) {
  for (int64_t i = 0; i < page.dim; i += kLanes) store(head + i, load_first(key + i, width - i));
  if constexpr (kScaled<T>) {
    rotate_head(head, page.dim);
    page.scales()[slot] = round_to_bytes(head, page.dim);
  }
  T* const lanes = page.keys + slot * kPerLane<T>;
  for (int64_t i = 0; i < page.dim; i += kLanes) {
    T elements[kLanes];
    store(elements, load(head + i));
    TAILRACE_UNROLL for (int j = 0; j < kLanes; j += kPerLane<T>) {
      __builtin_memcpy(lanes + (i + j) * kPageSize, elements + j, sizeof(uint32_t));
    }
  }
}

template <typename T>
void append_value(const Page<T>& page, int slot, const float* value, int64_t width, float* head) {
  for (int64_t i = 0; i < page.dim; i += kLanes) store(head + i, load_first(value + i, width - i));
  if constexpr (kScaled<T>) page.scales()[kPageSize + slot] = round_to_bytes(head, page.dim);
  const int shift = 8 * sizeof(T) * (slot % kPerLane<T>);
  const uint32_t others = ~(~0u >> (32 - 8 * sizeof(T)) << shift);
  for (int64_t i = 0; i < page.dim; i += kLanes) {
    T* lanes = page.value_lanes(slot) + i * kPerLane<T>;
    const Words bits = (load<Words>(lanes) & others) | narrowed<T>(load(head + i)) << shift;
    __builtin_memcpy(lanes, &bits, sizeof bits);
  }
}

template <typename T>
void append(Context& context, const View& k, const View& v, const View& cache, const int64_t* plan,
            Reach reach) {
  struct Place {
    int64_t page;
    int slot;
  };
  std::vector<Place> places;
  places.reserve(k.rows);
  for (int64_t index = 0; index < plan[0]; ++index) {
    const Span& span = spans_of(plan)[index];
    check_pages(plan, span, reach, cache.rows);
    for (int64_t token = span.start; token < span.start + span.length; ++token) {
      places.push_back({plan[reach.table(span).offset + token / kPageSize],
                        static_cast<int>(token % kPageSize)});
    }
  }
  // Neighbouring tokens share lanes, so the work is divided by head and by page, never by token.
  constexpr int64_t kMinSharedHeads = 8, kRowsPerShare = 32, kMaxShares = 16;
  int64_t shares = 1;
  while (shares < kMaxShares && shares * kRowsPerShare < k.rows) shares *= 2;
  const int64_t dim = padded_dim_of<T>(cache);
  const int64_t grain = k.rows * k.heads < kMinSharedHeads ? k.heads : 1;
  float* heads = context.scratch.reserve<float>(context.pool.threads() * dim);
  context.pool.run(k.heads / grain * shares, [&](int64_t piece, int thread) {
    const int64_t first = piece / shares * grain;
    for (int64_t row = 0; row < k.rows; ++row) {
      const auto [number, slot] = places[row];
      if ((number ^ piece) & (shares - 1)) continue;
      for (int64_t head = first; head < first + grain; ++head) {
        const Page<T> page{cache.at<T>(number, head), dim};
        for (int64_t i = 0; i < k.width; i += kLanes) {
          __builtin_prefetch(k.at(row + kRowsAhead, head) + i);
          __builtin_prefetch(v.at(row + kRowsAhead, head) + i);
        }
        append_key(page, slot, k.at(row, head), k.width, heads + thread * dim);
        append_value(page, slot, v.at(row, head), v.width, heads + thread * dim);
      }
    }
  });
}
