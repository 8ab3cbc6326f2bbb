// Scalar stand-ins for the intrinsics that simd/avx512_bf16.h uses, after Intel's description.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <initializer_list>

using __m512 = float __attribute__((vector_size(64)));
using __m512i = int32_t __attribute__((vector_size(64)));
using __m256i = int32_t __attribute__((vector_size(32)));
using __m256bh = uint16_t __attribute__((vector_size(32)));
using __m512bh = uint16_t __attribute__((vector_size(64)));

inline float flushed(float value) {
  return std::fpclassify(value) == FP_SUBNORMAL ? std::copysign(0.0f, value) : value;
}

inline float widened(uint16_t half) {
  const uint32_t bits = uint32_t{half} << 16;
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

__attribute__((noinline)) inline __m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) {
  for (int lane = 0; lane < 16; ++lane) c[lane] = std::fma(a[lane], b[lane], c[lane]);
  return c;
}

// The odd product is added first, each sum is rounded, and subnormals count as zero.
__attribute__((noinline)) inline __m512 _mm512_dpbf16_ps(__m512 sums, __m512bh a, __m512bh b) {
  for (int lane = 0; lane < 16; ++lane) {
    for (const int i : {2 * lane + 1, 2 * lane}) {
      sums[lane] =
          flushed(std::fma(flushed(widened(a[i])), flushed(widened(b[i])), flushed(sums[lane])));
    }
  }
  return sums;
}

// To the nearest, with ties to even. Subnormals count as zero, and a NaN stays one.
__attribute__((noinline)) inline __m256bh _mm512_cvtneps_pbh(__m512 values) {
  __m256bh halves{};
  for (int lane = 0; lane < 16; ++lane) {
    const float value = flushed(values[lane]);
    uint32_t bits;
    std::memcpy(&bits, &value, sizeof bits);
    halves[lane] = std::isnan(value) ? bits >> 16 | 0x40 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  }
  return halves;
}

// The bytes of `a` are unsigned, and those of `b` signed. Nothing saturates.
__attribute__((noinline)) inline __m512i _mm512_dpbusd_epi32(__m512i sums, __m512i a, __m512i b) {
  for (int lane = 0; lane < 16; ++lane) {
    for (int shift = 0; shift < 32; shift += 8) {
      sums[lane] += static_cast<uint8_t>(a[lane] >> shift) * static_cast<int8_t>(b[lane] >> shift);
    }
  }
  return sums;
}

// Each 16 bytes are a table of their own. A place with its high bit set gives zero.
__attribute__((noinline)) inline __m512i _mm512_shuffle_epi8(__m512i table, __m512i places) {
  using Bytes = uint8_t __attribute__((vector_size(64)));
  const Bytes from = (Bytes)table;
  Bytes bytes = (Bytes)places;
  for (int i = 0; i < 64; ++i) bytes[i] = bytes[i] & 0x80 ? 0 : from[i / 16 * 16 + bytes[i] % 16];
  return (__m512i)bytes;
}

__attribute__((noinline)) inline __m512 _mm512_maskz_cvtph_ps(uint16_t mask, __m256i halves) {
  __m512 values{};
  for (int lane = 0; lane < 16; ++lane) {
    const int half = halves[lane / 2] >> lane % 2 * 16;
    const int exponent = half >> 10 & 31, fraction = half & 1023;
    float size = (exponent ? (1024 + fraction) * 0.5f * (1u << exponent) : fraction) * 0x1p-24f;
    if (exponent == 31) size = fraction ? NAN : INFINITY;
    if (mask >> lane & 1) values[lane] = half & 0x8000 ? -size : size;
  }
  return values;
}
