// Reads tokens' rows out of the packed output head, so that a tied vocabulary is kept once.
#pragma once

#include "weights.h"

// `given` is the rows that negative tokens name, end to end.
template <typename Weights>
void embed(Context& context, Weights kind, const View& out, const View& tokens, const View& given,
           const View& weights, int64_t vocabulary) {
  for (int64_t row = 0; row < out.rows; ++row) {
    const int64_t token = *tokens.at<int64_t>(row);
    if (token < 0 && given.rows > 0) {
      check_index("embedding", -1 - token, given.rows / out.width);
    } else {
      check_index("token", token, vocabulary);
    }
  }
  context.for_rows(out.rows, out.width, [&](int64_t row) {
    const int64_t token = *tokens.at<int64_t>(row);
    float* to = out.at(row);
    if (token < 0) {
      std::copy_n(given.at((-1 - token) * out.width), out.width, to);
      return;
    }
    const auto* panel = weights.at<typename Weights::Stored>(token / kPanelWidth);
    kind.read_column(to, out.width, panel, token % kPanelWidth);
  });
}

// A negative token gains the row of `given` that lies `offset` after its own.
void add_embeddings(Context& context, const View& x, const View& tokens, const View& given,
                    int64_t offset) {
  if (given.rows == 0) return;
  for (int64_t row = 0; row < x.rows; ++row) {
    const int64_t token = *tokens.at<int64_t>(row);
    if (token < 0) check_index("embedding", offset - 1 - token, given.rows / x.width);
  }
  context.for_rows(x.rows, x.width, [&](int64_t row) {
    const int64_t token = *tokens.at<int64_t>(row);
    if (token >= 0) return;
    const float* from = given.at((offset - 1 - token) * x.width);
    float* to = x.at(row);
    for (int64_t i = 0, left = x.width; left > 0; i += kLanes, left -= kLanes) {
      store_first(to + i, load_first(to + i, left) + load_first(from + i, left), left);
    }
  });
}
