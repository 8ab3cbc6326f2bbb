// How quantised weights are laid out for integer products.
//
// A matrix is `[panels][groups]` blocks. As in tile.h, each column has a 32-bit lane in each step.
// Byte `j` of step `s` stands for input `s + 8 * j` of the group, an order in which activations are
// rounded without shuffles. Codes of 4 bits keep two steps in a lane, the first in the low halves.
#pragma once

#include "tile.h"

constexpr int kGroup = 32;
constexpr int kGroupSteps = kGroup / 4;

template <int Bits>
struct CodeBlock {
  static constexpr int kStepsPerLane = 8 / Bits;
  static constexpr int kOffset = Bits == 8 ? kByteOffset : 8;  // Added to every code.
  // Of each half of a group. kernels/interface/packed.py keeps 8-bit codes within it.
  static constexpr float kMaxNorm = Bits == 8 ? 200 : 32;

  uint8_t lanes[kGroupSteps / kStepsPerLane][kPanelWidth][4];
  Bf16 scales[kPanelWidth];  // A lane holds those of two vectors.

  TAILRACE_INLINE Words step(int s, int vector) const {
    const Words words = load<Words>(lanes[s / kStepsPerLane][vector * kLanes]);
    if constexpr (Bits == 8) return words;
    return (s % 2 ? words >> 4 : words) & 0x0F0F0F0Fu;
  }

  TAILRACE_INLINE Vec scale_vector(int vector) const {
    const Words pairs = load<Words>(scales + vector / 2 * 2 * kLanes);
    return (Vec)(vector % 2 ? pairs & 0xFFFF0000u : pairs << 16);
  }

  static constexpr int scale_index(int column) {
    return column / (2 * kLanes) * 2 * kLanes + column % kLanes * 2 + column / kLanes % 2;
  }

  // `codes` are one group's, as kernels/interface/packed.py stores them.
  void set(int column, const uint8_t* codes, Bf16 scale) {
    scales[scale_index(column)] = scale;
    TAILRACE_UNROLL for (int s = 0; s < kGroupSteps / kStepsPerLane; ++s) {
      uint32_t lane = 0;
      TAILRACE_UNROLL for (int j = 0; j < 4; ++j) lane |= uint32_t{codes[s + Bits * j]} << 8 * j;
      if constexpr (Bits == 8) lane ^= kOffset * 0x01010101u;
      __builtin_memcpy(lanes[s][column], &lane, sizeof lane);
    }
  }

  float weight(int column, int input) const {
    const int s = input % kGroupSteps;
    const int byte = lanes[s / kStepsPerLane][column][input / kGroupSteps];
    const auto code = static_cast<int8_t>((Bits == 8 ? byte : byte >> s % 2 * 4 & 15) - kOffset);
    return code * to_float(scales[scale_index(column)]);
  }
};

// Fills `share` columns of each panel. The others keep a scale of zero. The operands are bytes.
template <int Bits>
void pack_codes(Context& context, const View& packed, const View& codes, const View& scales,
                int64_t first_column, int64_t share) {
  context.for_rows(packed.rows, share * codes.width, [&](int64_t panel) {
    auto* blocks = reinterpret_cast<CodeBlock<Bits>*>(packed.at<uint8_t>(panel));
    const int64_t first_row = panel * share, columns = std::min(share, codes.rows - first_row);
    for (int64_t group = 0; group < codes.width * 8 / Bits / kGroup; ++group) {
      for (int c = 0; c < columns; ++c) {
        const uint8_t* from = codes.at<uint8_t>(first_row + c) + group * kGroup * Bits / 8;
        const uint8_t* scale = scales.at<uint8_t>(first_row + c) + group * sizeof(Bf16);
        blocks[group].set(first_column + c, from, load<Bf16>(scale));
      }
    }
  });
}
