#pragma once

void rotate_heads(const View& x, int64_t row, const float* angles, int64_t half) {
  for (int64_t head = 0; head < x.heads; ++head) {
    float* values = x.at(row, head);
    for (int64_t i = 0; i < half; i += kLanes) {
      const int64_t left = half - i;
      const Vec cos = load_first(angles + i, left), sin = load_first(angles + half + i, left);
      const Vec a = load_first(values + i, left), b = load_first(values + half + i, left);
      store_first(values + i, a * cos - b * sin, left);
      store_first(values + half + i, b * cos + a * sin, left);
    }
  }
}

// With `axes`, a row of `positions` has several, and each angle follows the one that it names.
void rope(Context& context, const View& q, const View& k, const View& positions, const View& table,
          const View& axes) {
  const int64_t half = table.width / 2;
  for (int64_t i = 0; i < axes.rows; ++i)
    check_index("axis", *axes.at<int64_t>(i), positions.width);
  for (int64_t row = 0; row < q.rows; ++row) {
    for (int64_t axis = 0; axis < positions.width; ++axis) {
      check_index("position", positions.at<int64_t>(row)[axis], table.rows);
    }
  }
  float* gathered = context.scratch.reserve<float>(q.rows * 2 * axes.rows);
  context.for_rows(q.rows, (q.heads + k.heads) * table.width, [&](int64_t row) {
    const int64_t* place = positions.at<int64_t>(row);
    float* angles = axes.rows > 0 ? gathered + row * table.width : table.at(*place);
    for (int64_t i = 0; i < axes.rows; ++i) {
      const float* from = table.at(place[*axes.at<int64_t>(i)]);
      angles[i] = from[i];
      angles[half + i] = from[half + i];
    }
    rotate_heads(q, row, angles, half);
    rotate_heads(k, row, angles, half);
  });
}
