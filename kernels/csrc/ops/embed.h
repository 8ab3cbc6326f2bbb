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
