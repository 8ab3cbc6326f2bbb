// Attention of a few queries over one block of keys, and the merging of such parts.
//
// Blocks start at fixed positions and are merged in order. So in float32 a query's result is the
// same bit for bit, whether it is decoded or prefilled, and however the work is divided.
#pragma once

#include "exp.h"
#include "pages.h"
#include "tile.h"

constexpr int kKeyBlock = 128;
constexpr int kPrefetchPages = 2;
static_assert(kKeyBlock % kPanelWidth == 0 && kPanelWidth % kPageSize == 0);

// A part is one query's softmax over some of its keys, before the division. It is a row of floats:
// the highest score, the sum of the weights, and the weighted values in whole panels.
constexpr int kPartTop = 0, kPartSum = 1, kPartValues = kCacheLine / sizeof(float);

int64_t part_size(int64_t padded_dim) { return kPartValues + round_up(padded_dim, kPanelWidth); }

template <typename T>
struct KeyBlock {
  History<T> history;
  int64_t first;                  // Token.
  int64_t first_page, last_page;  // That the span sees: there may be no page number beyond them.

  const T* keys(int64_t page) const {
    return history.keys(std::clamp(page, first_page, last_page));
  }
};

// Some of a block's keys.
struct Keys {
  int begin, end;
};

// Scores whole panels, so those outside `keys` are of stale slots and may be anything.
template <typename T, int Rows>
TAILRACE_OUTLINE void score_keys(const KeyBlock<T>& block, const Input<T>* queries, Keys keys,
                                 float* scores) {
  constexpr int kPanelPages = kPanelWidth / kPageSize;
  const int64_t dim = block.history.padded_dim;
  for (int key = keys.begin - keys.begin % kPanelWidth; key < keys.end; key += kPanelWidth) {
    const int64_t page = (block.first + key) / kPageSize;
    const T *columns[kTileVectors], *upcoming[kPanelPages];
    for (int v = 0; v < kTileVectors; ++v) {
      columns[v] = block.keys(page + v * kLanes / kPageSize) + v * kLanes % kPageSize * kPerLane<T>;
    }
    for (int p = 0; p < kPanelPages; ++p) {
      upcoming[p] = block.keys(page + p + kPrefetchPages);
    }
    Tile<Rows> tile;
    clear(tile);
    for (int64_t k = 0; k < dim; k += kPerLane<T>) {
      // Pages are scattered, so the processor cannot guess them: fetch later keys, and these
      // values.
      TAILRACE_UNROLL for (int p = 0; p < kPanelPages; ++p) {
        __builtin_prefetch(upcoming[p] + k * kPageSize);
        __builtin_prefetch(columns[p * kPageSize / kLanes] + (dim + k) * kPageSize);
      }
      add_step(tile, queries + k, dim, columns, k * kPageSize);
    }
    store(scores + key, kKeyBlock, tile);
  }
}

template <typename In>
void weigh_scores(float* scores, Keys keys, In* weights, float* part) {
  while (keys.begin % kLanes != 0) scores[--keys.begin] = -kInfinity;
  while (keys.end % kLanes != 0) scores[keys.end++] = -kInfinity;
  Vec tops = splat(-kInfinity);
  for (int key = keys.begin; key < keys.end; key += kLanes) tops = larger(tops, load(scores + key));
  const float top = largest_lane(tops);
  Vec sums{};
  for (int key = keys.begin; key < keys.end; key += kLanes) {
    const Vec weight = exp_nonpositive(load(scores + key) - top);
    sums += weight;
    store(weights + key, weight);
  }
  part[kPartTop] = top;
  part[kPartSum] = sum_lanes(sums);
}

// `keys` are whole steps. Unless they are the block's first, `parts` hold sums to go on from.
template <typename T, int Rows>
TAILRACE_OUTLINE void sum_values(const KeyBlock<T>& block, const Input<T>* weights, Keys keys,
                                 float* parts) {
  const int64_t dim = block.history.padded_dim;
  for (int64_t column = 0; column < dim; column += kPanelWidth) {
    Tile<Rows> tile;
    clear(tile);
    if (keys.begin > 0) load(tile, parts + kPartValues + column, part_size(dim));
    for (int key = keys.begin - keys.begin % kPageSize; key < keys.end; key += kPageSize) {
      const T* values = block.history.values((block.first + key) / kPageSize);
      const T* columns[kTileVectors];
      for (int v = 0; v < kTileVectors; ++v) {
        columns[v] = values + std::min(column + v * kLanes, dim - kLanes) * kPerLane<T>;
      }
      const int slots = std::min(keys.end - key, kPageSize);
      for (int64_t slot = std::max(keys.begin - key, 0); slot < slots; slot += kPerLane<T>) {
        add_step(tile, weights + key + slot, kKeyBlock, columns, slot * dim);
      }
    }
    store(parts + kPartValues + column, part_size(dim), tile);
  }
}

template <typename T>
void add_values(const KeyBlock<T>& block, const Input<T>* weights, Keys keys, float* part) {
  float* sums = part + kPartValues;
  for (int key = keys.begin; key < keys.end; ++key) {
    const T* lanes = block.history.value_lanes(block.first + key);
    const Vec weight = splat(to_float(weights[key]));
    for (int64_t i = 0; i < block.history.padded_dim; i += kLanes) {
      const Vec value = widen(lanes + i * kPerLane<T>, key % kPerLane<T>);
      store(sums + i, mul_add(weight, value, load(sums + i)));
    }
  }
}

// Query `r` sees the keys `visible[r]`, which are never none. Both of their ends ascend.
template <typename T, int Rows = kTileRows>
void attend_tile(const KeyBlock<T>& block, const Input<T>* queries, int rows, const Keys* visible,
                 float* parts) {
  if constexpr (Rows > 1) {
    if (rows < Rows) return attend_tile<T, Rows - 1>(block, queries, rows, visible, parts);
  }
  const int64_t stride = part_size(block.history.padded_dim);
  alignas(kCacheLine) float scores[Rows * kKeyBlock];
  alignas(kCacheLine) Input<T> weights[Rows * kKeyBlock];
  score_keys<T, Rows>(block, queries, {visible[0].begin, visible[Rows - 1].end}, scores);
  for (int r = 0; r < Rows; ++r) {
    weigh_scores(scores + r * kKeyBlock, visible[r], weights + r * kKeyBlock, parts + r * stride);
  }
  // A weight of zero would not hide a NaN, so the tile takes only the values that all rows see.
  const int begin = round_up(visible[Rows - 1].begin, kPerLane<T>);
  const int end = std::max(begin, visible[0].end - visible[0].end % kPerLane<T>);
  for (int r = 0; r < Rows && begin > 0; ++r) {
    std::fill_n(parts + r * stride + kPartValues, stride - kPartValues, 0.0f);
    add_values(block, weights + r * kKeyBlock, {visible[r].begin, std::min(begin, visible[r].end)},
               parts + r * stride);
  }
  if (begin == 0 || begin < end) sum_values<T, Rows>(block, weights, {begin, end}, parts);
  for (int r = 0; r < Rows; ++r) {
    if (end >= visible[r].end) continue;
    add_values(block, weights + r * kKeyBlock, {end, visible[r].end}, parts + r * stride);
  }
}

void merge_part(float* total, const float* part, int64_t padded_dim) {
  const bool higher = part[kPartTop] > total[kPartTop];
  const float* high = higher ? part : total;
  const float* low = higher ? total : part;
  const Vec scale = exp_nonpositive(splat(low[kPartTop] - high[kPartTop]));
  for (int64_t i = kPartValues; i < kPartValues + padded_dim; i += kLanes) {
    store(total + i, mul_add(load(low + i), scale, load(high + i)));
  }
  total[kPartSum] = low[kPartSum] * scale[0] + high[kPartSum];
  total[kPartTop] = high[kPartTop];
}

// `sink` may be null.
void finish_part(float* out, const float* total, int64_t head_dim, const float* sink) {
  const float scale = 1 / (total[kPartSum] + (sink ? std::exp(*sink - total[kPartTop]) : 0));
  for (int64_t i = 0; i < head_dim; i += kLanes) {
    store_first(out + i, load(total + kPartValues + i) * scale, head_dim - i);
  }
}
