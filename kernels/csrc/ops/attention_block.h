// The softmax of a few queries over one block of keys, and the merging of such parts.
//
// Blocks start at fixed positions and are merged in order. So a query's result is the
// same bit for bit, whether it is decoded or prefilled, and however the work is divided.
#pragma once

#include "attention_tile.h"
#include "reduce.h"

// A part is one query's softmax over some of its keys, before the division. It is a row of floats:
// the highest score, the sum of the weights, and the weighted values.
constexpr int kPartTop = 0, kPartSum = 1, kPartValues = kCacheLine / sizeof(float);

int64_t part_size(int64_t padded_dim) { return kPartValues + padded_dim; }

// 2^x from -1/2 to 1/2, highest power first. The error is under 2e-7, or 1e-4 for a result that is
// going to be rounded to bfloat16, which can move it by 4e-3.
template <typename Result>
constexpr float kPowerSeries[] = {0.00132647274f, 0.00967151297f, 0.0555073375f,
                                  0.240222421f,   0.693146978f,   1};
template <>
constexpr float kPowerSeries<Bf16>[] = {0.0550089512f, 0.24221101f, 0.69328293f, 1};

// e^x for x <= 0, with at most half the products of `exp_nonpositive`. The error is small beside
// the largest weight, which is all that a softmax can tell. The vectors advance together, because
// one alone would wait for each of its products.
template <typename Result = float, int Count>
TAILRACE_INLINE void exponentiate(Vec (&x)[Count]) {
  // Adding this leaves the nearest integer, with the exponent's bias, in the lowest bits.
  constexpr float kRounder = 0x1.8p23f + 127, kLog2E = 1.44269504f;
  constexpr auto& kPowerOfTwo = kPowerSeries<Result>;
  constexpr int kTerms = sizeof kPowerOfTwo / sizeof(float);
  // Below this, the power of two has the exponent of zero. Compilers clamp in one instruction only
  // if they cannot see the bound.
  static const volatile float kUnderflow = -88;
  const Vec lowest = splat(kUnderflow);
  Vec power[Count], series[Count];
  TAILRACE_UNROLL for (int i = 0; i < Count; ++i) {
    x[i] = larger(x[i], lowest);
    const Vec biased = mul_add(x[i], splat(kLog2E), splat(kRounder));
    x[i] = mul_add(x[i], splat(kLog2E), kRounder - biased);
    power[i] = (Vec)((Words)biased << 23);
    series[i] = splat(kPowerOfTwo[0]);
  }
  TAILRACE_UNROLL for (int term = 1; term < kTerms; ++term) {
    TAILRACE_UNROLL for (int i = 0; i < Count; ++i) {
      series[i] = mul_add(series[i], x[i], splat(kPowerOfTwo[term]));
    }
  }
  TAILRACE_UNROLL for (int i = 0; i < Count; ++i) x[i] = series[i] * power[i];
}

// The scales of an 8-bit block.
struct Scales {
  alignas(kCacheLine) float keys[kKeyBlock], values[kKeyBlock];

  void gather(const PagedBlock<Byte>& block) {
    for (int p = 0; p < kBlockPages; ++p) {
      const float* scales = block.page(p).scales();
      __builtin_memcpy(keys + p * kPageSize, scales, kPageSize * sizeof(float));
      __builtin_memcpy(values + p * kPageSize, scales + kPageSize, kPageSize * sizeof(float));
    }
  }
};

// Sets the scores outside `visible` to minus infinity, in the vectors from `begin` to `end`.
TAILRACE_INLINE void hide_scores(float* row, Keys visible, int begin, int end) {
  for (int key = begin; key < end; key += kLanes) {
    const Ints keys = kLaneNumbers + key;
    const Vec shown = keys >= visible.begin ? load(row + key) : splat(-kInfinity);
    store(row + key, keys < visible.end ? shown : splat(-kInfinity));
  }
}

// Turns the queries' scores into weights. `scales` is read only if the keys are `kScaled`.
template <int Rows, typename T>
TAILRACE_OUTLINE void weigh_scores(float* scores, const Keys* visible, const Scales* scales,
                                   Factor<T>* weights, float* parts, int64_t stride) {
  constexpr int kCount = 8, kWidth = kCount * kLanes;
  const int begin = visible[0].begin / kWidth * kWidth,
            end = round_up(visible[Rows - 1].end, kWidth);
  const bool hides = visible[Rows - 1].begin > begin || visible[0].end < end;
  Vec tops[Rows], sums[Rows];
  for (int r = 0; r < Rows; ++r) {
    float* row = scores + r * kKeyBlock;
    for (int key = begin; kScaled<T> && key < end; key += kLanes) {
      store(row + key, load(row + key) * load(scales->keys + key));
    }
    if (hides) hide_scores(row, visible[r], begin, end);
    Vec top = splat(-kInfinity);
    for (int key = begin; key < end; key += kWidth) {
      Vec x[kCount / 2];
      TAILRACE_UNROLL for (int i = 0; i < kCount / 2; ++i) {
        x[i] = larger(load(row + key + 2 * i * kLanes), load(row + key + (2 * i + 1) * kLanes));
      }
      top = larger(top, larger(larger(x[0], x[1]), larger(x[2], x[3])));
    }
    tops[r] = top;
  }
  reduce_each(tops, parts + kPartTop, stride, Largest{});
  for (int r = 0; r < Rows; ++r) {
    const Vec top = splat(parts[r * stride + kPartTop]);
    Vec sum{};
    for (int key = begin; key < end; key += kWidth) {
      Vec x[kCount];
      TAILRACE_UNROLL for (int i = 0; i < kCount; ++i) {
        x[i] = load(scores + r * kKeyBlock + key + i * kLanes) - top;
      }
      exponentiate<Factor<T>>(x);
      sum += ((x[0] + x[1]) + (x[2] + x[3])) + ((x[4] + x[5]) + (x[6] + x[7]));
      TAILRACE_UNROLL for (int i = 0; i < kCount; ++i) {
        if constexpr (kScaled<T>) x[i] *= load(scales->values + key + i * kLanes);
        store(weights + r * kKeyBlock + key + i * kLanes, x[i]);
      }
    }
    sums[r] = sum;
  }
  reduce_each(sums, parts + kPartSum, stride, Sum{});
}

// Calls `visit` with `rows` as a constant.
template <int Rows = kQueryRows, typename Visit>
TAILRACE_INLINE void with_query_rows(int rows, const Visit& visit) {
  if constexpr (Rows > 1) {
    if (rows < Rows) return with_query_rows<Rows - 1>(rows, visit);
  }
  visit(std::integral_constant<int, Rows>{});
}

// Query `r` sees the keys `visible[r]`, which are never none. Both of their ends ascend.
template <typename Stored, typename Block, typename T = typename Block::Element>
void attend_tile(const Block& block, const Scales* scales, const Factor<T>* queries, int rows,
                 const Keys* visible, float* parts, Lookahead& lookahead) {
  const int64_t stride = part_size(block.dim);
  alignas(kCacheLine) float scores[kQueryRows * kKeyBlock];
  alignas(kCacheLine) Factor<T> weights[kQueryRows * kKeyBlock];
  with_query_rows(rows, [&](auto height) {
    score_keys<height>(block, queries, {visible[0].begin, visible[rows - 1].end}, scores,
                       lookahead);
    weigh_scores<height, Stored>(scores, visible, scales, weights, parts, stride);
  });
  // A weight of zero would not hide a NaN, so the tile takes only the values that all rows see.
  float* sums = parts + kPartValues;
  const int begin = round_up(visible[rows - 1].begin, kPerLane<T>);
  const int end = std::max(begin, visible[0].end - visible[0].end % kPerLane<T>);
  for (int r = 0; r < rows && begin > 0; ++r) {
    std::fill_n(sums + r * stride, block.dim, 0.0f);
    add_values(block, weights + r * kKeyBlock, {visible[r].begin, std::min(begin, visible[r].end)},
               sums + r * stride);
  }
  with_query_rows(rows, [&](auto height) {
    sum_values<height, vectors_for(height)>(block, weights, {begin, end}, sums, stride, lookahead);
  });
  for (int r = 0; r < rows; ++r) {
    if (end >= visible[r].end) continue;
    add_values(block, weights + r * kKeyBlock, {end, visible[r].end}, sums + r * stride);
  }
}

// The parts of no keys.
void clear_parts(float* parts, int64_t count, int64_t padded_dim) {
  std::fill_n(parts, count * part_size(padded_dim), 0.0f);
  for (int64_t i = 0; i < count; ++i) parts[i * part_size(padded_dim) + kPartTop] = -kInfinity;
}

// Of at most `kQueryRows` queries.
void merge_parts(float* totals, const float* parts, int rows, int64_t padded_dim) {
  const int64_t stride = part_size(padded_dim);
  Vec scales[ceil_div(2 * kQueryRows, kLanes)] = {};
  float* pairs = reinterpret_cast<float*>(scales);
  for (int r = 0; r < rows; ++r) {
    const float earlier = totals[r * stride + kPartTop], later = parts[r * stride + kPartTop];
    const float top = totals[r * stride + kPartTop] = larger(earlier, later);
    pairs[2 * r] = earlier - top;
    pairs[2 * r + 1] = later - top;
  }
  exponentiate(scales);
  for (int r = 0; r < rows; ++r, totals += stride, parts += stride) {
    const float earlier = pairs[2 * r], later = pairs[2 * r + 1];
    for (int64_t first = kPartValues; first < stride; first += kPageSize) {
      TAILRACE_UNROLL for (int lane = 0; lane < kPageSize; lane += kLanes) {
        const int64_t i = first + lane;
        store(totals + i, mul_add(load(parts + i), splat(later), load(totals + i) * earlier));
      }
    }
    totals[kPartSum] = totals[kPartSum] * earlier + parts[kPartSum] * later;
  }
}

// `sink` may be null.
void finish_part(float* out, const float* total, int64_t head_dim, const float* sink) {
  const float scale = 1 / (total[kPartSum] + (sink ? std::exp(*sink - total[kPartTop]) : 0));
  for (int64_t i = 0; i < head_dim; i += kLanes) {
    store_first(out + i, load(total + kPartValues + i) * scale, head_dim - i);
  }
}
