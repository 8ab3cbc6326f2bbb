// Attention's two products, of a few queries with one block of keys and with its values.
//
// Each sum is taken in order and touches no other, so it is the same in a tile of any shape.
#pragma once

#include "key_block.h"

constexpr int kQueryRows = 6;

#if defined(__aarch64__)
constexpr int kTallTileVectors = 4;
#else
constexpr int kTallTileVectors = kLanes == 16 ? 4 : 2;  // AVX-512 has twice the registers too.
#endif

// The fewer its rows, the wider a tile must be to keep the multipliers busy.
constexpr int vectors_for(int rows) {
  return rows == 1 ? std::min(8, 64 / kLanes) : rows <= 3 ? 4 : kTallTileVectors;
}

// The type of queries and weights, when the keys and values are `T`.
template <typename T>
using Factor = std::conditional_t<kScaled<T>, float, Input<T>>;

// Adds one step. The lanes of vector `v` are at `right(v)`.
template <typename T, int Rows, int Vectors, typename Right>
TAILRACE_INLINE void add_lanes(Vec (&sums)[Rows][Vectors], const Factor<T>* left, int64_t stride,
                               const Right& right) {
#if defined(TAILRACE_HAS_DOT_PAIRS)
  if constexpr (std::is_same_v<T, Bf16>) {
    TAILRACE_UNROLL for (int r = 0; r < Rows; ++r) {
      const Words factors = splat_word(load<uint32_t>(left + r * stride));
      TAILRACE_UNROLL for (int v = 0; v < Vectors; ++v) {
        sums[r][v] = dot_pairs(factors, load<Words>(right(v)), sums[r][v]);
      }
    }
    return;
  }
#endif
  constexpr int kAtOnce = std::min(Vectors, kTallTileVectors);
  TAILRACE_UNROLL for (int part = 0; part < kPerLane<T>; ++part) {
    TAILRACE_UNROLL for (int first = 0; first < Vectors; first += kAtOnce) {
      // Makes the compiler read operands again, where it would keep them and spill the sums.
      if constexpr (Rows > 2) __asm__("" ::: "memory");
      TAILRACE_UNROLL for (int r = 0; r < Rows; ++r) {
        const Vec factor = splat(to_float(left[r * stride + part]));
        TAILRACE_UNROLL for (int v = first; v < first + kAtOnce; ++v) {
          sums[r][v] = mul_add(factor, widen(right(v), part), sums[r][v]);
        }
      }
    }
  }
}

template <int Rows, int Vectors, typename Each>
TAILRACE_INLINE void for_each_sum(Vec (&sums)[Rows][Vectors], const Each& each) {
  TAILRACE_UNROLL for (int r = 0; r < Rows; ++r) {
    TAILRACE_UNROLL for (int v = 0; v < Vectors; ++v) each(sums[r][v], r, v * kLanes);
  }
}

// Scores whole tiles, so those outside `keys` are of stale slots and may be anything.
template <int Rows, typename Block, typename T = typename Block::Element>
TAILRACE_OUTLINE void score_keys(const Block& block, const Factor<T>* queries, Keys keys,
                                 float* scores, Lookahead& lookahead) {
  constexpr int kVectors = vectors_for(Rows), kWidth = kVectors * kLanes;
  const int64_t dim = block.dim, stretch = Block::kPaged ? kPageSize : dim;
  for (size_t key = keys.begin / kWidth * kWidth; key < size_t(keys.end); key += kWidth) {
    const T* pages[ceil_div(kWidth, kPageSize)];
    TAILRACE_UNROLL for (int p = 0; p * kPageSize < kWidth; ++p) {
      pages[p] = block.key_lanes(key + p * kPageSize);
    }
    Vec sums[Rows][kVectors];
    for_each_sum(sums, [](Vec& sum, int, int) { sum = Vec{}; });
    for (int64_t k = 0; k < dim;) {
      lookahead.advance(kWidth * stretch);
      for (const int64_t end = k + stretch; k < end; k += kPerLane<T>) {
        add_lanes<T>(sums, queries + k, dim, [&](int v) {
          const int slot = v * kLanes % kPageSize;
          return pages[v * kLanes / kPageSize] + k * kPageSize + slot * kPerLane<T>;
        });
      }
    }
    float* out = scores + key;
    for_each_sum(sums, [&](Vec& sum, int r, int i) { store(out + r * kKeyBlock + i, sum); });
  }
}

// `keys` are whole steps. Unless they are the block's first, `out` holds sums to go on from.
template <int Rows, int Vectors, typename Block, typename T = typename Block::Element>
TAILRACE_OUTLINE void sum_values(const Block& block, const Factor<T>* weights, Keys keys,
                                 float* out, int64_t stride, Lookahead& lookahead,
                                 int64_t column = 0) {
  constexpr int kWidth = Vectors * kLanes;
  constexpr size_t kStretch = Block::kPaged ? kPageSize : kKeyBlock;
  const int64_t dim = block.dim, step = block.value_step();
  for (; column + kWidth <= dim; column += kWidth) {
    Vec sums[Rows][Vectors];
    for_each_sum(sums, [&](Vec& sum, int r, int i) {
      sum = keys.begin > 0 ? load(out + r * stride + column + i) : Vec{};
    });
    for (size_t key = keys.begin; key < size_t(keys.end);) {
      const size_t end = std::min<size_t>(keys.end, (key / kStretch + 1) * kStretch);
      lookahead.advance(kWidth * (end - key));
      const T* lanes = block.value_lanes(key) + Block::value_offset(column);
      for (; key < end; key += kPerLane<T>, lanes += step) {
        add_lanes<T>(sums, weights + key, kKeyBlock,
                     [&](int v) { return lanes + Block::value_offset(v * kLanes); });
      }
    }
    for_each_sum(sums, [&](Vec& sum, int r, int i) { store(out + r * stride + column + i, sum); });
  }
  if constexpr (kWidth > kPageSize) {
    if (column == dim) return;
    sum_values<Rows, kPageSize / kLanes>(block, weights, keys, out, stride, lookahead, column);
  }
}

// Adds values to one query's sums. Whole steps are summed as a tile sums them, which for pairs of
// bfloat16 is not one key after the other.
template <typename Block, typename T = typename Block::Element>
void add_values(const Block& block, const Factor<T>* weights, Keys keys, float* out) {
  for (int key = keys.begin; key < keys.end;) {
    const T* row = block.value_lanes(key);
    const int part = key % kPerLane<T>;
    const bool whole = part == 0 && key + kPerLane<T> <= keys.end;
    for (int64_t i = 0; i < block.dim; i += kLanes) {
      const T* lanes = row + Block::value_offset(i);
      Vec sum[1][1] = {{load(out + i)}};
      if (whole) {
        add_lanes<T>(sum, weights + key, 0, [lanes](int) { return lanes; });
      } else {
        sum[0][0] = mul_add(splat(to_float(weights[key])), widen(lanes, part), sum[0][0]);
      }
      store(out + i, sum[0][0]);
    }
    key += whole ? kPerLane<T> : 1;
  }
}
