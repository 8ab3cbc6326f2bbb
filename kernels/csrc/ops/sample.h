// Keyed sampling, as reference/sampling.py defines it, without sorting.
//
// Top-p needs no cutoff. If the winner among a superset of the nucleus lies in the nucleus, it is
// the winner there too. If not, nothing as unlikely lies in it either, and the race is run again
// among the rest. Each round discards half of the mass on average.
#pragma once

#include "exp.h"

constexpr int64_t kNoToken = -1;
constexpr int64_t kScanBlock = 128;  // Tokens between two looks across a vector's lanes.

// A row's scaled logits and their exponentials, padded to whole blocks with -inf and 0.
struct Distribution {
  float *scaled, *mass;
  int64_t size;
};

// The first of the highest logits, unless the row holds NaN or that logit is not finite.
int64_t first_highest(const float* logits, int64_t size) {
  float top = -kInfinity;
  int64_t top_block = 0;
  Words invalid{};
  for (int64_t block = 0; block < size; block += kScanBlock) {
    Vec tops = splat(-kInfinity);
    for (int64_t i = block; i < std::min(size, block + kScanBlock); i += kLanes) {
      const Vec values = load_first(logits + i, size - i, -kInfinity);
      invalid |= (Words)(values != values);
      tops = larger(tops, values);
    }
    if (const float block_top = largest_lane(tops); block_top > top) {
      top = block_top;
      top_block = block;
    }
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    if (invalid[lane]) return kNoToken;
  }
  if (!std::isfinite(top)) return kNoToken;
  return std::find(logits + top_block, logits + size, top) - logits;
}

// `kept` has room for the whole row. It is cut back to the best `k` whenever it doubles.
float kth_highest(const Distribution& row, int64_t k, float* kept) {
  float floor = -kInfinity;
  int64_t count = 0;
  for (int64_t block = 0; block < row.size; block += kScanBlock) {
    Vec tops = splat(floor);
    for (int64_t i = block; i < block + kScanBlock; i += kLanes) {
      tops = larger(tops, load(row.scaled + i));
    }
    if (largest_lane(tops) > floor) {
      for (int64_t i = block; i < block + kScanBlock; ++i) {
        kept[count] = row.scaled[i];
        count += row.scaled[i] > floor;
      }
    }
    if (count >= 2 * k || (block + kScanBlock == row.size && count >= k)) {
      std::nth_element(kept, kept + k - 1, kept + count, std::greater<float>());
      floor = kept[k - 1];
      count = k;
    }
  }
  return floor;
}

double mass_from(const Distribution& row, float floor) {
  double total = 0;
  for (int64_t block = 0; block < row.size; block += kScanBlock) {
    Vec sums{};
    for (int64_t i = block; i < block + kScanBlock; i += kLanes) {
      sums += load(row.scaled + i) >= floor ? load(row.mass + i) : Vec{};
    }
    total += sum_lanes(sums);
  }
  return total;
}

template <typename Bits>
TAILRACE_INLINE Bits mix(Bits x) {
  x = (x ^ (x >> 16)) * 0x85EBCA6Bu;
  x = (x ^ (x >> 13)) * 0xC2B2AE35u;
  return x ^ (x >> 16);
}

template <typename Bits>
TAILRACE_INLINE Bits noise_bits(Bits token, uint64_t key) {
  return mix(mix(token ^ static_cast<uint32_t>(key)) ^ static_cast<uint32_t>(key >> 32)) >> 9;
}

TAILRACE_INLINE float uniform(int64_t token, uint64_t key) {
  return (noise_bits(static_cast<uint32_t>(token), key) + 0.5f) * 0x1p-23f;
}

float noisy_score(const Distribution& row, int64_t token, uint64_t key) {
  return row.scaled[token] - std::log(-std::log(uniform(token, key)));
}

// The token with the highest noisy score, of those whose scaled logit is at least `floor`.
//
// The noise is at most -log(1 - u), so a token can beat a score `s` only if 1 - u <= mass * e^-s.
// Few pass that test, and only they need logarithms.
int64_t race(const Distribution& row, float floor, int64_t leader, uint64_t key) {
  constexpr float kSlack = 1.001f;  // Covers rounding on both sides of the test.
  float best = noisy_score(row, leader, key), bar = kSlack * std::exp(-best);
  Words lanes{};
  for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
  for (int64_t block = 0; block < row.size; block += kScanBlock) {
    Vec margins = splat(-1);
    for (int64_t i = block; i < block + kScanBlock; i += kLanes) {
      // As the mantissa of a number from 1 to 2, the bits are 1 + u, less half a unit.
      const Vec one_plus_u = (Vec)(noise_bits(lanes + static_cast<uint32_t>(i), key) | 0x3F800000u);
      const Vec mass = load(row.scaled + i) >= floor ? load(row.mass + i) : Vec{};
      margins = larger(margins, mass * bar - (2.0f - one_plus_u - 0x1p-24f));
    }
    if (largest_lane(margins) < 0) continue;
    for (int64_t token = block; token < block + kScanBlock; ++token) {
      if (row.scaled[token] < floor || 1 - uniform(token, key) > row.mass[token] * bar) continue;
      const float score = noisy_score(row, token, key);
      if (score > best || (score == best && token < leader)) {
        best = score;
        bar = kSlack * std::exp(-best);
        leader = token;
      }
    }
  }
  return leader;
}

int64_t draw_token(const float* logits, int64_t size, const Draw& draw, float* scratch) {
  const int64_t highest = first_highest(logits, size);
  const float temperature = static_cast<float>(draw.temperature);
  if (highest == kNoToken || !(temperature > 0)) return highest;

  const int64_t padded = round_up(size, kScanBlock);
  const Distribution row{scratch, scratch + padded, padded};
  const float top = logits[highest];
  for (int64_t i = 0; i < padded; i += kLanes) {
    store(row.scaled + i, (load_first(logits + i, size - i, -kInfinity) - top) / temperature);
  }
  const bool limited = draw.top_k > 0 && draw.top_k < size;
  const float kth = limited ? kth_highest(row, draw.top_k, row.mass) : -kInfinity;
  for (int64_t i = 0; i < padded; i += kLanes) {
    store(row.mass + i, exp_nonpositive(load(row.scaled + i)));
  }

  float floor = std::max(kth, std::log(static_cast<float>(draw.min_p)));
  if (draw.top_p >= 1) return race(row, floor, highest, draw.key);
  const double nucleus = draw.top_p * mass_from(row, kth);
  while (true) {
    const int64_t winner = race(row, floor, highest, draw.key);
    if (!(row.scaled[winner] < 0)) return winner;
    floor = std::nextafter(row.scaled[winner], kInfinity);
    if (mass_from(row, floor) < nucleus) return winner;
  }
}

void sample(Context& context, const View& tokens, const View& logits, const Draw* draws) {
  const int64_t area = 2 * round_up(logits.width, kScanBlock);
  float* scratch = context.scratch.reserve<float>(context.pool.threads() * area);
  context.pool.run(logits.rows, [&](int64_t row, int thread) {
    *tokens.at<int64_t>(row) =
        draw_token(logits.at(row), logits.width, draws[row], scratch + thread * area);
  });
}
