// The two ends of a mixture of experts: picking them, and mixing what they give.
#pragma once

#include "activation.h"
#include "elementwise.h"
#include "exp.h"

void softmax(float* out, const float* logits, int64_t width) {
  Vec tops = splat(-kInfinity), sums{};
  for (int64_t i = 0; i < width; i += kLanes) {
    tops = larger(tops, load_first(logits + i, width - i, -kInfinity));
  }
  const float top = largest_lane(tops);
  for (int64_t i = 0; i < width; i += kLanes) {
    const Vec weight = exp_nonpositive(load_first(logits + i, width - i, -kInfinity) - top);
    sums += weight;
    store(out + i, weight);
  }
  const float sum = sum_lanes(sums);
  for (int64_t i = 0; i < width; i += kLanes) store(out + i, load(out + i) / sum);
}

// `out` has room for whole vectors.
void score_experts(float* out, const float* logits, int64_t width, Scoring scoring) {
  switch (scoring) {
    case Scoring::kSoftmax:
      return softmax(out, logits, width);
    case Scoring::kSigmoid:
      for (int64_t i = 0; i < width; i += kLanes) {
        store(out + i, sigmoid(load_first(logits + i, width - i)));
      }
      return;
    case Scoring::kSqrtSoftplus:
      for (int64_t i = 0; i < width; ++i) {
        out[i] = std::sqrt(std::max(logits[i], 0.0f) + std::log1p(std::exp(-std::abs(logits[i]))));
      }
  }
}

// An insertion sort that keeps `count`. It fills every place, whatever NaN does to comparisons.
void pick_highest(int32_t* picks, int64_t count, const float* values, int64_t width) {
  for (int64_t i = 0; i < width; ++i) {
    int64_t place = std::min(i, count);
    for (; place > 0 && values[i] > values[picks[place - 1]]; --place) {
      if (place < count) picks[place] = picks[place - 1];
    }
    if (place < count) picks[place] = static_cast<int32_t>(i);
  }
}

// `Router` of interface/experts.py.
struct Router {
  const float *bias, *scales;  // Either may be null.
  int64_t first, end;          // Of the experts held, which are numbered from `first`.
  bool normalize;
  Scoring scoring;
  int64_t groups, top_groups;
};

// Puts all but the best groups out of reach. `sums` has room for each group.
void drop_groups(float* values, int64_t width, float* sums, const Router& router) {
  const int64_t size = width / router.groups;
  for (int64_t group = 0; group < router.groups; ++group) {
    const float* own = values + group * size;
    int32_t best[2];
    pick_highest(best, 2, own, size);
    sums[group] = own[best[0]] + own[best[1]];
  }
  for (int64_t group = 0; group < router.groups; ++group) {
    int64_t ahead = 0;
    for (int64_t other = 0; other < router.groups; ++other) {
      ahead += other < group ? sums[other] >= sums[group] : sums[other] > sums[group];
    }
    if (ahead >= router.top_groups) std::fill_n(values + group * size, size, -kInfinity);
  }
}

// Gives the picks their weights, and their numbers among the experts held.
void weigh_picks(int32_t* picks, float* weights, int64_t count, const float* scores,
                 const Router& router) {
  constexpr float kLeastSum = 1e-20f;  // Every score but a softmax's may round to zero.
  float sum = 0;
  for (int64_t k = 0; k < count; ++k) sum += scores[picks[k]];
  for (int64_t k = 0; k < count; ++k) {
    const float scale = router.scales ? router.scales[picks[k]] : 1;
    weights[k] = scores[picks[k]] / (router.normalize ? sum + kLeastSum : 1) * scale;
    const bool held = picks[k] >= router.first && picks[k] < router.end;
    picks[k] = held ? picks[k] - router.first : kNoExpert;
  }
}

void route(Context& context, const View& picks, const View& weights, const View& logits,
           const Router& router) {
  const int64_t width = logits.width, stride = round_up(width, kLanes), count = picks.width;
  float* scratch = context.scratch.reserve<float>(logits.rows * 3 * stride);
  context.for_rows(logits.rows, count * width, [&](int64_t row) {
    float *scores = scratch + row * 3 * stride, *biased = scores + stride;
    score_experts(scores, logits.at(row), width, router.scoring);
    for (int64_t i = 0; i < width; ++i) biased[i] = scores[i] + (router.bias ? router.bias[i] : 0);
    if (router.top_groups < router.groups) drop_groups(biased, width, biased + stride, router);
    pick_highest(picks.at<int32_t>(row), count, biased, width);
    weigh_picks(picks.at<int32_t>(row), weights.at(row), count, scores, router);
  });
}

void route_by_token(Context& context, const View& picks, const View& weights, const View& logits,
                    const View& tokens, const View& table, const Router& router) {
  for (int64_t row = 0; row < logits.rows; ++row) {
    check_index("token", *tokens.at<int64_t>(row), table.rows);
    const int32_t* listed = table.at<int32_t>(*tokens.at<int64_t>(row));
    for (int64_t k = 0; k < picks.width; ++k) check_index("expert", listed[k], logits.width);
    std::copy_n(listed, picks.width, picks.at<int32_t>(row));
  }
  const int64_t stride = round_up(logits.width, kLanes);
  float* scratch = context.scratch.reserve<float>(logits.rows * stride);
  context.for_rows(logits.rows, logits.width, [&](int64_t row) {
    float* scores = scratch + row * stride;
    score_experts(scores, logits.at(row), logits.width, router.scoring);
    weigh_picks(picks.at<int32_t>(row), weights.at(row), picks.width, scores, router);
  });
}

void mix_experts(Context& context, const View& out, const View& outputs, const View& picks,
                 const View& weights) {
  fill(context, out, [&](int64_t row, int64_t, int64_t i, int64_t left) {
    Vec sum{};
    for (int64_t k = 0; k < outputs.heads; ++k) {
      if (picks.at<int32_t>(row)[k] == kNoExpert) continue;
      sum += weights.at(row)[k] * load_first(outputs.at(row, k) + i, left);
    }
    return sum;
  });
}
