// Turns each kind of code, and of scale, into float32 in registers. No value is rounded.
//
// A run is `kRunSteps` inputs of every column of a panel. A column's codes lie `kLaneBytes` at a
// time, in the order of packed.py, and those of the next column follow. `values` are the
// codes' own divided by `kUnit`, a power of two, which saves the shifts that would put it right.
//
// The vector layer gives `widen_halves`, from float16. It may give `shuffle_bytes(table, places)`,
// which looks each byte up within its own 16 bytes of the table, and gives zero for 0x80.
#pragma once

#include "tile.h"

constexpr int kRunSteps = 8;

TAILRACE_INLINE Words vector_at(const uint8_t* run, int index) {
  return load<Words>(run + index * sizeof(Words));
}

// For each place of an integer code in half a lane, what its group's zero reads as there.
using Origins = Vec[4][kTileVectors];

// Stored with half their range added. Half a lane becomes the low bits of a float, and one mask
// keeps both a code and an exponent that makes its lowest bit worth 1. Subtracting the origin then
// converts it and takes the zero off at once.
template <int Bits>
struct IntegerCodes {
  static constexpr int kBits = Bits, kLaneBytes = 4, kPlaces = 16 / Bits;
  static constexpr float kUnit = 1;

  static constexpr float origin(int place) {
    return (1 << (23 - Bits * place)) + (1 << (Bits - 1));
  }

  static TAILRACE_INLINE Vec values(const uint8_t* run, int step, int vector,
                                    const Origins& origins) {
    const Words lanes = vector_at(run, step / (2 * kPlaces) * kTileVectors + vector);
    const int place = step % kPlaces, shift = Bits * place;
    uint32_t ones = 0xFFFF0000u;
    __asm__("" : "+r"(ones));  // Or the compiler sets them again after each mask.
    const Words half = (step / kPlaces % 2 ? lanes >> 16 : lanes) | ones;
    const uint32_t mask = (127 + 23 - shift) << 23 | ((1 << Bits) - 1) << shift;
    return (Vec)(half & mask) - origins[place][vector];
  }
};

// The same 16 bytes in each part of a vector.
TAILRACE_INLINE Words repeated(uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
  const uint32_t four[] = {a, b, c, d};
  Words words{};
  TAILRACE_UNROLL for (int i = 0; i < kLanes; ++i) words[i] = four[i % 4];
  return words;
}

// The signed byte `index` of each lane, times 2^24.
TAILRACE_INLINE Vec top_byte(Words lanes, int index) {
  Words top = index ? (lanes << 8 * (3 - index)) & 0xFF000000u : lanes << 24;
#if defined(TAILRACE_HAS_BYTE_SHUFFLE)
  constexpr uint32_t kNextLane = 4 << 24;
  const uint32_t from = index << 24 | 0x808080u;
  const Words places = repeated(from, from + kNextLane, from + 2 * kNextLane, from + 3 * kNextLane);
  if (index == 1 || index == 2) top = shuffle_bytes(lanes, places);
#endif
  return __builtin_convertvector((Ints)top, Vec);
}

struct Fp4Codes {
  static constexpr int kBits = 4, kLaneBytes = 4, kPlaces = 0;
  static constexpr float kUnit = 0x1p-25f;

  // Twice each value is a whole number: 0, 1, 2, 3, 4, 6, 8 or 12, or the negative of one.
  static TAILRACE_INLINE Words doubled(Words codes) {
#if defined(TAILRACE_HAS_BYTE_SHUFFLE)
    return shuffle_bytes(repeated(0x03020100, 0x0C080604, 0xFDFEFF00, 0xF4F8FAFC), codes);
#else
    using Bytes = int8_t __attribute__((vector_size(sizeof(Words))));
    const Bytes low = (Bytes)codes & 7, negative = (Bytes)codes > 7;
    const Bytes size = low + ((low > 4) & (low - 4)) + ((low == 7) & 2);
    return (Words)((size ^ negative) - negative);
#endif
  }

  static TAILRACE_INLINE Vec values(const uint8_t* run, int step, int vector, const Origins&) {
    const Words lanes = vector_at(run, vector);
    return top_byte(doubled((step % 2 ? lanes >> 4 : lanes) & 0x0F0F0F0Fu), step / 2);
  }
};

// Each code is moved to where it reads as a float16. That way no subnormal float32 arises, which
// many processors are slow on. None is NaN: see `pack_groups`.
struct Fp8Codes {
  static constexpr int kBits = 8, kLaneBytes = 2, kPlaces = 0;
  static constexpr float kUnit = 0x1p8f;

  static TAILRACE_INLINE Vec values(const uint8_t* run, int step, int vector, const Origins&) {
    using Pairs = int16_t __attribute__((vector_size(sizeof(Words))));
    const Words lanes = vector_at(run, (step / 2 * kTileVectors + vector) / 2);
    const Pairs halves = (Pairs)(step % 2 ? lanes : lanes << 8) >> 1 & ~0x407F;
    return widen_halves(load<Halves>(reinterpret_cast<const Halves*>(&halves) + vector % 2));
  }
};

// One `T` into each lane.
template <typename T>
TAILRACE_INLINE Ints spread(const uint8_t* from) {
  Ints lanes{};
  TAILRACE_UNROLL for (int i = 0; i < kLanes; ++i) lanes[i] = reinterpret_cast<const T*>(from)[i];
  return lanes;
}

constexpr int size_of(Format format) {
  return format == Format::kFloat32 ? 4 : format <= Format::kFloat16 ? 2 : 1;
}

TAILRACE_INLINE Vec widen_scales(const uint8_t* from, Format format) {
  switch (format) {
    case Format::kBfloat16:
      return (Vec)((Words)spread<uint16_t>(from) << 16);
    case Format::kFloat16:
      return widen_halves(load<Halves>(from));
    case Format::kE4M3: {
      const Words codes = (Words)spread<int8_t>(from), size = codes & 0x7Fu;
      const Vec normal = (Vec)((size << 20) + ((127 - 7) << 23));
      const Vec value = size < 8 ? normal + normal - 0x1p-6f : normal;
      return (Vec)((Words)value | (codes & 0x80000000u) | (Words)(size == 0x7F));
    }
    case Format::kE8M0: {
      // The least is subnormal and the greatest is NaN. The same bit of the fraction gives both.
      const Words codes = (Words)spread<uint8_t>(from);
      return (Vec)(codes << 23 | ((Words)(((codes + 1) & 0xFEu) == 0) & 0x400000u));
    }
    default:
      return load(from);
  }
}
