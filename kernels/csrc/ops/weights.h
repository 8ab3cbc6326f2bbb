// The kinds of weights. Dense layers, experts and embeddings are written once over them.
#pragma once

#include "integer_product.h"
#include "product.h"

template <typename T>
struct PlainWeights {
  using Stored = T;
  using Staged = Input<T>;
  using Job = Product<T>;

  static int64_t stride(int64_t width) { return staged_stride<T>(width); }
  static void stage(Staged* to, const float* from, int64_t width) { stage_row(to, from, width); }

  static void read_column(float* to, int64_t width, const T* panel, int column) {
    constexpr int kParts = kPerLane<T>;
    for (int64_t i = 0; i < width; ++i) {
      to[i] = to_float(panel[(i / kParts * kPanelWidth + column) * kParts + i % kParts]);
    }
  }
};

template <int Bits>
struct QuantisedWeights {
  using Stored = uint8_t;
  using Staged = Rounded;
  using Job = IntegerProduct<Bits>;

  static int64_t stride(int64_t width) { return ceil_div(width, kGroup); }
  static void stage(Staged* to, const float* from, int64_t width) {
    round_row<Bits>(to, from, width);
  }

  static void read_column(float* to, int64_t width, const uint8_t* panel, int column) {
    const auto* blocks = reinterpret_cast<const CodeBlock<Bits>*>(panel);
    for (int64_t i = 0; i < width; ++i) to[i] = blocks[i / kGroup].weight(column, i % kGroup);
  }
};
