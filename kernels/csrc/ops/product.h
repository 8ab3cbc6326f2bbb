// Products with float32 or bfloat16 weights, for dense layers and experts alike.
//
// A matrix is `[panels][steps][kPanelWidth]` lanes. In a gated product, the first half of each
// panel is the gate. A bias is float32, with a value for each column of each panel.
#pragma once

#include "activation.h"
#include "tile.h"

// Rows are taken in blocks that stay in the second-level cache while the weights stream past.
constexpr int64_t kRowBlockBytes = 192 * 1024;
constexpr int64_t kMinRowBlock = 48;
constexpr int kPiecesAtOnce = 16;
constexpr int kStepBytes = 4 * kPanelWidth;
constexpr int kPrefetchBytes = 32 * kStepBytes;  // For a lone stream.

// The vector layer's `kPanelsAtOnce` has an entry for each height of tile. A few rows leave
// registers to spare and wait on memory, which serves several streams faster than one.
constexpr int kProductRows = std::extent_v<decltype(kPanelsAtOnce)>;

constexpr int panels_at_once(int64_t rows) {
  return rows <= kProductRows ? kPanelsAtOnce[rows - 1] : 1;
}

// What becomes of the sums as they are stored.
struct Ending {
  enum Kind { kPlain, kGated, kGeluGated, kClamped } kind = kPlain;
  float limit = 0, alpha = 0, shift = 0;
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
  const Input<T>* x;
  int64_t rows, width;
  const T* weights;
  const float* bias;  // May be null.
  Output out;
  Ending ending;
  int64_t stride = staged_stride<T>(width);  // Of `x`.
  int64_t first_piece = 0, block_rows = 0;   // Set by `multiply`.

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
                : Kind == Ending::kGeluGated
                    ? gelu_tanh(value) * up
                    : clamped_gate(value, up, ending.limit, ending.alpha, ending.shift);
      }
      store_first(to + i, value, left - i);
    }
  }
}

// Stores `[rows][kPanelWidth]` sums.
template <typename Job>
void finish_tile(const Job& product, const void* sums, int64_t first_row, int rows, int64_t panel) {
  const Ending::Kind kind = product.ending.kind;
  const auto finish = kind == Ending::kPlain       ? finish_rows<Ending::kPlain>
                      : kind == Ending::kGated     ? finish_rows<Ending::kGated>
                      : kind == Ending::kGeluGated ? finish_rows<Ending::kGeluGated>
                                                   : finish_rows<Ending::kClamped>;
  finish(static_cast<const float*>(sums), first_row, rows, panel, product.bias, product.out,
         product.ending);
}

// Fills `sums`, which is `[Streams][Rows][kPanelWidth]`, from one panel of each stream.
template <int Streams, int Rows, typename T>
TAILRACE_INLINE void sum_tiles(float* sums, const Product<T>& product, int64_t first_row,
                               const int64_t* panels, Prefetch prefetch) {
  const int64_t stride = product.stride, depth = product.steps() * kPerLane<T>;
  const Input<T>* x = product.x + first_row * stride;
  const T* columns[Streams][kTileVectors];
  TAILRACE_UNROLL for (int s = 0; s < Streams; ++s) {
    TAILRACE_UNROLL for (int v = 0; v < kTileVectors; ++v) {
      columns[s][v] = product.weights + panels[s] * depth * kPanelWidth + v * kLanes * kPerLane<T>;
    }
  }
#if defined(TAILRACE_HAS_WIDENING_TILE)
  if constexpr (Streams == 1 && std::is_same_v<T, Bf16>) {
    const char* ahead = reinterpret_cast<const char*>(columns[0][0]) + prefetch.offset;
    return sum_widening_tile<Rows>(sums, x, stride, columns[0][0], product.steps(), ahead,
                                   prefetch.stride);
  }
#endif
  Tile<Rows> tiles[Streams];
  TAILRACE_UNROLL for (int s = 0; s < Streams; ++s) clear(tiles[s]);
  for (int64_t k = 0; k < depth; k += kPerLane<T>, prefetch.offset += prefetch.stride) {
    TAILRACE_UNROLL for (int s = 0; s < Streams; ++s) {
      // With a constant lead, a stream needs no second pointer.
      const int64_t offset =
          Streams > 1 ? k * kPanelWidth * sizeof(T) + kStreamLeadBytes : prefetch.offset;
      const char* ahead = reinterpret_cast<const char*>(columns[s][0]) + offset;
      TAILRACE_UNROLL for (int line = 0; line < kStepBytes; line += kCacheLine) {
        __builtin_prefetch(ahead + line, 0, Streams > 1 ? kIntoFirstLevel : kIntoSecondLevel);
      }
      add_step(tiles[s], x + k, stride, columns[s], k * kPanelWidth);
    }
  }
  TAILRACE_UNROLL for (int s = 0; s < Streams; ++s) {
    store(sums + s * Rows * kPanelWidth, kPanelWidth, tiles[s]);
  }
}

template <typename T, int Streams, int Rows>
TAILRACE_OUTLINE void multiply_tile(const Product<T>& product, int64_t first_row,
                                    const int64_t* panels, Prefetch prefetch) {
  alignas(kCacheLine) float sums[Streams * Rows * kPanelWidth];
  sum_tiles<Streams, Rows>(sums, product, first_row, panels, prefetch);
  for (int s = 0; s < Streams; ++s) {
    finish_tile(product, sums + s * Rows * kPanelWidth, first_row, Rows, panels[s]);
  }
}

template <typename T, int Rows = 1>
void multiply_few_rows(const Product<T>& product, int64_t panels, int64_t piece) {
  if constexpr (panels_at_once(Rows + 1) > 1) {
    if (product.rows > Rows) return multiply_few_rows<T, Rows + 1>(product, panels, piece);
  }
  constexpr int kStreams = panels_at_once(Rows);
  const int64_t pieces = ceil_div(panels, kStreams);
  int64_t taken[kStreams];  // A stream that has run out repeats the first one's panel.
  for (int s = 0; s < kStreams; ++s) {
    taken[s] = piece + s * pieces < panels ? piece + s * pieces : piece;
  }
  multiply_tile<T, kStreams, Rows>(product, 0, taken, {});
}

template <typename T, int Rows = kProductRows>
void multiply_rows(const Product<T>& product, int64_t first_row, int64_t rows, int64_t panel,
                   Prefetch prefetch) {
  if constexpr (Rows > 1) {
    if (rows < Rows) return multiply_rows<T, Rows - 1>(product, first_row, rows, panel, prefetch);
  }
  multiply_tile<T, 1, Rows>(product, first_row, &panel, prefetch);
}

template <typename T>
void multiply_block(const Product<T>& product, int64_t panels, int64_t piece) {
  const int64_t panel = piece % panels, first_row = piece / panels * product.block_rows;
  const int64_t end_row = std::min(product.rows, first_row + product.block_rows);
  // A lone tile fetches just ahead of itself. Several share out the next panel, so that memory is
  // kept busy while they work on this one.
  int64_t tiles = ceil_div(end_row - first_row, kProductRows);
  Prefetch prefetch{tiles == 1 ? kPrefetchBytes : product.steps() * kStepBytes,
                    ceil_div(kStepBytes, tiles)};
  for (int64_t row = first_row; row < end_row; --tiles) {
    // Tiles are of nearly equal height, since a low one is slow.
    const int64_t left = end_row - row;
    const int64_t rows = left == tiles * kProductRows ? kProductRows : ceil_div(left, tiles);
    multiply_rows(product, row, rows, panel, prefetch);
    prefetch.offset += product.steps() * prefetch.stride;
    row += rows;
  }
}

// The rows of each block, of which `fitting` stay in cache. Where there are enough, each thread
// gets blocks of its own: those are the rows that it wrote in the last operation and reads in the
// next, and another core's cache can be further away than memory.
int64_t rows_in_block(int64_t rows, int64_t fitting, int64_t tile_rows, int threads) {
  int64_t blocks = ceil_div(rows, fitting);
  if (rows >= threads * kMinRowBlock) blocks = round_up(blocks, threads);
  return round_up(ceil_div(rows, blocks), tile_rows);
}

// Shares the products out over the threads together. Each has some rows, and `panels` panels.
template <typename T>
void multiply(Context& context, Product<T>* products, int64_t count, int64_t panels) {
  int64_t pieces = 0;
  for (Product<T>* product = products; product < products + count; ++product) {
    const int64_t rows = product->rows;
    const int64_t fitting = kRowBlockBytes / (staged_stride<T>(product->width) * sizeof(Input<T>));
    product->block_rows =
        rows_in_block(rows, std::max(fitting, kMinRowBlock), kProductRows, context.pool.threads());
    product->first_piece = pieces;
    pieces += ceil_div(rows, product->block_rows) * ceil_div(panels, panels_at_once(rows));
  }
  const auto multiply_piece = [&](int64_t piece, int) {
    const auto begun = [piece](const Product<T>& product) { return product.first_piece <= piece; };
    const Product<T>& product = std::partition_point(products + 1, products + count, begun)[-1];
    const auto run = panels_at_once(product.rows) > 1 ? multiply_few_rows<T> : multiply_block<T>;
    run(product, panels, piece - product.first_piece);
  };
  context.pool.run(pieces, multiply_piece, kPiecesAtOnce);
}
