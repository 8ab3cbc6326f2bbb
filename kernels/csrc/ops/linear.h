#pragma once

#include "product.h"

template <typename T>
void linear(Context& context, const View& out, const View& x, const View& weights, const View& bias,
            Ending ending) {
  const int64_t stride = staged_stride<T>(x.width);
  Input<T>* staged = context.scratch.reserve<Input<T>>(x.rows * stride);
  context.for_rows(x.rows, x.width,
                   [&](int64_t row) { stage_row(staged + row * stride, x.at(row), x.width); });
  const Output output{out.at(), out.width, out.row_stride};
  Product<T> product{staged, x.rows, x.width, weights.at<T>(), bias.at(), output, ending};
  multiply(context, &product, 1, weights.rows);
}
