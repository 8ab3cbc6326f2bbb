// Operations on `[rows, heads, width]` views that keep the shape.
#pragma once

#include "activation.h"

// Stores `compute(row, head, i, left)` at each vector of `out`, where `left` values remain.
template <typename Compute>
void fill(Context& context, const View& out, const Compute& compute) {
  context.for_rows(out.rows, out.heads * out.width, [&](int64_t row) {
    for (int64_t head = 0; head < out.heads; ++head) {
      float* to = out.at(row, head);
      for (int64_t i = 0, left = out.width; left > 0; i += kLanes, left -= kLanes) {
        store_first(to + i, compute(row, head, i, left), left);
      }
    }
  });
}

void add(Context& context, const View& out, const View& x, const View& y) {
  fill(context, out, [&](int64_t row, int64_t head, int64_t i, int64_t left) {
    return load_first(x.at(row, head) + i, left) + load_first(y.at(row, head) + i, left);
  });
}

// `scale` and `shift` are contiguous. The second may be null.
void affine(Context& context, const View& out, const View& x, const float* scale,
            const float* shift) {
  fill(context, out, [&](int64_t row, int64_t head, int64_t i, int64_t left) {
    const int64_t at = head * x.width + i;
    const Vec scaled = load_first(x.at(row, head) + i, left) * load_first(scale + at, left);
    return shift ? scaled + load_first(shift + at, left) : scaled;
  });
}

void activate(Context& context, const View& out, const View& x, Activation activation) {
  fill(context, out, [&](int64_t row, int64_t head, int64_t i, int64_t left) {
    return activated(load_first(x.at(row, head) + i, left), activation);
  });
}

void soft_cap(Context& context, const View& out, const View& x, float cap) {
  fill(context, out, [&](int64_t row, int64_t head, int64_t i, int64_t left) {
    return cap * hyperbolic_tangent(load_first(x.at(row, head) + i, left) / cap);
  });
}

void clamp(Context& context, const View& out, const View& x, float low, float high) {
  fill(context, out, [&](int64_t row, int64_t head, int64_t i, int64_t left) {
    const Vec value = load_first(x.at(row, head) + i, left);
    return larger(value > high ? splat(high) : value, splat(low));
  });
}

void gate(Context& context, const View& out, const View& x, const View& by, Activation activation) {
  fill(context, out, [&](int64_t row, int64_t head, int64_t i, int64_t left) {
    const float* gates = by.at(row, head);
    const Vec opening = by.width == 1 ? splat(*gates) : load_first(gates + i, left);
    return load_first(x.at(row, head) + i, left) * activated(opening, activation);
  });
}

void mix_heads(Context& context, const View& out, const View& x, const View& matrix) {
  fill(context, out, [&](int64_t row, int64_t head, int64_t i, int64_t left) {
    Vec sum{};
    for (int64_t other = 0; other < x.heads; ++other) {
      sum = mul_add(splat(matrix.at(head)[other]), load_first(x.at(row, other) + i, left), sum);
    }
    return sum;
  });
}
