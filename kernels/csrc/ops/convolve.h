// A causal convolution over tokens. A slot holds the last `taps - 1` inputs, oldest first.
#pragma once

#include "activation.h"
#include "slots.h"
#include "tile.h"

struct Convolution {
  View out;
  View weight;        // `[taps, inputs of a group, channels]`.
  const float* bias;  // May be null.
  bool silu_after;
  const float* const* inputs;  // For each row, what each tap takes.

  TAILRACE_INLINE void finish(int64_t row, int64_t channel, int64_t left, Vec sum) const {
    if (bias) sum += load_first(bias + channel, left);
    store_first(out.at(row) + channel, silu_after ? silu(sum) : sum, left);
  }

  void depthwise(int64_t row) const {
    const float* const* taken = inputs + row * weight.rows;
    for (int64_t i = 0, left = out.width; left > 0; i += kLanes, left -= kLanes) {
      Vec sum{};
      for (int64_t tap = 0; tap < weight.rows; ++tap) {
        sum = mul_add(load_first(taken[tap] + i, left), load_first(weight.at(tap) + i, left), sum);
      }
      finish(row, i, left, sum);
    }
  }

  // A tile of rows by `width` channels, of the group that starts at channel `group`.
  TAILRACE_INLINE void grouped_tile(int64_t first_row, int64_t group, int64_t channel,
                                    int64_t width) const {
    const int64_t rows = std::min<int64_t>(kTileRows, out.rows - first_row);
    Tile<kTileRows> tile;
    clear(tile);
    for (int64_t tap = 0; tap < weight.rows; ++tap) {
      const float* taken[kTileRows];  // Spare rows repeat the last.
      for (int64_t r = 0; r < kTileRows; ++r) {
        taken[r] = inputs[(first_row + std::min(r, rows - 1)) * weight.rows + tap] + group;
      }
      for (int64_t i = 0; i < weight.heads; ++i) {
        TAILRACE_UNROLL for (int v = 0; v < kTileVectors; ++v) {
          const Vec column =
              load_first(weight.at(tap, i) + channel + v * kLanes, width - v * kLanes);
          TAILRACE_UNROLL for (int r = 0; r < kTileRows; ++r) {
            tile.sums[r][v] = mul_add(splat(taken[r][i]), column, tile.sums[r][v]);
          }
        }
      }
    }
    alignas(kCacheLine) float sums[kTileRows * kPanelWidth];
    store(sums, kPanelWidth, tile);
    for (int64_t r = 0; r < rows; ++r) {
      for (int64_t i = 0; i < width; i += kLanes) {
        finish(first_row + r, channel + i, width - i, load(sums + r * kPanelWidth + i));
      }
    }
  }

  void grouped(int64_t first_row, int64_t group) const {
    const int64_t end = group + weight.heads;
    int64_t channel = group;
    for (; channel + kPanelWidth <= end; channel += kPanelWidth) {
      grouped_tile(first_row, group, channel, kPanelWidth);
    }
    if (channel < end) grouped_tile(first_row, group, channel, end - channel);
  }
};

void convolve(Context& context, const View& out, const View& x, const int64_t* plan,
              const View& weight, const float* bias, const View& cache, bool silu_after) {
  const std::vector<int64_t> rows = checked_span_rows(plan, cache);
  const int64_t taps = weight.rows, kept = taps - 1, channels = x.width;
  float* zeros = context.scratch.reserve<float>(channels);
  std::fill_n(zeros, channels, 0.0f);
  // What a span kept, and then its new tokens.
  const auto input = [&](int64_t index, int64_t i) -> const float* {
    const int64_t source = spans_of(plan)[index].source;
    if (i >= kept) return x.at(rows[index] + i - kept);
    return source == kNowhere ? zeros : cache.at(source) + i * channels;
  };
  std::vector<const float*> inputs;
  inputs.reserve(x.rows * taps);
  for (int64_t index = 0; index < plan[0]; ++index) {
    for (int64_t token = 0; token < spans_of(plan)[index].length; ++token) {
      for (int64_t tap = 0; tap < taps; ++tap) inputs.push_back(input(index, token + tap));
    }
  }

  const Convolution convolution{out, weight, bias, silu_after, inputs.data()};
  if (weight.heads == 1) {
    context.for_rows(x.rows, taps * channels, [&](int64_t row) { convolution.depthwise(row); });
  } else {
    const int64_t tiles = ceil_div(x.rows, kTileRows);
    context.pool.run(channels / weight.heads * tiles, [&](int64_t piece, int) {
      convolution.grouped(piece % tiles * kTileRows, piece / tiles * weight.heads);
    });
  }
  // Oldest first, so a target that is also the source loses no row that is still to be read.
  context.for_rows(plan[0], kept * channels, [&](int64_t index) {
    const Span& span = spans_of(plan)[index];
    for (int64_t i = 0; i < kept; ++i) {
      std::memmove(cache.at(span.target) + i * channels, input(index, span.length + i),
                   channels * sizeof(float));
    }
  });
}
