// Runs the experts that tokens picked. Picks are sorted by slot, so an expert is one product.
#pragma once

#include "elementwise.h"
#include "weights.h"

// A long prompt's picks are taken in waves, which bounds the working memory.
constexpr int64_t kWaveBytes = 16 << 20;
constexpr int64_t kMinWave = 256;

// One of an expert's matrices, in every slot.
struct Stacked {
  View weights;  // `[slots, panels, values]`.
  View bias;     // `[slots, values]`, or left out.
  Packing packing;
};

struct Bank {
  // If they are packed alike, `up` is left out and shares `gate`'s panels. Experts that have no
  // gate leave that out, and square the ReLU of `up`.
  Stacked gate, up, down;
  int64_t inner;
  Ending ending;
};

// A limit of NaN stands for an expert that does not clamp.
Ending gating(float limit, float alpha, float shift, bool gelu) {
  if (gelu) return {Ending::kGeluGated};
  return {std::isnan(limit) ? Ending::kGated : Ending::kClamped, limit, alpha, shift};
}

// A slot in the high half, and an index into `[tokens, top_k]` in the low.
using Pick = uint64_t;

int64_t slot_of(Pick pick) { return pick >> 32; }
int64_t index_of(Pick pick) { return static_cast<uint32_t>(pick); }

std::vector<Pick> sorted_picks(const View& slots, int64_t size) {
  std::vector<Pick> picks;
  picks.reserve(slots.rows * slots.width);
  for (int64_t row = 0; row < slots.rows; ++row) {
    for (int64_t k = 0; k < slots.width; ++k) {
      const int64_t slot = slots.at<int32_t>(row)[k];
      if (slot == kNoExpert) continue;
      check_index("expert slot", slot, size);
      picks.push_back(slot << 32 | (row * slots.width + k));
    }
  }
  std::sort(picks.begin(), picks.end());
  return picks;
}

// The picks that are run together, and room to stage a row for each.
struct Wave {
  const Pick* picks;
  int64_t count;
  void* staged;
};

// Multiplies each pick's `input(row)` by its slot's matrix. `out` has offsets.
template <typename T, typename Inputs>
void project(Context& context, const Wave& wave, const Stacked& stacked, const Inputs& input,
             int64_t width, const Output& out, Ending ending) {
  with_weights<T>(stacked.packing, [&](auto kind) {
    using Weights = decltype(kind);
    auto* staged = static_cast<typename Weights::Staged*>(wave.staged);
    const int64_t stride = Weights::stride(width);
    context.for_rows(wave.count, width,
                     [&](int64_t row) { kind.stage(staged + row * stride, input(row), width); });
    std::vector<typename Weights::Job> products;
    for (int64_t first = 0, end = 0; first < wave.count; first = end) {
      const int64_t slot = slot_of(wave.picks[first]);
      while (end < wave.count && slot_of(wave.picks[end]) == slot) ++end;
      products.push_back({staged + first * stride, end - first, width,
                          stacked.weights.at<typename Weights::Stored>(slot), stacked.bias.at(slot),
                          out, ending});
      products.back().out.offsets += first;
    }
    kind.run(context, products.data(), products.size(), stacked.weights.heads);
  });
}

// Ends products that were taken apart, as if they had shared their panels. `gate` gets the result.
void gate_by(Context& context, const Output& gate, const Output& up, int64_t rows, Ending ending) {
  constexpr int kHalf = kPanelWidth / 2;
  const Product<float> product{nullptr, rows, 0, nullptr, nullptr, gate, ending};
  context.for_rows(rows, gate.width, [&](int64_t row) {
    for (int64_t first = 0; first < gate.width; first += kHalf) {
      float sums[kPanelWidth] = {};
      const int64_t count = std::min<int64_t>(kHalf, gate.width - first);
      std::copy_n(gate.row(row) + first, count, sums);
      std::copy_n(up.row(row) + first, count, sums + kHalf);
      finish_tile(product, sums, row, 1, first / kHalf);
    }
  });
}

template <typename T>
void run_wave(Context& context, const View& out, const View& x, const Bank& bank, const Pick* picks,
              int64_t count) {
  const bool has_gate = bank.gate.weights.rows > 0, apart = has_gate && bank.up.weights.rows > 0;
  const int64_t top_k = out.heads, inner = bank.inner, stride = staged_stride<float>(inner);
  // No kind of weights stages a row in more.
  const int64_t staged = count * staged_stride<float>(round_up(std::max(x.width, inner), kBlock));
  float* scratch = context.scratch.reserve<float>(staged + (1 + apart) * count * stride);
  const Wave wave{picks, count, scratch};
  std::vector<int64_t> offsets(2 * count);
  for (int64_t row = 0; row < count; ++row) {
    const int64_t index = index_of(picks[row]);
    offsets[row] = row * stride;
    offsets[count + row] = out.at(index / top_k, index % top_k) - out.at();
  }

  const auto token = [&](int64_t row) { return x.at(index_of(picks[row]) / top_k); };
  const Output gated{scratch + staged, inner, 0, offsets.data()};
  if (has_gate) {
    project<T>(context, wave, bank.gate, token, x.width, gated, apart ? Ending{} : bank.ending);
  } else {
    project<T>(context, wave, bank.up, token, x.width, gated, {});
    const View rows{reinterpret_cast<int64_t>(gated.base), count, 1, inner, stride, 0};
    activate(context, rows, rows, Activation::kRelu2);
  }
  if (apart) {
    const Output up{gated.base + count * stride, inner, 0, offsets.data()};
    project<T>(context, wave, bank.up, token, x.width, up, {});
    gate_by(context, gated, up, count, bank.ending);
  }
  const Output scattered{out.at(), out.width, 0, offsets.data() + count};
  project<T>(context, wave, bank.down, [&](int64_t row) { return gated.row(row); }, inner,
             scattered, {});
}

template <typename T>
void experts(Context& context, const View& out, const View& x, const View& slots,
             const Bank& bank) {
  const std::vector<Pick> picks = sorted_picks(slots, bank.down.weights.rows);
  const int64_t count = picks.size(), row_bytes = (x.width + bank.inner) * sizeof(float);
  const int64_t wave = std::max(kMinWave, kWaveBytes / row_bytes);
  for (int64_t first = 0; first < count; first += wave) {
    run_wave<T>(context, out, x, bank, picks.data() + first, std::min(wave, count - first));
  }
}
