// Lays a matrix out as product.h reads it. Padding is not written, and must be zero already.
#pragma once

#include "tile.h"

// `matrix` is `[outputs, inputs, 1]`, with any strides. It fills `share` columns of each panel.
template <typename T, typename From>
void pack_from(Context& context, const View& packed, const View& matrix, int64_t first_column,
               int64_t share) {
  constexpr int kParts = kPerLane<T>;
  context.for_rows(packed.rows, share * matrix.heads, [&](int64_t panel) {
    const int64_t columns = std::min(share, matrix.rows - panel * share);
    const int64_t inputs = matrix.heads, across = matrix.row_stride, along = matrix.head_stride;
    const From* from = matrix.at<From>(panel * share);
    T* to = packed.at<T>(panel) + first_column * kParts;
    int64_t k = 0;
    if (std::is_same_v<T, From> && along == 1) {
      for (; k + kParts <= inputs; k += kParts) {
        TAILRACE_UNROLL for (int64_t c = 0; c < columns; ++c) {
          __builtin_memcpy(to + k * kPanelWidth + c * kParts, from + c * across + k, 4);
        }
      }
    }
    for (; k < inputs; ++k) {
      T* lanes = to + (k - k % kParts) * kPanelWidth + k % kParts;
      for (int64_t c = 0; c < columns; ++c) {
        const From value = load<From>(from + c * across + k * along);
        if constexpr (std::is_same_v<T, From>) {
          lanes[c * kParts] = value;
        } else {
          store(lanes + c * kParts, to_float(value));
        }
      }
    }
  });
}

template <typename T>
void pack(Context& context, const View& packed, const View& matrix, Format format,
          int64_t first_column, int64_t share) {
  const auto run = format == Format::kFloat32    ? pack_from<T, float>
                   : format == Format::kBfloat16 ? pack_from<T, Bf16>
                                                 : pack_from<T, F16>;
  run(context, packed, matrix, first_column, share);
}
