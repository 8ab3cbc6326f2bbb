// The inner loop of products with plain weights, and the layout that keys and values share.
//
// The right-hand matrix is stored in 32-bit lanes, one for each column. A lane holds one float32,
// or two bfloat16 that are neighbours along the axis that is summed over. One "step" of that axis
// is a row of lanes.
#pragma once

constexpr int kPanelWidth = kTileVectors * kLanes;

template <typename T>
constexpr int kPerLane = 4 / sizeof(T);

// The type of the left-hand matrix, when the right-hand one holds `T`.
#if defined(TAILRACE_HAS_DOT_PAIRS)
template <typename T>
using Input = T;
#else
template <typename T>
using Input = float;
#endif

// The values in place `part` of a vector of lanes.
TAILRACE_INLINE Vec widen(const float* lanes, int) { return load(lanes); }

TAILRACE_INLINE Vec widen(const Bf16* lanes, int part) {
  const Words pairs = load<Words>(lanes);
  return (Vec)(part == 0 ? pairs << 16 : pairs & 0xFFFF0000u);
}

// Writes `scale * from` as a row of a left-hand matrix, with zeros up to a whole vector.
template <typename In>
void stage_row(In* to, const float* from, int64_t width, float scale = 1) {
  for (int64_t i = 0; i < width; i += kLanes)
    store(to + i, load_first(from + i, width - i) * scale);
}

// A block of the result, in registers. Each sum is taken in order and touches no other row, so a
// row's result does not depend on the tile that it falls in.
template <int Rows>
struct Tile {
  Vec sums[Rows][kTileVectors];
};

template <int Rows>
TAILRACE_INLINE void clear(Tile<Rows>& tile) {
  TAILRACE_UNROLL for (int r = 0; r < Rows; ++r) {
    TAILRACE_UNROLL for (int v = 0; v < kTileVectors; ++v) tile.sums[r][v] = Vec{};
  }
}

template <int Rows>
TAILRACE_INLINE void store(float* to, int64_t stride, const Tile<Rows>& tile) {
  TAILRACE_UNROLL for (int r = 0; r < Rows; ++r) {
    TAILRACE_UNROLL for (int v = 0; v < kTileVectors; ++v) {
      store(to + r * stride + v * kLanes, tile.sums[r][v]);
    }
  }
}

// Adds one step. The lanes of the tile's vector `v` are at `right[v] + offset`.
template <int Rows, typename T>
TAILRACE_INLINE void add_step(Tile<Rows>& tile, const float* left, int64_t left_stride,
                              const T* const* right, int64_t offset) {
  TAILRACE_UNROLL for (int part = 0; part < kPerLane<T>; ++part) {
    Vec columns[kTileVectors];
    TAILRACE_UNROLL for (int v = 0; v < kTileVectors; ++v) {
      columns[v] = widen(right[v] + offset, part);
    }
    TAILRACE_UNROLL for (int r = 0; r < Rows; ++r) {
      const Vec factor = splat(left[r * left_stride + part]);
      TAILRACE_UNROLL for (int v = 0; v < kTileVectors; ++v) {
        tile.sums[r][v] = mul_add(factor, columns[v], tile.sums[r][v]);
      }
    }
  }
}

#if defined(TAILRACE_HAS_DOT_PAIRS)
template <int Rows>
TAILRACE_INLINE void add_step(Tile<Rows>& tile, const Bf16* left, int64_t left_stride,
                              const Bf16* const* right, int64_t offset) {
  Words columns[kTileVectors];
  TAILRACE_UNROLL for (int v = 0; v < kTileVectors; ++v) {
    columns[v] = load<Words>(right[v] + offset);
  }
  TAILRACE_UNROLL for (int r = 0; r < Rows; ++r) {
    const Words factors = splat_word(load<uint32_t>(left + r * left_stride));
    TAILRACE_UNROLL for (int v = 0; v < kTileVectors; ++v) {
      tile.sums[r][v] = dot_pairs(factors, columns[v], tile.sums[r][v]);
    }
  }
}
#endif

// The whole product with a float32 panel, which is `[steps][kPanelWidth]`.
template <int Rows>
TAILRACE_INLINE void multiply_panel(Tile<Rows>& tile, const float* left, int64_t stride,
                                    const float* panel, int64_t steps) {
  const float* columns[kTileVectors];
  TAILRACE_UNROLL for (int v = 0; v < kTileVectors; ++v) columns[v] = panel + v * kLanes;
  clear(tile);
  for (int64_t i = 0; i < steps; ++i) add_step(tile, left + i, stride, columns, i * kPanelWidth);
}
