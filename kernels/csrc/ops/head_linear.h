// A product for each head, with a matrix of its own. `weights` is `[heads][panels][values]`.
#pragma once

#include "product.h"

constexpr int64_t kHeadWaveBytes = 16 << 20;  // Bounds the staged rows of a long prompt.

template <typename T>
void head_linear(Context& context, const View& out, const View& x, const View& weights) {
  const int64_t stride = staged_stride<T>(x.width);
  const int64_t wave = std::max<int64_t>(kMinRowBlock, kHeadWaveBytes / (4 * x.heads * stride));
  for (int64_t first = 0; first < x.rows; first += wave) {
    const int64_t rows = std::min(wave, x.rows - first);
    auto* staged = context.scratch.reserve<Input<T>>(x.heads * rows * stride);
    context.for_rows(x.heads * rows, x.width, [&](int64_t index) {
      stage_row(staged + index * stride, x.at(first + index % rows, index / rows), x.width);
    });
    std::vector<Product<T>> products;
    for (int64_t head = 0; head < x.heads; ++head) {
      const Output own{out.at(first, head), out.width, out.row_stride};
      products.push_back(
          {staged + head * rows * stride, rows, x.width, weights.at<T>(head), nullptr, own, {}});
    }
    multiply(context, products.data(), x.heads, weights.heads);
  }
}
