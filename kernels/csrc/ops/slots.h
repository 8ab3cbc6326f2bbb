// A recurrent cache is `[slots, values]` of float32.
#pragma once

// Checks the spans' slots, and returns each one's first row in the step.
std::vector<int64_t> checked_span_rows(const int64_t* plan, const View& cache) {
  std::vector<int64_t> rows(plan[0]);
  for (int64_t index = 0, row = 0; index < plan[0]; ++index) {
    const Span& span = spans_of(plan)[index];
    if (span.source != kNowhere) check_index("source slot", span.source, cache.rows);
    check_index("target slot", span.target, cache.rows);
    rows[index] = row;
    row += span.length;
  }
  return rows;
}
