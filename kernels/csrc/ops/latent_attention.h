// Attention over latent pages: to all that a token sees of them, or to a list of entries.
//
// All heads share an entry, so the products far outweigh a copy. Each block of entries is therefore
// gathered into the layout of pages.h, where the tiles of ordinary attention read it. Blocks are
// merged in order, whichever threads took them.
#pragma once

#include "append.h"
#include "attention_block.h"
#include "attention_work.h"
#include "latent_pages.h"

constexpr int64_t kLatentQueries = 384;  // For which one gathered block serves, if heads are fewer.
constexpr int64_t kBlocksPerThread = 4;  // Between two merges, where threads share a context.

template <typename T>
struct LatentSource {
  LatentCache<T> cache;
  View chosen;  // May be left out.
};

template <typename T>
class LatentAttention {
 public:
  // `q_rope` may be left out, and `sinks` may be null.
  LatentAttention(Context& context, const View& out, const View& q, const View& q_rope,
                  const int64_t* plan, std::vector<LatentSource<T>> sources, const float* sinks,
                  float scale)
      : context_(context),
        out_(out),
        q_(q),
        q_rope_(q_rope),
        plan_(plan),
        sources_(std::move(sources)),
        sinks_(sinks),
        scale_(scale),
        dim_(round_up(q.width + q_rope.width, kPageSize)),
        stride_(part_size(dim_)) {}

  void run() {
    for (const LatentSource<T>& source : sources_) source.cache.check(plan_);
    const std::vector<Group> groups = group_tokens();
    const int threads = context_.pool.threads();
    int64_t total = 0;
    for (const Group& group : groups) {
      total += group.cost;
      tallest_ = std::max(tallest_, group.tokens * q_.heads);
    }
    // A group is shared out block by block if that keeps more threads busy than the groups would.
    std::vector<const Group*> whole, shared;
    for (const Group& group : groups) {
      const int64_t busy = std::min<int64_t>(threads, group.visits.size());
      (2 * busy * group.cost > 3 * total ? shared : whole).push_back(&group);
    }
    const int64_t wave = shared.empty() ? 0 : kBlocksPerThread * threads;
    memory_ = context_.scratch.reserve<float>(threads * room_floats() + wave * tallest_ * stride_);
    context_.pool.run(whole.size(), [&](int64_t i, int thread) { attend(*whole[i], thread); });
    for (const Group* group : shared) attend_together(*group, wave);
  }

 private:
  using Element = Input<T>;

  // One block of a source's entries for some of a group's tokens, or of one token's list.
  struct Visit {
    const LatentSource<T>* source;
    Range tokens;
    int64_t first;  // Entry, or place in the list.
  };

  // Neighbouring tokens of one span.
  struct Group {
    const Span* span;
    int64_t row, position, tokens, cost = 0;
    std::vector<Visit> visits = {};
  };

  // One thread's working memory.
  struct Room {
    float *row, *head, *block, *tile, *totals;
    Element* queries;
  };

  int64_t room_floats() const {
    return (2 + 2 * kKeyBlock + tallest_) * dim_ + (kQueryRows + tallest_) * stride_;
  }

  Room room_of(int thread) const {
    float* row = memory_ + thread * room_floats();
    float *block = row + 2 * dim_, *tile = block + 2 * kKeyBlock * dim_;
    float* totals = tile + kQueryRows * stride_;
    auto* queries = reinterpret_cast<Element*>(totals + tallest_ * stride_);
    return {row, row + dim_, block, tile, totals, queries};
  }

  std::vector<Group> group_tokens() const {
    std::vector<Group> groups;
    const int64_t most = std::max<int64_t>(1, kLatentQueries / q_.heads);
    const Span* span = spans_of(plan_);
    for (int64_t row = 0; span < spans_of(plan_) + plan_[0]; row += span++->length) {
      for (int64_t first = 0; first < span->length; first += most) {
        groups.push_back(
            {span, row + first, span->start + first, std::min(most, span->length - first)});
        for (const LatentSource<T>& source : sources_) add_visits(groups.back(), source);
      }
    }
    return groups;
  }

  void add_visits(Group& group, const LatentSource<T>& source) const {
    const auto add = [&](Range tokens, int64_t begin, int64_t end) {
      for (int64_t first = begin / kKeyBlock * kKeyBlock; first < end; first += kKeyBlock) {
        group.visits.push_back({&source, tokens, first});
      }
      group.cost += tokens.size() * (end - begin);
    };
    if (source.chosen.address) {
      for (int64_t i = 0; i < group.tokens; ++i) add({i, i + 1}, 0, source.chosen.width);
    } else {
      add({0, group.tokens}, source.cache.first(group.position),
          source.cache.end(group.position + group.tokens - 1));
    }
  }

  void attend(const Group& group, int thread) const {
    const FlushSubnormals flush;
    const Room room = room_of(thread);
    begin(group, room);
    for (const Visit& visit : group.visits) attend_visit(group, visit, room.queries, room, nullptr);
    finish(group, room.totals);
  }

  void attend_together(const Group& group, int64_t wave) const {
    const FlushSubnormals flush;
    const Room first = room_of(0);
    float* const kept = memory_ + context_.pool.threads() * room_floats();
    const int64_t visits = group.visits.size(), queries = group.tokens * q_.heads;
    begin(group, first);
    for (int64_t done = 0; done < visits; done += wave) {
      const int64_t count = std::min(wave, visits - done);
      context_.pool.run(count, [&](int64_t i, int thread) {
        const FlushSubnormals flush;
        float* parts = kept + i * queries * stride_;
        for (int64_t query = 0; query < queries; ++query) parts[query * stride_ + kPartSum] = 0;
        attend_visit(group, group.visits[done + i], first.queries, room_of(thread), parts);
      });
      context_.for_rows(queries, count * stride_, [&](int64_t query) {
        const FlushSubnormals flush;
        for (int64_t i = 0; i < count; ++i) {
          const float* part = kept + (i * queries + query) * stride_;
          if (part[kPartSum] != 0) merge_parts(first.totals + query * stride_, part, 1, dim_);
        }
      });
    }
    finish(group, first.totals);
  }

  void begin(const Group& group, const Room& room) const {
    std::fill_n(room.row, dim_, 0.0f);
    for (int64_t query = 0; query < group.tokens * q_.heads; ++query) {
      const int64_t row = group.row + query / q_.heads, head = query % q_.heads;
      float* rest = std::copy_n(q_.at(row, head), q_.width, room.row);
      std::copy_n(q_rope_.at(row, head), q_rope_.width, rest);
      stage_row(room.queries + query * dim_, room.row, dim_, scale_);
    }
    clear_parts(room.totals, group.tokens * q_.heads, dim_);
  }

  void finish(const Group& group, const float* total) const {
    for (int64_t query = 0; query < group.tokens * q_.heads; ++query, total += stride_) {
      const int64_t head = query % q_.heads;
      float* out = out_.at(group.row + query / q_.heads, head);
      if (total[kPartSum] == 0) {
        std::fill_n(out, out_.width, 0.0f);
      } else {
        finish_part(out, total, out_.width, sinks_ ? sinks_ + head : nullptr);
      }
    }
  }

  // The places of a block that hold what a token sees of an unlisted source.
  static Keys visible(const Visit& visit, int64_t position) {
    const auto place = [&](int64_t entry) {
      return static_cast<int>(std::clamp<int64_t>(entry - visit.first, 0, kKeyBlock));
    };
    return {place(visit.source->cache.first(position)), place(visit.source->cache.end(position))};
  }

  // Finds the entry for each place of the block. Returns the places that have one.
  Keys locate(const Group& group, const Visit& visit, const T** entries) const {
    const auto& [cache, chosen] = *visit.source;
    const int64_t last = group.position + visit.tokens.end - 1;
    if (!chosen.address) {
      const Keys keys{visible(visit, group.position).begin, visible(visit, last).end};
      for (int key = keys.begin; key < keys.end; ++key) {
        entries[key] = cache.entry(plan_, *group.span, visit.first + key);
      }
      return keys;
    }
    const int32_t* list = chosen.template at<int32_t>(group.row + visit.tokens.begin);
    int count = 0;
    for (int64_t i = visit.first; i < std::min(chosen.width, visit.first + kKeyBlock); ++i) {
      if (list[i] < cache.first(last) || list[i] >= cache.end(last)) continue;
      entries[count++] = cache.entry(plan_, *group.span, list[i]);
    }
    return {0, count};
  }

  PagedBlock<Element> gather(const T* const* entries, Keys keys, const Room& room) const {
    PagedBlock<Element> block{{}, dim_};
    for (int p = 0; p < kBlockPages; ++p) {
      block.pages[p] = reinterpret_cast<Element*>(room.block) + p * 2 * kPageSize * dim_;
    }
    const int64_t width = q_.width + q_rope_.width;
    for (int key = keys.begin; key < keys.end; ++key) {
      const T* next = entries[std::min(key + 1, keys.end - 1)];
      for (int64_t i = 0; i < width; i += kCacheLine / sizeof(T)) __builtin_prefetch(next + i);
      const float* row = wide_row(entries[key], width, room.row);
      append_key(block.page(key / kPageSize), key % kPageSize, row, width, room.head);
      append_value(block.page(key / kPageSize), key % kPageSize, row, width, room.head);
    }
    return block;
  }

  // Writes the parts of the queries that see any of the block, or else merges them in `room`.
  void attend_visit(const Group& group, const Visit& visit, const Element* queries,
                    const Room& room, float* parts) const {
    const T* entries[kKeyBlock];
    const Keys found = locate(group, visit, entries);
    const PagedBlock<Element> block = gather(entries, found, room);
    Lookahead none;
    for (int64_t token = visit.tokens.begin; token < visit.tokens.end; ++token) {
      Keys seen[kQueryRows];
      const bool listed = visit.source->chosen.address;
      std::fill_n(seen, kQueryRows, listed ? found : visible(visit, group.position + token));
      if (seen[0].begin == seen[0].end) continue;
      // Tiles are of nearly equal height, since a low one is slow.
      for (int64_t head = 0, tiles = ceil_div(q_.heads, kQueryRows); tiles > 0; --tiles) {
        const int rows = ceil_div(q_.heads - head, tiles);
        const int64_t query = token * q_.heads + head;
        attend_tile<Element>(block, nullptr, queries + query * dim_, rows, seen,
                             parts ? parts + query * stride_ : room.tile, none);
        if (!parts) merge_parts(room.totals + query * stride_, room.tile, rows, dim_);
        head += rows;
      }
    }
  }

  Context& context_;
  const View out_, q_, q_rope_;
  const int64_t* const plan_;
  const std::vector<LatentSource<T>> sources_;
  const float* const sinks_;
  const float scale_;
  const int64_t dim_, stride_;
  int64_t tallest_ = 0;      // The most queries in a group.
  float* memory_ = nullptr;  // Each thread's room, and then the parts of one wave.
};

// The second source may be left out.
template <typename T>
void attend_latent(Context& context, const View& out, const View& q, const View& q_rope,
                   const int64_t* plan, std::vector<LatentSource<T>> sources, const float* sinks,
                   float scale) {
  if (!sources.back().cache.data.address) sources.pop_back();
  LatentAttention<T>(context, out, q, q_rope, plan, std::move(sources), sinks, scale).run();
}
