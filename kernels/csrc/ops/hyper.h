// Hyper-connections: several residual streams, which each token mixes in its own way.
#pragma once

#include "elementwise.h"

struct HyperConnection {
  const float *scale, *bias;
  float norm_eps, eps;
  int64_t iterations;
};

float mean_square(const View& streams, int64_t row) {
  Vec sum{};
  for (int64_t s = 0; s < streams.heads; ++s) {
    for (int64_t i = 0; i < streams.width; i += kLanes) {
      const Vec value = load_first(streams.at(row, s) + i, streams.width - i);
      sum = mul_add(value, value, sum);
    }
  }
  return sum_lanes(sum) / (streams.heads * streams.width);
}

// Divides each of a square matrix's lines by its sum. A line's elements are `along` apart.
void normalise_lines(float* matrix, int64_t size, int64_t across, int64_t along, float eps) {
  for (float* line = matrix; line < matrix + size * across; line += across) {
    float sum = 0;
    for (int64_t i = 0; i < size; ++i) sum += line[i * along];
    for (int64_t i = 0; i < size; ++i) line[i * along] /= sum + eps;
  }
}

// Turns logits into a matrix whose rows and columns each add up to about one.
void sinkhorn(float* matrix, int64_t size, float eps, int64_t iterations) {
  for (float* row = matrix; row < matrix + size * size; row += size) {
    const float top = *std::max_element(row, row + size);
    for (int64_t i = 0; i < size; ++i) row[i] = std::exp(row[i] - top);
  }
  normalise_lines(matrix, size, size, 1, 0);
  for (int64_t i = 0; i < size * size; ++i) matrix[i] += eps;
  for (int64_t turn = 0; turn < iterations; ++turn) {
    if (turn > 0) normalise_lines(matrix, size, size, 1, eps);
    normalise_lines(matrix, size, 1, size, eps);
  }
}

// The sum of a row's streams from `i` on, with factors that are `apart`.
TAILRACE_INLINE Vec weigh_streams(const View& streams, int64_t row, int64_t i, int64_t left,
                                  const float* factors, int64_t apart) {
  Vec sum{};
  for (int64_t s = 0; s < streams.heads; ++s) {
    sum = mul_add(splat(factors[s * apart]), load_first(streams.at(row, s) + i, left), sum);
  }
  return sum;
}

void collapse_streams(Context& context, const View& out, const View& mixing, const View& streams,
                      const View& products, const HyperConnection& connection) {
  const int64_t count = streams.heads, outputs = products.width;
  float* scratch = context.scratch.reserve<float>(streams.rows * outputs);
  context.for_rows(streams.rows, count * streams.width, [&](int64_t row) {
    float* logits = scratch + row * outputs;
    const float unit = 1 / std::sqrt(mean_square(streams, row) + connection.norm_eps);
    for (int64_t i = 0; i < outputs; ++i) {
      logits[i] = products.at(row)[i] * unit * connection.scale[i] + connection.bias[i];
    }
    for (int64_t s = 0; s < count; ++s) {
      logits[s] = 1 / (1 + std::exp(-logits[s])) + connection.eps;
      logits[count + s] = 2 / (1 + std::exp(-logits[count + s]));
    }
    sinkhorn(logits + 2 * count, count, connection.eps, connection.iterations);
    std::copy(logits + count, logits + outputs, mixing.at(row));
    for (int64_t i = 0, left = out.width; left > 0; i += kLanes, left -= kLanes) {
      store_first(out.at(row) + i, weigh_streams(streams, row, i, left, logits, 1), left);
    }
  });
}

void expand_streams(Context& context, const View& out, const View& x, const View& streams,
                    const View& mixing) {
  fill(context, out, [&](int64_t row, int64_t stream, int64_t i, int64_t left) {
    const Vec kept =
        weigh_streams(streams, row, i, left, mixing.at(row, 1) + stream, mixing.head_stride);
    return mul_add(splat(mixing.at(row)[stream]), load_first(x.at(row) + i, left), kept);
  });
}
