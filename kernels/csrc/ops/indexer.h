// An indexer's scores for a cache of latent entries, and the choice of the best of them.
//
// A product has a row for each key, as the cache holds it, and a lane for each head. Tokens take
// turns, so that the scores of a long prompt never exist all at once.
#pragma once

#include "latent_pages.h"
#include "reduce.h"

constexpr int32_t kNoEntry = -1;
constexpr int64_t kScoresAtOnce = 1 << 21;
constexpr int64_t kScoresPerPiece = 1024;

template <typename T>
class Indexer {
 public:
  Indexer(const View& chosen, const View& q, const View& weights, const int64_t* plan,
          const LatentCache<T>& cache)
      : chosen_(chosen),
        q_(q),
        weights_(weights),
        plan_(plan),
        cache_(cache),
        heads_(round_up(q.heads, kPanelWidth)),
        room_(round_up((q.width + 1) * heads_ + kTileRows * q.width, kCacheLine)) {}

  void run(Context& context) const {
    cache_.check(plan_);
    std::vector<Chooser> turn;
    int64_t row = 0, scores = 0;
    for (const Span* span = spans_of(plan_); span < spans_of(plan_) + plan_[0]; ++span) {
      for (int64_t token = 0; token < span->length; ++token, ++row) {
        const int64_t seen = cache_.end(span->start + token);
        if (seen <= chosen_.width) {
          int32_t* chosen = chosen_.at<int32_t>(row);
          for (int64_t i = 0; i < chosen_.width; ++i) chosen[i] = i < seen ? i : kNoEntry;
          continue;
        }
        turn.push_back({span, row, seen, scores});
        if ((scores += seen) < kScoresAtOnce) continue;
        choose(context, turn, scores);
        turn.clear(), scores = 0;
      }
    }
    choose(context, turn, scores);
  }

 private:
  // A token that sees more entries than it may keep.
  struct Chooser {
    const Span* span;
    int64_t row, seen;
    int64_t scores;  // Where its own begin, among those of its turn.
  };

  void choose(Context& context, const std::vector<Chooser>& turn, int64_t total) const {
    std::vector<std::pair<const Chooser*, int64_t>> pieces;
    for (const Chooser& token : turn) {
      for (int64_t i = 0; i < token.seen; i += kScoresPerPiece) pieces.emplace_back(&token, i);
    }
    const int64_t rooms = context.pool.threads() * room_;
    float* memory = context.scratch.reserve<float>(rooms + 2 * total);
    float *scores = memory + rooms, *copies = scores + total;
    context.pool.run(pieces.size(), [&](int64_t piece, int thread) {
      const auto [token, first] = pieces[piece];
      score(*token, first, scores + token->scores, memory + thread * room_);
    });
    context.pool.run(turn.size(), [&](int64_t index, int) {
      const Chooser& token = turn[index];
      keep_best(token, scores + token.scores, copies + token.scores);
    });
  }

  // One piece, from the entry `first` on.
  void score(const Chooser& token, int64_t first, float* scores, float* room) const {
    const int64_t width = q_.width, end = std::min(token.seen, first + kScoresPerPiece);
    float *queries = room, *weights = queries + width * heads_, *keys = weights + heads_;
    std::fill(queries, keys, 0.0f);
    for (int64_t head = 0; head < q_.heads; ++head) {
      float* lane = queries + head / kPanelWidth * kPanelWidth * width + head % kPanelWidth;
      for (int64_t i = 0; i < width; ++i) lane[i * kPanelWidth] = q_.at(token.row, head)[i];
      weights[head] = weights_.at(token.row)[head];
    }
    for (int64_t entry = first; entry < end; entry += kTileRows) {
      for (int r = 0; r < kTileRows; ++r) {
        const T* key = cache_.entry(plan_, *token.span, std::min(entry + r, end - 1));
        float* row = keys + r * width;
        if (const float* wide = wide_row(key, width, row); wide != row)
          std::copy_n(wide, width, row);
      }
      float sums[kTileRows];
      score_tile(sums, keys, queries, weights);
      for (int64_t r = 0; r < std::min<int64_t>(kTileRows, end - entry); ++r) {
        scores[entry + r] = sums[r] == sums[r] ? sums[r] : kInfinity;
      }
    }
  }

  TAILRACE_OUTLINE void score_tile(float* scores, const float* keys, const float* queries,
                                   const float* weights) const {
    Vec sums[kTileRows] = {};
    for (int64_t head = 0; head < heads_; head += kPanelWidth) {
      Tile<kTileRows> tile;
      multiply_panel(tile, keys, q_.width, queries + head * q_.width, q_.width);
      TAILRACE_UNROLL for (int r = 0; r < kTileRows; ++r) {
        TAILRACE_UNROLL for (int v = 0; v < kTileVectors; ++v) {
          const Vec weight = load(weights + head + v * kLanes);
          sums[r] = mul_add(larger(tile.sums[r][v], Vec{}), weight, sums[r]);
        }
      }
    }
    reduce_each(sums, scores, 1, Sum{});
  }

  void keep_best(const Chooser& token, const float* scores, float* copy) const {
    float* const last = copy + chosen_.width - 1;
    std::copy_n(scores, token.seen, copy);
    std::nth_element(copy, last, copy + token.seen, std::greater<float>());
    const float lowest = *last;
    int64_t ties = std::count(copy, last + 1, lowest);
    int32_t* chosen = chosen_.at<int32_t>(token.row);
    for (int64_t entry = 0; entry < token.seen; ++entry) {
      if (scores[entry] > lowest || (scores[entry] == lowest && ties-- > 0)) *chosen++ = entry;
    }
  }

  const View chosen_, q_, weights_;
  const int64_t* const plan_;
  const LatentCache<T> cache_;
  const int64_t heads_;  // The heads are padded to whole panels, with weights of zero.
  const int64_t room_;   // Each thread's floats: queries, weights and one tile's keys.
};
