#pragma once

void select_rows(Context& context, const View& out, const View& x, const View& rows) {
  for (int64_t row = 0; row < out.rows; ++row) check_index("row", *rows.at<int64_t>(row), x.rows);
  context.for_rows(out.rows, out.heads * out.width, [&](int64_t row) {
    for (int64_t head = 0; head < out.heads; ++head) {
      std::copy_n(x.at(*rows.at<int64_t>(row), head), out.width, out.at(row, head));
    }
  });
}

void select_columns(Context& context, const View& out, const View& x, const int64_t* columns) {
  for (int64_t i = 0; i < out.width; ++i) check_index("column", columns[i], x.width);
  context.for_rows(out.rows, out.width, [&](int64_t row) {
    for (int64_t i = 0; i < out.width; ++i) out.at(row)[i] = x.at(row)[columns[i]];
  });
}

void copy_rows(Context& context, const View& out, const View& x) {
  context.for_rows(out.rows, out.width,
                   [&](int64_t row) { std::copy_n(x.at(row), out.width, out.at(row)); });
}
