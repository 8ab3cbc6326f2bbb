// Gated DeltaNet, for decoding and prefill alike.
//
// The columns of a head's state do not depend on each other. So it is stored as strips, each
// `[key_dim][kPanelWidth]` but for a narrower last, and a strip stays in the first-level cache for
// a chunk of tokens. Tokens are taken in order, so how a prompt is cut changes no bit.
#pragma once

#include "activation.h"
#include "slots.h"
#include "tile.h"

constexpr int64_t kDeltaChunk = 32;

// One head's share of some tokens. Queries and keys are normalised.
struct DeltaChunk {
  int64_t tokens, key_dim, key_stride;
  float *queries, *keys;
  float decay[kDeltaChunk], gain[kDeltaChunk];
  const float* values;
  float* out;
  int64_t value_stride, out_stride;
};

void stage_unit(float* to, const float* from, int64_t width, float scale) {
  Vec squares{};
  for (int64_t i = 0; i < width; i += kLanes) {
    const Vec value = load_first(from + i, width - i);
    squares = mul_add(value, value, squares);
  }
  stage_row(to, from, width, scale / std::sqrt(sum_lanes(squares) + 1e-6f));
}

// One pass over the strip for each token updates it, gives the token's output, and recalls what the
// next token's key finds there.
template <bool Whole>
TAILRACE_OUTLINE void advance_strip(const DeltaChunk& chunk, float* strip, int64_t column,
                                    int64_t narrow_width) {
  const int64_t width = Whole ? kPanelWidth : narrow_width, key_dim = chunk.key_dim;
  Vec recalled[kTileVectors] = {};
  for (int64_t i = 0; i < key_dim; ++i) {
    TAILRACE_UNROLL for (int v = 0; v < kTileVectors; ++v) {
      const Vec state = load_first(strip + i * width + v * kLanes, width - v * kLanes);
      recalled[v] = mul_add(splat(chunk.keys[i]), state, recalled[v]);
    }
  }
  for (int64_t t = 0; t < chunk.tokens; ++t) {
    const float* query = chunk.queries + t * chunk.key_stride;
    const float* key = chunk.keys + t * chunk.key_stride;
    const float* next_key = t + 1 < chunk.tokens ? key + chunk.key_stride : key;
    const float* value = chunk.values + t * chunk.value_stride + column;
    const Vec decay = splat(chunk.decay[t]);
    Vec update[kTileVectors], out[kTileVectors];
    TAILRACE_UNROLL for (int v = 0; v < kTileVectors; ++v) {
      const Vec wanted = load_first(value + v * kLanes, width - v * kLanes);
      update[v] = chunk.gain[t] * (wanted - decay * recalled[v]);
      recalled[v] = out[v] = Vec{};
    }
    for (int64_t i = 0; i < key_dim; ++i) {
      const Vec k = splat(key[i]), q = splat(query[i]), next = splat(next_key[i]);
      TAILRACE_UNROLL for (int v = 0; v < kTileVectors; ++v) {
        float* at = strip + i * width + v * kLanes;
        // Memory would otherwise stand idle during this pass: fetch the next strip.
        if (v * kLanes * sizeof(float) % kCacheLine == 0) __builtin_prefetch(at + key_dim * width);
        const Vec state = mul_add(k, update[v], decay * load_first(at, width - v * kLanes));
        store_first(at, state, width - v * kLanes);
        out[v] = mul_add(q, state, out[v]);
        recalled[v] = mul_add(next, state, recalled[v]);
      }
    }
    TAILRACE_UNROLL for (int v = 0; v < kTileVectors; ++v) {
      store_first(chunk.out + t * chunk.out_stride + column + v * kLanes, out[v],
                  width - v * kLanes);
    }
  }
}

struct DeltaRule {
  View out, q, k, v, a, b;
  const float *rate, *bias;
  View cache;

  int64_t key_stride() const { return round_up(k.width, kCacheLine / sizeof(float)); }
  int64_t staging_size() const { return 2 * kDeltaChunk * key_stride(); }

  // The head's state in the span's target, as it is before the span's first token.
  float* prepare_state(const Span& span, int64_t head) const {
    const int64_t size = k.width * v.width;
    float* state = cache.at(span.target) + head * size;
    if (span.source == kNowhere) {
      std::fill_n(state, size, 0.0f);
    } else if (span.source != span.target) {
      std::copy_n(cache.at(span.source) + head * size, size, state);
    }
    return state;
  }

  void stage(DeltaChunk& chunk, int64_t row, int64_t tokens, int64_t head) const {
    constexpr float kSoftplusIsLinear = 20;
    const int64_t key_head = head / (v.heads / k.heads);
    const float query_scale = 1 / std::sqrt(static_cast<float>(k.width));
    chunk.tokens = tokens;
    chunk.values = v.at(row, head);
    chunk.out = out.at(row, head);
    for (int64_t t = 0; t < tokens; ++t, ++row) {
      stage_unit(chunk.queries + t * chunk.key_stride, q.at(row, key_head), k.width, query_scale);
      stage_unit(chunk.keys + t * chunk.key_stride, k.at(row, key_head), k.width, 1);
      const float time = a.at(row)[head] + bias[head];
      const float softplus = time > kSoftplusIsLinear ? time : std::log1p(std::exp(time));
      chunk.decay[t] = std::exp(-rate[head] * softplus);
      chunk.gain[t] = sigmoid(splat(b.at(row)[head]))[0];
    }
  }

  TAILRACE_OUTLINE void run(const Span& span, int64_t row, int64_t head, float* staging) const {
    float* state = prepare_state(span, head);
    DeltaChunk chunk;
    chunk.key_dim = k.width;
    chunk.key_stride = key_stride();
    chunk.queries = staging;
    chunk.keys = staging + staging_size() / 2;
    chunk.value_stride = v.row_stride;
    chunk.out_stride = out.row_stride;
    for (int64_t first = 0; first < span.length; first += kDeltaChunk) {
      stage(chunk, row + first, std::min(kDeltaChunk, span.length - first), head);
      for (int64_t column = 0; column < v.width; column += kPanelWidth) {
        const int64_t left = v.width - column;
        const auto advance = left >= kPanelWidth ? advance_strip<true> : advance_strip<false>;
        advance(chunk, state + column * k.width, column, left);
      }
    }
  }
};

void delta_rule(Context& context, const DeltaRule& rule, const int64_t* plan) {
  const std::vector<int64_t> rows = checked_span_rows(plan, rule.cache);
  const int64_t heads = rule.v.heads;
  float* staging = context.scratch.reserve<float>(context.pool.threads() * rule.staging_size());
  context.pool.run(plan[0] * heads, [&](int64_t piece, int thread) {
    const FlushSubnormals flushing;  // Whatever no token renews decays towards zero.
    const int64_t index = piece / heads;
    rule.run(spans_of(plan)[index], rows[index], piece % heads,
             staging + thread * rule.staging_size());
  });
}
