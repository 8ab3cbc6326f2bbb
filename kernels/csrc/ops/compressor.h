// Pools runs of tokens into entries. A slot is `[series][3][width]`: for each entry that has begun,
// the highest gate so far, the sum of `exp(gate - highest)`, and the sum of the values weighed so.
#pragma once

#include "exp.h"
#include "slots.h"

// Some columns of a slot.
struct OpenEntries {
  static constexpr int kParts = 3;
  float* slot;
  int64_t width, columns;

  float* part(int64_t entry, int index) const { return slot + (entry * kParts + index) * width; }

  void clear(int64_t entry) const {
    std::fill_n(part(entry, 0), columns, std::numeric_limits<float>::lowest());
    for (int i = 1; i < kParts; ++i) std::fill_n(part(entry, i), columns, 0.0f);
  }

  void copy(int64_t entry, const float* from) const {
    for (int i = 0; i < kParts; ++i) {
      std::memmove(part(entry, i), from + i * width, columns * sizeof(float));
    }
  }

  void add(int64_t entry, const float* values, const float* gates, const float* bias) const {
    float *tops = part(entry, 0), *masses = part(entry, 1), *sums = part(entry, 2);
    for (int64_t i = 0, left = columns; left > 0; i += kLanes, left -= kLanes) {
      const Vec gate = load_first(gates + i, left) + load_first(bias + i, left);
      const Vec before = load_first(tops + i, left), top = larger(before, gate);
      const Vec fade = exp_nonpositive(before - top), weight = exp_nonpositive(gate - top);
      const Vec weighed = weight * load_first(values + i, left);
      store_first(tops + i, top, left);
      store_first(masses + i, mul_add(load_first(masses + i, left), fade, weight), left);
      store_first(sums + i, mul_add(load_first(sums + i, left), fade, weighed), left);
    }
  }

  // Gives the first entry, whose place the next one takes.
  void finish(float* out, int64_t entries) const {
    for (int64_t i = 0, left = columns; left > 0; i += kLanes, left -= kLanes) {
      const Vec sum = load_first(part(0, 2) + i, left);
      store_first(out + i, sum / load_first(part(0, 1) + i, left, 1), left);
    }
    for (int64_t entry = 1; entry < entries; ++entry) copy(entry - 1, part(entry, 0));
    clear(entries - 1);
  }
};

// `values` and `gates` are `[tokens, series, width]`, and `bias` is `[stride, series, width]`.
void compress(Context& context, const View& out, const View& values, const View& gates,
              const int64_t* plan, const View& bias, const View& cache) {
  constexpr int64_t kPieceColumns = 64;
  const std::vector<int64_t> rows = checked_span_rows(plan, cache);
  const int64_t series = values.heads, width = values.width, stride = bias.rows;
  const int64_t pieces = ceil_div(width, kPieceColumns);
  context.pool.run(plan[0] * pieces, [&](int64_t piece, int) {
    const Span& span = spans_of(plan)[piece / pieces];
    const int64_t first = piece % pieces * kPieceColumns;
    const int64_t columns = std::min(kPieceColumns, width - first);
    const OpenEntries open{cache.at(span.target) + first, width, columns};
    for (int64_t entry = 0; entry < series; ++entry) {
      if (span.source == kNowhere) {
        open.clear(entry);
      } else {
        open.copy(entry, cache.at(span.source) + entry * OpenEntries::kParts * width + first);
      }
    }
    for (int64_t token = 0; token < span.length; ++token) {
      const int64_t row = rows[piece / pieces] + token, place = (span.start + token) % stride;
      for (int64_t s = 0; s < series; ++s) {
        open.add(series - 1 - s, values.at(row, s) + first, gates.at(row, s) + first,
                 bias.at(place, s) + first);
      }
      if (place == stride - 1) {
        open.finish(out.at(row) + first, series);
      } else {
        std::fill_n(out.at(row) + first, columns, 0.0f);
      }
    }
  });
}
