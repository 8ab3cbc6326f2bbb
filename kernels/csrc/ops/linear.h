#pragma once

#include "weights.h"

template <typename Weights>
void linear(Context& context, const View& out, const View& x, const View& weights, const View& bias,
            Ending ending) {
  const int64_t stride = Weights::stride(x.width);
  auto* staged = context.scratch.reserve<typename Weights::Staged>(x.rows * stride);
  context.for_rows(x.rows, x.width,
                   [&](int64_t row) { Weights::stage(staged + row * stride, x.at(row), x.width); });
  const Output output{out.at(), out.width, out.row_stride};
  typename Weights::Job product{staged,    x.rows, x.width, weights.at<typename Weights::Stored>(),
                                bias.at(), output, ending};
  multiply(context, &product, 1, weights.rows);
}
