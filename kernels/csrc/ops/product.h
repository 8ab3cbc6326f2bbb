// Products with packed weights, for dense layers and experts alike.
//
// A matrix is `[panels][steps][kPanelWidth]` lanes. In a gated product, the first half of each
// panel is the gate. A bias is float32, with a value for each column of each panel.
#pragma once

#include "activation.h"
#include "tile.h"

// Rows are taken in blocks that stay in the second-level cache while the weights stream past.
constexpr int64_t kRowBlockBytes = 192 * 1024;
constexpr int64_t kMinRowBlock = 48;
constexpr int kStepBytes = 4 * kPanelWidth;
constexpr int kPrefetchBytes = 32 * kStepBytes;  // In flight, over all streams.

// A few rows leave registers to spare and wait on memory, which serves two streams faster than one.
constexpr int kFewRows = kTileRows / 2;
constexpr int kFewRowStreams = 2;

// What becomes of the sums as they are stored.
struct Ending {
  enum Kind { kPlain, kGated, kClamped } kind = kPlain;
  float limit = 0, alpha = 0;
};

struct Output {
  float* base;
  int64_t width, stride;
  const int64_t* offsets = nullptr;  // Of each row, if they are scattered.

  float* row(int64_t index) const { return base + (offsets ? offsets[index] : index * stride); }
};

// An odd number of cache lines keeps a tile's rows from competing for one cache set.
template <typename T>
int64_t staged_stride(int64_t width) {
  constexpr int64_t kPerLine = kCacheLine / sizeof(Input<T>);
  return (ceil_div(width, kPerLine) | 1) * kPerLine;
}

template <typename T>
struct Product {
  const Input<T>* x;  // Staged.
  int64_t rows, width;
  const T* weights;
  const float* bias;  // May be null.
  Output out;
  Ending ending;
  int64_t first_piece = 0, block_rows = 0;  // Set by `multiply`.

  int64_t steps() const { return ceil_div(width, kPerLane<T>); }
};

constexpr int kIntoFirstLevel = 3, kIntoSecondLevel = 2;

struct Prefetch {
  int64_t offset, stride;  // In bytes: from the panel's start, and for each step.
};

template <Ending::Kind Kind>
void finish_rows(const float* sums, int64_t first_row, int rows, int64_t panel, const float* bias,
                 const Output& out, const Ending& ending) {
  constexpr int kWidth = Kind == Ending::kPlain ? kPanelWidth : kPanelWidth / 2;
  const int64_t left = out.width - panel * kWidth;
  for (int r = 0; r < rows; ++r, sums += kPanelWidth) {
    float* to = out.row(first_row + r) + panel * kWidth;
    TAILRACE_UNROLL for (int i = 0; i < kWidth; i += kLanes) {
      Vec value = load(sums + i);
      if (bias) value += load(bias + panel * kPanelWidth + i);
      if constexpr (Kind != Ending::kPlain) {
        Vec up = load(sums + kWidth + i);
        if (bias) up += load(bias + panel * kPanelWidth + kWidth + i);
        value = Kind == Ending::kGated ? silu(value) * up
                                       : clamped_gate(value, up, ending.limit, ending.alpha);
      }
      store_first(to + i, value, left - i);
    }
  }
}

// Multiplies the same rows with one panel from each of several streams.
template <typename T, int Streams, int Rows>
TAILRACE_OUTLINE void multiply_tile(const Product<T>& product, int64_t first_row, int rows,
                                    const int64_t* panels, Prefetch prefetch) {
  if constexpr (Rows > 1) {
    if (rows < Rows) {
      return multiply_tile<T, Streams, Rows - 1>(product, first_row, rows, panels, prefetch);
    }
  }
  const int64_t stride = staged_stride<T>(product.width), depth = product.steps() * kPerLane<T>;
  const Input<T>* x = product.x + first_row * stride;
  const T* columns[Streams][kTileVectors];
  Tile<Rows> tiles[Streams];
  TAILRACE_UNROLL for (int s = 0; s < Streams; ++s) {
    clear(tiles[s]);
    TAILRACE_UNROLL for (int v = 0; v < kTileVectors; ++v) {
      columns[s][v] = product.weights + panels[s] * depth * kPanelWidth + v * kLanes * kPerLane<T>;
    }
  }
  for (int64_t k = 0; k < depth; k += kPerLane<T>, prefetch.offset += prefetch.stride) {
    TAILRACE_UNROLL for (int s = 0; s < Streams; ++s) {
      const char* ahead = reinterpret_cast<const char*>(columns[s][0]) + prefetch.offset;
      TAILRACE_UNROLL for (int line = 0; line < kStepBytes; line += kCacheLine) {
        __builtin_prefetch(ahead + line, 0, Streams > 1 ? kIntoFirstLevel : kIntoSecondLevel);
      }
      add_step(tiles[s], x + k, stride, columns[s], k * kPanelWidth);
    }
  }
  alignas(kCacheLine) float sums[Streams][Rows * kPanelWidth];
  TAILRACE_UNROLL for (int s = 0; s < Streams; ++s) store(sums[s], kPanelWidth, tiles[s]);
  const Ending::Kind kind = product.ending.kind;
  const auto finish = kind == Ending::kPlain   ? finish_rows<Ending::kPlain>
                      : kind == Ending::kGated ? finish_rows<Ending::kGated>
                                               : finish_rows<Ending::kClamped>;
  for (int s = 0; s < Streams; ++s) {
    finish(sums[s], first_row, Rows, panels[s], product.bias, product.out, product.ending);
  }
}

template <typename T>
void multiply_few_rows(const Product<T>& product, int64_t panels, int64_t piece) {
  const int64_t pieces = ceil_div(panels, kFewRowStreams);
  int64_t taken[kFewRowStreams];  // A stream that has run out repeats the first one's panel.
  for (int s = 0; s < kFewRowStreams; ++s) {
    taken[s] = piece + s * pieces < panels ? piece + s * pieces : piece;
  }
  multiply_tile<T, kFewRowStreams, kFewRows>(product, 0, product.rows, taken,
                                             {kPrefetchBytes / kFewRowStreams, kStepBytes});
}

template <typename T>
void multiply_block(const Product<T>& product, int64_t panels, int64_t piece) {
  const int64_t panel = piece % panels, first_row = piece / panels * product.block_rows;
  const int64_t end_row = std::min(product.rows, first_row + product.block_rows);
  // A lone tile fetches just ahead of itself. Several share out the next panel, so that memory is
  // kept busy while they work on this one.
  const int64_t tiles = ceil_div(end_row - first_row, kTileRows);
  Prefetch prefetch{tiles == 1 ? kPrefetchBytes : product.steps() * kStepBytes,
                    ceil_div(kStepBytes, tiles)};
  for (int64_t row = first_row; row < end_row;) {
    const int rows = next_tile_rows(end_row - row);
    multiply_tile<T, 1, kTileRows>(product, row, rows, &panel, prefetch);
    prefetch.offset += product.steps() * prefetch.stride;
    row += rows;
  }
}

// Shares the products out over the threads together. Each has some rows, and `panels` panels.
template <typename T>
void multiply(Context& context, Product<T>* products, int64_t count, int64_t panels) {
  int64_t pieces = 0;
  for (Product<T>* product = products; product < products + count; ++product) {
    const int64_t rows = product->rows;
    const int64_t fitting = kRowBlockBytes / (staged_stride<T>(product->width) * sizeof(Input<T>));
    const int64_t blocks = ceil_div(rows, std::max(fitting, kMinRowBlock));
    product->block_rows = round_up(ceil_div(rows, blocks), kTileRows);
    product->first_piece = pieces;
    pieces += rows <= kFewRows ? ceil_div(panels, kFewRowStreams)
                               : ceil_div(rows, product->block_rows) * panels;
  }
  context.pool.run(pieces, [&](int64_t piece, int) {
    const auto begun = [piece](const Product<T>& product) { return product.first_piece <= piece; };
    const Product<T>& product = std::partition_point(products + 1, products + count, begun)[-1];
    const auto run = product.rows <= kFewRows ? multiply_few_rows<T> : multiply_block<T>;
    run(product, panels, piece - product.first_piece);
  });
}
