// Causal attention over pages, for decoding and prefill alike.
//
// A span's queries for one KV head are numbered token by token, and within a token head by head.
// Neighbours are taken together, so keys and values are read once for all of them.
#pragma once

#include "attention_block.h"
#include "pages.h"

constexpr int64_t kQueryBlock = 48;
// With fewer query blocks than this for each thread, long contexts are split over the threads too.
constexpr int64_t kQueryBlocksPerThread = 4;
constexpr int64_t kMinSplitKeyBlocks = 3;
constexpr int64_t kMaxSplitBytes = 32 << 20;

struct QueryBlock {
  const Span* span;
  int64_t span_row;  // The span's first row in the step.
  int64_t kv_head, first, count;
};

template <typename T>
struct Attention {
  View out, q, cache;
  const int64_t* plan;
  Reach reach;
  const float* sinks;  // May be null.
  float scale;
  int64_t group, padded_dim, part_stride;

  int64_t position(const QueryBlock& block, int64_t query) const {
    return block.span->start + (block.first + query) / group;
  }

  int64_t first_key_block(const QueryBlock& block) const {
    return reach.first_key(position(block, 0)) / kKeyBlock;
  }

  int64_t key_blocks(const QueryBlock& block) const {
    return position(block, block.count - 1) / kKeyBlock + 1 - first_key_block(block);
  }

  // How many queries see any key before a block.
  int64_t seeing_before(const QueryBlock& block, int64_t key_block) const {
    if (!reach.window) return block.count;
    const int64_t tokens = key_block * kKeyBlock + reach.window - 1 - block.span->start;
    return std::clamp<int64_t>(tokens * group - block.first, 0, block.count);
  }

  // The first query that sees any of a block of keys.
  int64_t first_seeing(const QueryBlock& block, int64_t key_block) const {
    return std::max<int64_t>(0, (key_block * kKeyBlock - block.span->start) * group - block.first);
  }

  float* head_in(const View& view, const QueryBlock& block, int64_t query) const {
    const int64_t index = block.first + query;
    return view.at(block.span_row + index / group, block.kv_head * group + index % group);
  }

  void stage(const QueryBlock& block, Input<T>* queries) const {
    std::fill_n(queries, block.count * padded_dim, Input<T>{});
    for (int64_t query = 0; query < block.count; ++query) {
      stage_row(queries + query * padded_dim, head_in(q, block, query), q.width, scale);
    }
  }

  // Here and below, `index` counts from the first block of keys that the queries see.
  void attend(const QueryBlock& block, const Input<T>* queries, int64_t index, float* parts) const {
    const Span& span = *block.span;
    const int64_t key_block = first_key_block(block) + index;
    const KeyBlock<T> keys{history_of<T>(cache, plan + reach.table(span).offset, block.kv_head),
                           key_block * kKeyBlock, reach.first_key(span.start) / kPageSize,
                           (span.start + span.length - 1) / kPageSize};
    const bool sees_all = position(block, 0) + 1 >= keys.first + kKeyBlock &&
                          reach.first_key(position(block, block.count - 1)) <= keys.first;
    const int64_t end = seeing_before(block, key_block + 1);
    for (int64_t query = first_seeing(block, key_block); query < end;) {
      const int rows = next_tile_rows(end - query);
      Keys visible[kTileRows];
      for (int r = 0; r < rows; ++r) {
        visible[r] = {0, kKeyBlock};
        if (sees_all) continue;
        const int64_t last = position(block, query + r);
        visible[r].begin = std::max<int64_t>(0, reach.first_key(last) - keys.first);
        visible[r].end = std::min<int64_t>(kKeyBlock, last + 1 - keys.first);
      }
      attend_tile(keys, queries + query * padded_dim, rows, visible, parts + query * part_stride);
      query += rows;
    }
  }

  void merge(const QueryBlock& block, int64_t index, const float* parts, float* totals) const {
    const int64_t key_block = first_key_block(block) + index;
    const int64_t begun = seeing_before(block, key_block),
                  end = seeing_before(block, key_block + 1);
    for (int64_t query = first_seeing(block, key_block); query < begun; ++query) {
      merge_part(totals + query * part_stride, parts + query * part_stride, padded_dim);
    }
    std::copy(parts + begun * part_stride, parts + end * part_stride, totals + begun * part_stride);
  }

  void finish(const QueryBlock& block, const float* totals) const {
    for (int64_t query = 0; query < block.count; ++query) {
      const float* sink =
          sinks ? sinks + block.kv_head * group + (block.first + query) % group : nullptr;
      finish_part(head_in(out, block, query), totals + query * part_stride, out.width, sink);
    }
  }
};

template <typename T>
void attend_whole(Context& context, const Attention<T>& attention,
                  const std::vector<QueryBlock>& blocks) {
  const int64_t area = kQueryBlock * attention.part_stride;
  float* scratch = context.scratch.reserve<float>(context.pool.threads() * 3 * area);
  context.pool.run(blocks.size(), [&](int64_t piece, int thread) {
    const QueryBlock& block = blocks[piece];
    float *totals = scratch + thread * 3 * area, *parts = totals + area;
    auto* queries = reinterpret_cast<Input<T>*>(parts + area);
    attention.stage(block, queries);
    attention.attend(block, queries, 0, totals);
    for (int64_t index = 1; index < attention.key_blocks(block); ++index) {
      attention.attend(block, queries, index, parts);
      attention.merge(block, index, parts, totals);
    }
    attention.finish(block, totals);
  });
}

// Gives each query block `width` pieces, one for each block of keys, and `area` floats for each.
template <typename T>
void attend_split(Context& context, const Attention<T>& attention,
                  const std::vector<QueryBlock>& blocks, int64_t width, int64_t area) {
  const int64_t pieces = blocks.size() * width;
  float* parts = context.scratch.reserve<float>((pieces + context.pool.threads()) * area);
  context.pool.run(pieces, [&](int64_t piece, int thread) {
    const QueryBlock& block = blocks[piece / width];
    if (piece % width >= attention.key_blocks(block)) return;
    auto* queries = reinterpret_cast<Input<T>*>(parts + (pieces + thread) * area);
    attention.stage(block, queries);
    attention.attend(block, queries, piece % width, parts + piece * area);
  });
  context.pool.run(blocks.size(), [&](int64_t piece, int) {
    const QueryBlock& block = blocks[piece];
    float* totals = parts + piece * width * area;
    for (int64_t index = 1; index < attention.key_blocks(block); ++index) {
      attention.merge(block, index, totals + index * area, totals);
    }
    attention.finish(block, totals);
  });
}

template <typename T>
void attend(Context& context, const View& out, const View& q, const View& cache,
            const int64_t* plan, Reach reach, const float* sinks, float scale) {
  const int64_t dim = padded_dim_of(cache), group = q.heads / cache.heads;
  const Attention<T> attention{out,   q,     cache, plan, reach,
                               sinks, scale, group, dim,  part_size(dim)};
  std::vector<QueryBlock> blocks;
  int64_t longest = 0, tallest = 0;
  for (int64_t index = 0, row = 0; index < plan[0]; ++index) {
    const Span* span = spans_of(plan) + index;
    const int64_t queries = span->length * group;
    for (int64_t kv_head = 0; kv_head < cache.heads; ++kv_head) {
      for (int64_t first = 0; first < queries; first += kQueryBlock) {
        blocks.push_back({span, row, kv_head, first, std::min(kQueryBlock, queries - first)});
        longest = std::max(longest, attention.key_blocks(blocks.back()));
        tallest = std::max(tallest, blocks.back().count);
      }
    }
    row += span->length;
  }

  const int64_t threads = context.pool.threads(), count = blocks.size();
  const int64_t area = tallest * attention.part_stride;
  if (threads > 1 && count < kQueryBlocksPerThread * threads && longest >= kMinSplitKeyBlocks &&
      count * longest * area * int64_t{sizeof(float)} <= kMaxSplitBytes) {
    attend_split(context, attention, blocks, longest, area);
  } else {
    attend_whole(context, attention, blocks);
  }
}
