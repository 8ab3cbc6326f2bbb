#pragma once

#include "exp.h"

// `x * sigmoid(by)`.
TAILRACE_INLINE Vec times_sigmoid(Vec x, Vec by) {
  const Vec small = exp_nonpositive(by < 0.0f ? by : -by);
  return (by < 0.0f ? x * small : x) / (1.0f + small);
}

TAILRACE_INLINE Vec sigmoid(Vec x) { return times_sigmoid(splat(1), x); }
TAILRACE_INLINE Vec silu(Vec x) { return times_sigmoid(x, x); }

// The normal distribution's tail is formula 7.1.26 of Abramowitz and Stegun, good to 1e-7.
TAILRACE_INLINE Vec gelu(Vec x) {
  const Vec z = (x < 0.0f ? -x : x) * 0.707106781f;
  const Vec t = 1.0f / mul_add(z, splat(0.3275911f), splat(1));
  Vec series = splat(1.061405429f);
  series = mul_add(series, t, splat(-1.453152027f));
  series = mul_add(series, t, splat(1.421413741f));
  series = mul_add(series, t, splat(-0.284496736f));
  series = mul_add(series, t, splat(0.254829592f));
  const Vec tail = 0.5f * t * series * exp_nonpositive(-z * z);
  return x * (x < 0.0f ? tail : 1.0f - tail);
}

// `(1 + tanh(z)) / 2` is `sigmoid(2 z)`.
TAILRACE_INLINE Vec gelu_tanh(Vec x) {
  return times_sigmoid(x, x * mul_add(x * x, splat(0.0713548163f), splat(1.59576912f)));
}

TAILRACE_INLINE Vec hyperbolic_tangent(Vec x) {
  const Vec small = exp_nonpositive(2.0f * (x < 0.0f ? x : -x));
  const Vec size = (1.0f - small) / (1.0f + small);
  return x < 0.0f ? -size : size;
}

TAILRACE_INLINE Vec relu2(Vec x) { return x < 0.0f ? Vec{} : x * x; }

TAILRACE_INLINE Vec activated(Vec x, Activation activation) {
  if (activation == Activation::kRelu2) return relu2(x);
  if (activation == Activation::kGeluTanh) return gelu_tanh(x);
  if (activation == Activation::kGelu) return gelu(x);
  return activation == Activation::kSilu ? silu(x) : sigmoid(x);
}

TAILRACE_INLINE Vec clamped_gate(Vec gate, Vec up, float limit, float alpha, float shift) {
  gate = gate > limit ? splat(limit) : gate;
  up = larger(up > limit ? splat(limit) : up, splat(-limit));
  return times_sigmoid(gate, alpha * gate) * (up + shift);
}
