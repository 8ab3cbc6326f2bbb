// RoPE in which neighbours turn together, at the end of each head.
#pragma once

template <int... Lane>
TAILRACE_INLINE Vec swap_neighbours(Vec x, std::integer_sequence<int, Lane...>) {
  return Vec{x[Lane ^ 1]...};
}

void rope_pairs(Context& context, const View& x, const View& positions, const View& table,
                int64_t lag, bool inverse) {
  const int64_t width = table.width, half = width / 2;
  const auto position = [&](int64_t row) {
    return std::max<int64_t>(*positions.at<int64_t>(row) - lag, 0);
  };
  for (int64_t row = 0; row < x.rows; ++row) {
    check_index("position", position(row), table.rows);
  }
  context.for_rows(x.rows, x.heads * width, [&](int64_t row) {
    const float* angles = table.at(position(row));
    for (int64_t i = 0, left = width; left > 0; i += kLanes, left -= kLanes) {
      float cos[kLanes]{}, sin[kLanes]{};
      for (int lane = 0; lane < std::min<int64_t>(kLanes, left); ++lane) {
        const int64_t pair = (i + lane) / 2;
        cos[lane] = angles[pair];
        sin[lane] = (lane % 2 == 1) == inverse ? -angles[half + pair] : angles[half + pair];
      }
      for (int64_t head = 0; head < x.heads; ++head) {
        float* values = x.at(row, head) + x.width - width + i;
        const Vec own = load_first(values, left);
        const Vec other = swap_neighbours(own, std::make_integer_sequence<int, kLanes>{});
        store_first(values, own * load(cos) + other * load(sin), left);
      }
    }
  });
}
