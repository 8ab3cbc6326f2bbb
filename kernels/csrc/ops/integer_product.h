// Products of rounded activations with quantised weights. Each group is summed exactly, in
// integers, and the groups are added up in order in float32.
//
// The vector layer gives `dot_bytes(codes, inputs, sums)`, which adds the four products of each
// lane's bytes to that lane, and `whole_sums`, which reads the result. Inputs are signed, and codes
// of 8 bits have `kByteOffset` added. With `kSplitSums` a lane is two sums of 16 bits: see round.h.
#pragma once

#include "round.h"
#include "streams.h"

template <int Bits>
struct IntegerProduct {
  const Rounded* x;
  int64_t rows, width;
  const uint8_t* weights;
  const float* bias;  // May be null.
  Output out;
  Ending ending;
  int64_t first_piece = 0, block_rows = 0;  // Set by `share_out`.

  int64_t groups() const { return ceil_div(width, kGroup); }
  const CodeBlock<Bits>* panel(int64_t index) const {
    return reinterpret_cast<const CodeBlock<Bits>*>(weights) + index * groups();
  }
};

template <int Bits, int Rows>
TAILRACE_INLINE void add_group(Tile<Rows>& totals, const Rounded* x, int64_t stride,
                               const CodeBlock<Bits>& block) {
  Words sums[Rows][kTileVectors];
  TAILRACE_UNROLL for (int s = 0; s < kGroupSteps; ++s) {
    Words codes[kTileVectors];
    TAILRACE_UNROLL for (int v = 0; v < kTileVectors; ++v) codes[v] = block.step(s, v);
    TAILRACE_UNROLL for (int r = 0; r < Rows; ++r) {
      const Words inputs = splat_word(x[r * stride].steps[s]);
      TAILRACE_UNROLL for (int v = 0; v < kTileVectors; ++v) {
        sums[r][v] = dot_bytes(codes[v], inputs, s ? sums[r][v] : splat_word(x[r * stride].start));
      }
    }
  }
  TAILRACE_UNROLL for (int r = 0; r < Rows; ++r) {
    TAILRACE_UNROLL for (int v = 0; v < kTileVectors; ++v) {
      const Vec sum = __builtin_convertvector(whole_sums(sums[r][v]), Vec);
      Vec& total = totals.sums[r][v];
      total = mul_add(sum, block.scale_vector(v) * x[r * stride].scale, total);
    }
  }
}

// With each group, fetches `lines` cache lines more from `ahead`.
template <int Bits, int Rows>
TAILRACE_OUTLINE void multiply_rounded_tile(const IntegerProduct<Bits>& product, int64_t first_row,
                                            int rows, int64_t panel, const char* ahead, int lines) {
  if constexpr (Rows > 1) {
    if (rows < Rows) {
      return multiply_rounded_tile<Bits, Rows - 1>(product, first_row, rows, panel, ahead, lines);
    }
  }
  const int64_t groups = product.groups();
  const Rounded* x = product.x + first_row * groups;
  const CodeBlock<Bits>* blocks = product.panel(panel);
  Tile<Rows> totals;
  clear(totals);
  for (int64_t g = 0; g < groups; ++g) {
    for (int line = 0; line < lines; ++line, ahead += kCacheLine) {
      __builtin_prefetch(ahead, 0, kByteStreams ? kIntoSecondLevel : kIntoFirstLevel);
    }
    add_group(totals, x + g, groups, blocks[g]);
  }
  alignas(kCacheLine) float sums[Rows * kPanelWidth];  // Or the loop would keep storing the totals.
  store(sums, kPanelWidth, totals);
  finish_tile(product, sums, first_row, Rows, panel);
}

// Asking for lines ahead would only disturb the processor's own prefetching.
template <int Bits, int Rows>
TAILRACE_OUTLINE void multiply_streams(const IntegerProduct<Bits>& product, int64_t first,
                                       int64_t end, int64_t apart) {
  if constexpr (Rows > 1) {
    if (product.rows < Rows) return multiply_streams<Bits, Rows - 1>(product, first, end, apart);
  }
  const int64_t groups = product.groups(), streams = ceil_div(end - first, apart);
  const CodeBlock<Bits>* blocks = product.panel(first);
  Tile<Rows> totals[kCodeStreams];
  TAILRACE_UNROLL for (int s = 0; s < kCodeStreams; ++s) clear(totals[s]);
  for (int64_t g = 0; g < groups; ++g) {
    for (int s = 0; s < streams; ++s) {
      add_group(totals[s], product.x + g, groups, blocks[s * apart * groups + g]);
    }
  }
  for (int s = 0; s < streams; ++s) finish_tile(product, &totals[s], 0, Rows, first + s * apart);
}

template <int Bits>
void multiply_rounded_block(const IntegerProduct<Bits>& product, int64_t first_row, int64_t end_row,
                            int64_t panel) {
  int64_t tiles = ceil_div(end_row - first_row, kByteTileRows);
  // A lone tile fetches just ahead of itself. Several share out the next panel, so that memory is
  // kept busy while they work on this one.
  const int lines = ceil_div(sizeof(CodeBlock<Bits>), tiles * kCacheLine);
  const char* ahead = tiles == 1
                          ? reinterpret_cast<const char*>(product.panel(panel)) + kPrefetchBytes
                          : reinterpret_cast<const char*>(product.panel(panel + 1));
  const char* const last = ahead + product.groups() * sizeof(CodeBlock<Bits>);
  for (int64_t row = first_row; row < end_row; --tiles) {
    const int rows = tiles > 3 ? kByteTileRows : ceil_div(end_row - row, tiles);
    multiply_rounded_tile<Bits, kByteTileRows>(product, row, rows, panel, ahead,
                                               ahead < last ? lines : 0);
    ahead += product.groups() * lines * kCacheLine;
    row += rows;
  }
}

// Shares the products, which are of one width, out over the threads together.
template <int Bits>
void multiply(Context& context, IntegerProduct<Bits>* products, int64_t count, int64_t panels) {
  const int64_t fitting = kRowBlockBytes / (products->groups() * sizeof(Rounded));
  const Tiling tiling{kByteStreams ? kByteTileRows : 0, kByteTileRows,
                      std::max(fitting, kMinRowBlock)};
  share_out(context, products, count, panels, tiling, multiply_streams<Bits, kByteTileRows>,
            multiply_rounded_block<Bits>);
}
