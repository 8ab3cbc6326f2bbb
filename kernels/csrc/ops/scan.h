// Gated DeltaNet and Mamba-2, a chunk of tokens at a time, for decoding and prefill alike.
//
// In both, a head's matrix decays, gains `outer(key, update)`, and is read by a query. A chunk's
// tokens read the matrix together, attend to each other, and then enter it together. Chunks count
// from a sequence's start, and the slot keeps the tokens of an unfinished one. So how a prompt is
// cut changes no bit, and seven decoding steps of eight only read the matrix.
#pragma once

#include "activation.h"
#include "slots.h"
#include "tile.h"

// cpu/attention.py sizes a slot by these three.
constexpr int64_t kScanChunk = 8;
constexpr int64_t kKeyMultiple = 16, kValueMultiple = 32;
constexpr int kScanRows = kTileRows >= 8 ? 8 : kTileRows >= 4 ? 4 : 2;
constexpr int kFewScanRows = 2;
// Of one piece of work, so that their matrices stay in the second-level cache.
constexpr int64_t kMostScanHeads = 8;

static_assert(kValueMultiple % kPanelWidth == 0 && kLanes % kScanRows == 0);

// A head's part of a slot begins with this. Then come the chunk's keys and updates, and the matrix.
struct OpenChunk {
  float tokens;
  float matrix_share;        // What the decays of these tokens have left of the matrix,
  float shares[kScanChunk];  // and of each one's update.
};

static_assert(sizeof(OpenChunk) <= kKeyMultiple * sizeof(float));

struct HeadState {
  float* memory;
  int64_t key_dim, key_stride, value_stride;

  OpenChunk& chunk() const { return *reinterpret_cast<OpenChunk*>(memory); }
  float* key(int64_t place) const { return memory + kKeyMultiple + place * key_stride; }
  float* update(int64_t place) const { return key(kScanChunk) + place * value_stride; }
  // Columns do not depend on each other, so they lie in strips of `[key_stride][kPanelWidth]`.
  float* strip(int64_t column) const { return update(kScanChunk) + column * key_stride; }
};

TAILRACE_INLINE void prefetch_floats(const float* from, int64_t count) {
  for (int64_t i = 0; i < count; i += kCacheLine / sizeof(float)) __builtin_prefetch(from + i);
}

// Multiplies `Rows` queries or keys by a strip, and meanwhile fetches the `next`.
template <int Rows>
TAILRACE_OUTLINE void recall(float* sums, const float* rows, const HeadState& state, int64_t column,
                             const float* next) {
  const float* vectors[kTileVectors];
  for (int v = 0; v < kTileVectors; ++v) vectors[v] = state.strip(column) + v * kLanes;
  Tile<Rows> tile;
  clear(tile);
  for (int64_t i = 0; i < state.key_dim; ++i) {
    prefetch_floats(next + i * kPanelWidth, kPanelWidth);
    add_step(tile, rows + i, state.key_stride, vectors, i * kPanelWidth);
  }
  store(sums, kPanelWidth, tile);
}

// Adds a finished chunk to a strip, and meanwhile fetches the `next`.
TAILRACE_OUTLINE void absorb(const HeadState& state, const float* keys, int64_t column,
                             const float* next) {
  alignas(kCacheLine) float lasting[kScanChunk * kPanelWidth];
  for (int64_t j = 0; j < kScanChunk; ++j) {
    stage_row(lasting + j * kPanelWidth, state.update(j) + column, kPanelWidth,
              state.chunk().shares[j]);
  }
  const float* vectors[kTileVectors];
  for (int v = 0; v < kTileVectors; ++v) vectors[v] = lasting + v * kLanes;
  const Vec share = splat(state.chunk().matrix_share);
  const int64_t key_dim = state.key_dim, stride = state.key_stride;
  float* rows = state.strip(column);
  for (int64_t i = 0; i < key_dim; i += kScanRows, rows += kScanRows * kPanelWidth) {
    prefetch_floats(next + i * kPanelWidth, kScanRows * kPanelWidth);
    Tile<kScanRows> tile;
    TAILRACE_UNROLL for (int r = 0; r < kScanRows; ++r) {
      TAILRACE_UNROLL for (int v = 0; v < kTileVectors; ++v) {
        tile.sums[r][v] = share * load(rows + r * kPanelWidth + v * kLanes);
      }
    }
    for (int64_t j = 0; j < kScanChunk; ++j) {
      add_step(tile, keys + j * stride + i, 1, vectors, j * kPanelWidth);
    }
    store(rows, kPanelWidth, tile);
  }
}

TAILRACE_INLINE float dot_rows(const float* x, const float* y, int64_t width) {
  Vec sum{};
  for (int64_t i = 0; i < width; i += kLanes) {
    sum = mul_add(load_first(x + i, width - i), load_first(y + i, width - i), sum);
  }
  return sum_lanes(sum);
}

// `log(1 + e^x)`. The logarithm of `1 + y` is twice the inverse tanh of `y / (2 + y)`.
TAILRACE_INLINE Vec time_step(Vec x) {
  const Vec small = exp_nonpositive(x < 0.0f ? x : -x), z = small / (2.0f + small);
  Vec series{};
  TAILRACE_UNROLL for (int n = 15; n > 0; n -= 2) series = mul_add(series, z * z, splat(2.0f / n));
  return mul_add(series, z, x < 0.0f ? Vec{} : x);
}

// `Delta` for DeltaNet. Mamba-2's C, B, x and dt are `q`, `k`, `v` and `a`.
template <bool Delta>
struct Scan {
  View out, q, k, v, a;
  View b;  // DeltaNet's strength for each token and head, or Mamba-2's skip for each head.
  const float *rate, *bias;
  View cache;  // `[slots, heads, values]`.

  // A token reads the matrix with its query, and in DeltaNet also with its key.
  static constexpr int kReads = Delta ? 2 : 1;

  // What the heads of one key head share of a step's tokens in one chunk.
  struct Tokens {
    int64_t row, first, count;  // `first` is the place in the chunk of the token at `row`.
    float* keys;                // Of the whole chunk so far.
    float* reads;
    float products[kScanChunk * kReads][kScanChunk];  // Of each read with each key up to its own.
  };

  // The same tokens, as one head weighs them.
  struct Weighted {
    float gains[kScanChunk], matrix_shares[kScanChunk];
    float scores[kScanChunk * kReads][kScanChunk];
  };

  int64_t key_stride() const { return round_up(k.width, kKeyMultiple); }
  int64_t staging_size() const { return (1 + kReads) * kScanChunk * key_stride(); }

  HeadState state_of(const Span& span, int64_t head) const {
    return {cache.at(span.target, head), k.width, key_stride(), round_up(v.width, kValueMultiple)};
  }

  void stage(Tokens& tokens, int64_t key_head) const {
    const int64_t width = k.width, stride = key_stride();
    const auto unit = [width](const float* x) {
      return Delta ? 1 / std::sqrt(dot_rows(x, x, width) + 1e-6f) : 1;
    };
    const float query_scale = Delta ? 1 / std::sqrt(static_cast<float>(width)) : 1;
    for (int64_t t = 0; t < tokens.count; ++t) {
      const float *query = q.at(tokens.row + t, key_head), *key = k.at(tokens.row + t, key_head);
      float* staged_key = tokens.keys + (tokens.first + t) * stride;
      stage_row(staged_key, key, width, unit(key));
      stage_row(tokens.reads + t * kReads * stride, query, width, unit(query) * query_scale);
      if constexpr (Delta) stage_row(tokens.reads + (t * kReads + 1) * stride, staged_key, width);
    }
    for (int64_t read = 0; read < tokens.count * kReads; ++read) {
      for (int64_t j = 0; j <= tokens.first + read / kReads; ++j) {
        tokens.products[read][j] = dot_rows(tokens.reads + read * stride, tokens.keys + j * stride,
                                            round_up(width, kLanes));
      }
    }
  }

  // Also lets the chunk's shares decay.
  void weigh(Weighted& weighted, const Tokens& tokens, OpenChunk& chunk, int64_t head) const {
    constexpr int64_t kRoom = round_up(kScanChunk, kLanes);
    float decays[kRoom] = {}, gains[kRoom] = {};
    for (int64_t t = 0; t < tokens.count; ++t) {
      decays[t] = a.at(tokens.row + t)[head];
      if constexpr (Delta) gains[t] = b.at(tokens.row + t)[head];
    }
    for (int64_t t = 0; t < tokens.count; t += kLanes) {
      const Vec step = time_step(load(decays + t) + bias[head]);
      store(decays + t, exp_nonpositive(-rate[head] * step));
      store(gains + t, Delta ? sigmoid(load(gains + t)) : step);
    }
    for (int64_t t = 0, place = tokens.first; t < tokens.count; ++t, ++place) {
      chunk.matrix_share = place ? chunk.matrix_share * decays[t] : decays[t];
      weighted.matrix_shares[t] = chunk.matrix_share;
      weighted.gains[t] = gains[t];
      for (int64_t j = 0; j <= place; ++j) {
        const float share = chunk.shares[j] = j < place ? chunk.shares[j] * decays[t] : 1;
        TAILRACE_UNROLL for (int r = 0; r < kReads; ++r) {
          weighted.scores[t * kReads + r][j] = tokens.products[t * kReads + r][j] * share;
        }
      }
    }
  }

  // The tokens' updates and outputs in one strip, given what their reads `recalled` there.
  TAILRACE_OUTLINE void answer(const Tokens& tokens, const Weighted& weighted,
                               const float* recalled, const HeadState& state, int64_t head,
                               int64_t column) const {
    const float* updates[kTileVectors];
    for (int i = 0; i < kTileVectors; ++i) updates[i] = state.update(0) + column + i * kLanes;
    for (int64_t t = 0, place = tokens.first; t < tokens.count; ++t, ++place) {
      const float* scores = weighted.scores[t * kReads];
      Tile<kReads> found;
      TAILRACE_UNROLL for (int r = 0; r < kReads; ++r) {
        TAILRACE_UNROLL for (int i = 0; i < kTileVectors; ++i, recalled += kLanes) {
          found.sums[r][i] = weighted.matrix_shares[t] * load(recalled);
        }
      }
      for (int64_t j = 0; j < place; ++j) {
        add_step(found, scores + j, kScanChunk, updates, j * state.value_stride);
      }
      TAILRACE_UNROLL for (int i = 0; i < kTileVectors; ++i) {
        const int64_t at = column + i * kLanes, left = v.width - at;
        const Vec value = load_first(v.at(tokens.row + t, head) + at, left);
        const Vec update = weighted.gains[t] * (Delta ? value - found.sums[kReads - 1][i] : value);
        store(state.update(place) + at, update);
        Vec result = mul_add(splat(scores[place]), update, found.sums[0][i]);
        if constexpr (!Delta) result = mul_add(splat(b.at()[head]), value, result);
        store_first(out.at(tokens.row + t, head) + at, result, left);
      }
    }
  }

  void advance(const Tokens& tokens, const HeadState& state, int64_t head) const {
    const int64_t stride = state.key_stride, reads = tokens.count * kReads;
    const int64_t end = tokens.first + tokens.count;
    // A decoding step waits for memory, so each head fetches what the next needs first.
    prefetch_floats(state.memory + cache.width, kKeyMultiple);
    prefetch_floats(state.key(tokens.first) + cache.width, stride);
    prefetch_floats(state.update(0) + cache.width, end * state.value_stride);
    for (int64_t row = tokens.row; row < tokens.row + tokens.count; ++row) {
      prefetch_floats(v.at(row, head), v.width);
      prefetch_floats(out.at(row, head), v.width);
    }
    Weighted weighted;
    weigh(weighted, tokens, state.chunk(), head);
    for (int64_t column = 0; column < v.width; column += kPanelWidth) {
      const bool is_last = column + kPanelWidth >= v.width;
      const float* next =
          is_last ? state.strip(0) + cache.width : state.strip(column + kPanelWidth);
      // `absorb` takes longer than `recall`, so it hides the wait for the next head's strip better.
      if (end == kScanChunk) next = state.strip(column);
      alignas(kCacheLine) float recalled[kScanChunk * kReads * kPanelWidth];
      for (int64_t r = 0; r < reads; r += kScanRows) {
        const auto tile = reads - r <= kFewScanRows ? recall<kFewScanRows> : recall<kScanRows>;
        tile(recalled + r * kPanelWidth, tokens.reads + r * stride, state, column, next);
      }
      answer(tokens, weighted, recalled, state, head, column);
      if (end == kScanChunk) absorb(state, tokens.keys, column, next + cache.width);
    }
    state.chunk().tokens = end % kScanChunk;
    if (end < kScanChunk) {
      std::copy_n(tokens.keys + tokens.first * stride, tokens.count * stride,
                  state.key(tokens.first));
    }
  }

  // Takes `heads` from `head` on, which have one key head.
  TAILRACE_OUTLINE void run(const Span& span, int64_t row, int64_t head, int64_t heads,
                            float* staging) const {
    if (span.source == kNowhere) {
      std::fill_n(cache.at(span.target, head), heads * cache.width, 0.0f);
    } else if (span.source != span.target) {
      std::copy_n(cache.at(span.source, head), heads * cache.width, cache.at(span.target, head));
    }
    const HeadState leader = state_of(span, head);
    const float kept = leader.chunk().tokens;  // A slot that was never written may hold anything.
    Tokens tokens;
    tokens.first = kept > 0 && kept < kScanChunk ? kept : 0;
    tokens.keys = staging;
    tokens.reads = staging + kScanChunk * key_stride();
    std::copy_n(leader.key(0), tokens.first * key_stride(), tokens.keys);
    for (tokens.row = row; tokens.row < row + span.length; tokens.row += tokens.count) {
      tokens.count = std::min(kScanChunk - tokens.first, row + span.length - tokens.row);
      stage(tokens, head / (v.heads / k.heads));
      for (int64_t own = head; own < head + heads; ++own) advance(tokens, state_of(span, own), own);
      tokens.first = 0;
    }
  }
};

template <bool Delta>
void scan(Context& context, const Scan<Delta>& layer, const int64_t* plan) {
  const std::vector<int64_t> rows = checked_span_rows(plan, layer.cache);
  const int64_t heads = layer.v.heads, threads = context.pool.threads();
  // One long prompt must still give each thread a few pieces.
  int64_t together = std::clamp<int64_t>(heads / (4 * threads), 1, kMostScanHeads);
  while (heads / layer.k.heads % together) --together;
  const int64_t pieces = heads / together;
  float* staging = context.scratch.reserve<float>(threads * layer.staging_size());
  context.pool.run(plan[0] * pieces, [&](int64_t piece, int thread) {
    const FlushSubnormals flushing;  // Whatever no token renews decays towards zero.
    const int64_t index = piece / pieces;
    layer.run(spans_of(plan)[index], rows[index], piece % pieces * together, together,
              staging + thread * layer.staging_size());
  });
}
