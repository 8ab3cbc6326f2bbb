// Shares out products with packed weights, whose few rows and many rows take different routines.
#pragma once

#include "product.h"

// A lone tile waits on memory, which serves several streams faster than one.
constexpr int kCodeStreams = 4;

struct Tiling {
  int64_t few_rows;    // The most that are multiplied in streams.
  int64_t tile_rows;   // Of more than that.
  int64_t block_rows;  // The most that stay in cache together.
};

// Each product has some rows, and `panels` panels. `few(product, first, end, apart)` takes every
// `apart`th panel from `first` to `end`, and `many(product, first_row, end_row, panel)` takes one.
template <typename Job, typename Few, typename Many>
void share_out(Context& context, Job* products, int64_t count, int64_t panels, Tiling tiling,
               const Few& few, const Many& many) {
  // The panels are cut into equal parts, so that threads finish together though pieces are large.
  const int64_t parts = ceil_div(context.pool.threads(), count);
  const int64_t apart = ceil_div(panels, parts * kCodeStreams);
  int64_t pieces = 0;
  for (Job* product = products; product < products + count; ++product) {
    const int64_t rows = product->rows;
    product->block_rows =
        rows_in_block(rows, tiling.block_rows, tiling.tile_rows, context.pool.threads());
    product->first_piece = pieces;
    pieces +=
        rows <= tiling.few_rows ? parts * apart : ceil_div(rows, product->block_rows) * panels;
  }
  const auto multiply_piece = [&](int64_t piece, int) {
    const auto begun = [piece](const Job& product) { return product.first_piece <= piece; };
    const Job& product = std::partition_point(products + 1, products + count, begun)[-1];
    piece -= product.first_piece;
    if (product.rows <= tiling.few_rows) {
      const int64_t part = piece / apart, first = panels * part / parts + piece % apart;
      return few(product, first, panels * (part + 1) / parts, apart);
    }
    const int64_t first_row = piece / panels * product.block_rows;
    many(product, first_row, std::min(product.rows, first_row + product.block_rows),
         piece % panels);
  };
  context.pool.run(pieces, multiply_piece, kPiecesAtOnce);
}
