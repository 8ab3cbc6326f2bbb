// Attention in which a token sees all of its sequence, and nothing is kept. It is all in float32.
#pragma once

#include "exp.h"
#include "tile.h"

// One head of one sequence, laid out as panels for `add_step`.
struct EncoderHead {
  int64_t length, width;
  float* keys = nullptr;    // `[key panels][width][kPanelWidth]`
  float* values = nullptr;  // `[width panels][length][kPanelWidth]`
  float* scores = nullptr;  // `[kTileRows][stride()]`

  int64_t padded_length() const { return round_up(length, kPanelWidth); }
  int64_t stride() const { return padded_length() + kCacheLine / sizeof(float); }
  int64_t panel_floats() const { return padded_length() * round_up(width, kPanelWidth); }
  int64_t floats() const { return 2 * panel_floats() + kTileRows * stride(); }

  void fill(float* memory, const View& k, const View& v, int64_t first, int64_t head) {
    keys = memory, values = keys + panel_floats(), scores = values + panel_floats();
    std::fill_n(keys + (padded_length() - kPanelWidth) * width, kPanelWidth * width, 0.0f);
    for (int64_t token = 0; token < length; ++token) {
      const float *key = k.at(first + token, head), *value = v.at(first + token, head);
      float* column = keys + token / kPanelWidth * kPanelWidth * width + token % kPanelWidth;
      for (int64_t i = 0; i < width; ++i) column[i * kPanelWidth] = key[i];
      for (int64_t i = 0; i < round_up(width, kPanelWidth); i += kLanes) {
        float* row = values + (i / kPanelWidth * length + token) * kPanelWidth;
        store(row + i % kPanelWidth, load_first(value + i, width - i));
      }
    }
  }
};

// Turns a row of products into weights, and returns their sum. `bias` may be null.
inline float weigh_keys(float* scores, int64_t length, float scale, const float* bias) {
  Vec top = splat(-kInfinity), sum{};
  for (int64_t i = 0; i < length; i += kLanes) {
    Vec score = load(scores + i) * scale;
    if (bias) score += load_first(bias + i, length - i);
    score = kLaneNumbers < static_cast<int32_t>(length - i) ? score : splat(-kInfinity);
    store(scores + i, score);
    top = larger(top, score);
  }
  const float largest = largest_lane(top);
  for (int64_t i = 0; i < length; i += kLanes) {
    const Vec weight = exp_nonpositive(load(scores + i) - largest);
    store(scores + i, weight);
    sum += weight;
  }
  return sum_lanes(sum);
}

// `bias` is that of the first query and the first key.
template <int Rows = kTileRows>
TAILRACE_OUTLINE void attend_queries(const EncoderHead& head, int64_t rows, float* out,
                                     int64_t out_stride, const float* q, int64_t q_stride,
                                     const float* bias) {
  if constexpr (Rows > 1) {
    if (rows < Rows)
      return attend_queries<Rows - 1>(head, rows, out, out_stride, q, q_stride, bias);
  }
  const int64_t length = head.length, width = head.width, stride = head.stride();
  for (int64_t key = 0; key < length; key += kPanelWidth) {
    Tile<Rows> tile;
    multiply_panel(tile, q, q_stride, head.keys + key * width, width);
    store(head.scores + key, stride, tile);
  }
  const float scale = 1 / std::sqrt(static_cast<float>(width));
  float shares[Rows];
  for (int r = 0; r < Rows; ++r) {
    shares[r] = 1 / weigh_keys(head.scores + r * stride, length, scale, bias ? bias - r : nullptr);
  }
  for (int64_t first = 0; first < width; first += kPanelWidth) {
    Tile<Rows> tile;
    multiply_panel(tile, head.scores, stride, head.values + first * length, length);
    TAILRACE_UNROLL for (int r = 0; r < Rows; ++r) {
      TAILRACE_UNROLL for (int v = 0; v < kTileVectors; ++v) {
        const int64_t i = first + v * kLanes;
        store_first(out + r * out_stride + i, tile.sums[r][v] * shares[r], width - i);
      }
    }
  }
}

// `starts` has each sequence's first row, and then the number of rows. A row of `bias`, if there is
// one, has a value for each position of a key less that of its query, with zero in the middle.
void encoder_attention(Context& context, const View& out, const View& q, const View& k,
                       const View& v, const View& starts, const View& bias) {
  const int64_t* start = starts.at<int64_t>();
  int64_t longest = 0;
  for (int64_t i = 1; i < starts.rows; ++i) longest = std::max(longest, start[i] - start[i - 1]);
  const int64_t each = EncoderHead{longest, q.width}.floats();
  float* memory = context.scratch.reserve<float>(each * context.pool.threads());
  context.pool.run((starts.rows - 1) * q.heads, [&](int64_t piece, int thread) {
    const FlushSubnormals flush;
    const int64_t first = start[piece / q.heads], index = piece % q.heads;
    EncoderHead head{start[piece / q.heads + 1] - first, q.width};
    head.fill(memory + thread * each, k, v, first, index);
    for (int64_t row = 0; row < head.length; row += kTileRows) {
      const float* own = bias.address ? bias.at(index) + bias.width / 2 - row : nullptr;
      attend_queries(head, head.length - row, out.at(first + row, index), out.row_stride,
                     q.at(first + row, index), q.row_stride, own);
    }
  });
}
