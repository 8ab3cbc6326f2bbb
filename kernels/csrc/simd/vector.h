// The part of every vector layer that the compiler's vector types express, given `kLanes`.
#pragma once

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

template <typename V = Vec>
TAILRACE_INLINE V load(const void* from) {
  V value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

TAILRACE_INLINE void store(float* to, Vec value) { __builtin_memcpy(to, &value, sizeof value); }

// Subtracting zero changes no value, not even -0, so it compiles to a plain broadcast.
TAILRACE_INLINE Vec splat(float value) { return value - Vec{}; }
TAILRACE_INLINE Words splat_word(uint32_t value) { return value - Words{}; }

template <int... Lane>
constexpr Ints numbered(std::integer_sequence<int, Lane...>) {
  return Ints{Lane...};
}

constexpr Ints kLaneNumbers = numbered(std::make_integer_sequence<int, kLanes>{});

// Reads at most `count` values, and fills the other lanes with `rest`.
TAILRACE_INLINE Vec load_first(const float* from, int64_t count, float rest = 0) {
  if (count >= kLanes) return load(from);
  float lanes[kLanes];
  for (int i = 0; i < kLanes; ++i) lanes[i] = i < count ? from[i] : rest;
  return load(lanes);
}

// Writes at most `count` values.
TAILRACE_INLINE void store_first(float* to, Vec value, int64_t count) {
  if (count >= kLanes) return store(to, value);
  float lanes[kLanes];
  store(lanes, value);
  for (int i = 0; i < count; ++i) to[i] = lanes[i];
}

// Ignores a NaN in `b`.
template <typename V>
TAILRACE_INLINE V larger(V a, V b) {
  return b > a ? b : a;
}

using Quad = float __attribute__((vector_size(16)));

TAILRACE_INLINE float sum_lanes(Vec value) {
  Quad quads[kLanes / 4];
  __builtin_memcpy(quads, &value, sizeof value);
  Quad sum = quads[0];
  for (int i = 1; i < kLanes / 4; ++i) sum += quads[i];
  return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

TAILRACE_INLINE float largest_lane(Vec value) {
  Quad quads[kLanes / 4];
  __builtin_memcpy(quads, &value, sizeof value);
  Quad top = quads[0];
  for (int i = 1; i < kLanes / 4; ++i) top = larger(top, quads[i]);
  return larger<float>(larger<float>(top[0], top[2]), larger<float>(top[1], top[3]));
}

TAILRACE_INLINE float to_float(float value) { return value; }

TAILRACE_INLINE float to_float(Bf16 value) {
  const uint32_t bits = static_cast<uint32_t>(value) << 16;
  return load<float>(&bits);
}

TAILRACE_INLINE float to_float(F16 value) {
  const uint32_t half = static_cast<uint32_t>(value), magnitude = half & 0x7FFFu;
  constexpr uint32_t kSmallestNormal = 0x0400u, kInfinite = 0x7C00u;
  if (magnitude < kSmallestNormal) return (half == magnitude ? 0x1p-24f : -0x1p-24f) * magnitude;
  const uint32_t rebias = magnitude < kInfinite ? 127 - 15 : 255 - 31;
  const uint32_t bits = (half - magnitude) << 16 | ((magnitude << 13) + (rebias << 23));
  return load<float>(&bits);
}

// Rounds float32 bits to the nearest bfloat16, ties to even. Rounding a NaN could carry it to zero.
template <typename Bits>
TAILRACE_INLINE Bits round_to_bf16(Bits bits) {
  const Bits rounded = (bits + 0x7FFFu + ((bits >> 16) & 1u)) >> 16;
  return (bits & 0x7FFFFFFFu) > 0x7F800000u ? (bits >> 16) | 0x40u : rounded;
}

TAILRACE_INLINE void store(float* to, float value) { *to = value; }

TAILRACE_INLINE void store(Bf16* to, float value) {
  *to = static_cast<Bf16>(round_to_bf16(load<uint32_t>(&value)));
}

#if !defined(TAILRACE_HAS_DOT_PAIRS)
TAILRACE_INLINE void store(Bf16* to, Vec value) {
  const Halves halves = __builtin_convertvector(round_to_bf16((Words)value), Halves);
  __builtin_memcpy(to, &halves, sizeof halves);
}
#endif
