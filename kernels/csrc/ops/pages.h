// The layout of the KV cache, and appending to it.
//
// A cache is `[pages][kv_heads]` blocks, each of keys and then values. Both are right-hand matrices
// of a tile: keys have a lane for each token, and values a lane for each element of the head, which
// is padded to a multiple of 16.
#pragma once

#include "tile.h"

static_assert(kPageSize % kLanes == 0, "a vector of keys must lie within one page");

// One sequence's pages, for one KV head.
template <typename T>
struct History {
  T* base;
  const int64_t* pages;
  int64_t page_stride, padded_dim;

  T* keys(int64_t page) const { return base + pages[page] * page_stride; }
  T* values(int64_t page) const { return keys(page) + kPageSize * padded_dim; }

  // The row of lanes that holds a token's value, in place `token % kPerLane<T>`.
  T* value_lanes(int64_t token) const {
    return values(token / kPageSize) + token % kPageSize / kPerLane<T> * kPerLane<T> * padded_dim;
  }
};

int64_t padded_dim_of(const View& cache) { return cache.width / (2 * kPageSize); }

template <typename T>
History<T> history_of(const View& cache, const int64_t* pages, int64_t kv_head) {
  return {cache.at<T>(0, kv_head), pages, cache.row_stride, padded_dim_of(cache)};
}

// How far back a layer's tokens see, and so which of a span's tables and pages it uses.
struct Reach {
  int64_t window;  // Zero for none.

  const PageTable& table(const Span& span) const { return window ? span.window_pages : span.pages; }

  int64_t first_key(int64_t position) const {
    return window ? std::max<int64_t>(0, position + 1 - window) : 0;
  }
};

void check_pages(const int64_t* plan, const Span& span, Reach reach, int64_t pages) {
  const PageTable& table = reach.table(span);
  const int64_t end = ceil_div(span.start + span.length, kPageSize);
  if (table.size < end) {
    throw std::invalid_argument(std::to_string(table.size) + " pages cannot hold " +
                                std::to_string(span.length) + " tokens after " +
                                std::to_string(span.start));
  }
  for (int64_t page = reach.first_key(span.start) / kPageSize; page < end; ++page) {
    check_index("page", plan[table.offset + page], pages);
  }
}

template <typename T>
void append_token(const History<T>& history, int64_t token, const float* key, const float* value,
                  int64_t head_dim) {
  constexpr int kParts = kPerLane<T>;
  T* key_lane = history.keys(token / kPageSize) + token % kPageSize * kParts;
  T* value_part = history.value_lanes(token) + token % kParts;
  for (int64_t i = 0; i < history.padded_dim; i += kParts) {
    for (int part = 0; part < kParts; ++part) {
      const bool padding = i + part >= head_dim;
      store(key_lane + i * kPageSize + part, padding ? 0.0f : key[i + part]);
      store(value_part + (i + part) * kParts, padding ? 0.0f : value[i + part]);
    }
  }
}

template <typename T>
void append(Context& context, const View& k, const View& v, const View& cache, const int64_t* plan,
            Reach reach) {
  struct Place {
    const int64_t* pages;
    int64_t token;
  };
  Place* places = context.scratch.reserve<Place>(k.rows);
  Place* place = places;
  for (int64_t index = 0; index < plan[0]; ++index) {
    const Span& span = spans_of(plan)[index];
    check_pages(plan, span, reach, cache.rows);
    for (int64_t token = span.start; token < span.start + span.length; ++token) {
      *place++ = {plan + reach.table(span).offset, token};
    }
  }
  // A key is scattered over many cache lines, so a row costs far more than its width.
  constexpr int kScatterCost = 8;
  context.for_rows(k.rows, kScatterCost * k.heads * k.width, [&](int64_t row) {
    for (int64_t head = 0; head < k.heads; ++head) {
      append_token(history_of<T>(cache, places[row].pages, head), places[row].token,
                   k.at(row, head), v.at(row, head), k.width);
    }
  });
}
