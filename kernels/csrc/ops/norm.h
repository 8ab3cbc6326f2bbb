#pragma once

// With a `residual`, adds `x` to it and normalises the sum.
void normalise(float* out, const float* x, float* residual, const float* weight, int64_t width,
               float eps) {
  Vec squares{};
  for (int64_t i = 0; i < width; i += kLanes) {
    Vec value = load_first(x + i, width - i);
    if (residual) {
      value += load_first(residual + i, width - i);
      store_first(residual + i, value, width - i);
    }
    squares = mul_add(value, value, squares);
  }
  const float scale = 1 / std::sqrt(sum_lanes(squares) / width + eps);
  if (residual) x = residual;
  for (int64_t i = 0; i < width; i += kLanes) {
    const int64_t left = width - i;
    store_first(out + i, load_first(x + i, left) * scale * load_first(weight + i, left), left);
  }
}

// `weight` is one row, or `[1, heads, width]`.
void rms_norm(Context& context, const View& out, const View& x, const View& weight,
              const View* residual, float eps) {
  context.for_rows(x.rows, x.heads * x.width, [&](int64_t row) {
    for (int64_t head = 0; head < x.heads; ++head) {
      float* sum = residual ? residual->at(row, head) : nullptr;
      const float* gains = weight.at(0, head);
      normalise(out.at(row, head), x.at(row, head), sum, gains, x.width, eps);
    }
  });
}

void add_layer_norm(Context& context, const View& out, const View& x, const View& residual,
                    const float* weight, const float* bias, float eps) {
  const int64_t width = x.width;
  context.for_rows(x.rows, width, [&](int64_t row) {
    float* to = out.at(row);
    Vec sum{}, squares{};
    for (int64_t i = 0, left = width; left > 0; i += kLanes, left -= kLanes) {
      const Vec value = load_first(x.at(row) + i, left) + load_first(residual.at(row) + i, left);
      store_first(to + i, value, left);
      sum += value;
    }
    const float mean = sum_lanes(sum) / width;
    for (int64_t i = 0; i < width; i += kLanes) {
      const Vec centered = load_first(to + i, width - i, mean) - mean;
      squares = mul_add(centered, centered, squares);
    }
    const float scale = 1 / std::sqrt(sum_lanes(squares) / width + eps);
    for (int64_t i = 0, left = width; left > 0; i += kLanes, left -= kLanes) {
      const Vec unit = (load_first(to + i, left) - mean) * scale;
      store_first(to + i, mul_add(unit, load_first(weight + i, left), load_first(bias + i, left)),
                  left);
    }
  });
}
