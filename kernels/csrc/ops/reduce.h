// Reduces several vectors at once, which takes far fewer shuffles than one after the other.
#pragma once

// Of each run of `Run` lanes in `a` and then in `b`, the half that starts at `Offset`.
template <int Run, int Offset, int... Lane>
TAILRACE_INLINE Vec halves_of(Vec a, Vec b, std::integer_sequence<int, Lane...>) {
  constexpr int kHalf = Run / 2;
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (Lane / kHalf * Run + Lane % kHalf + Offset)...);
#else
  return __builtin_shuffle(a, b, Ints{(Lane / kHalf * Run + Lane % kHalf + Offset)...});
#endif
}

// Writes the result of each of `Results` runs to `to`, `stride` apart. A run's second half is
// combined with its first until one lane is left, so its result does not depend on the others.
template <int Count, typename Combine, int Run = kLanes, int Results = Count>
TAILRACE_INLINE void reduce_each(const Vec (&runs)[Count], float* to, int64_t stride,
                                 const Combine& combine) {
  if constexpr (Run == 1) {
    TAILRACE_UNROLL for (int i = 0; i < Results; ++i) to[i * stride] = runs[i / kLanes][i % kLanes];
  } else {
    constexpr std::make_integer_sequence<int, kLanes> kAll;
    constexpr int kHalved = ceil_div(Count, 2);
    Vec halved[kHalved];
    TAILRACE_UNROLL for (int i = 0; i < kHalved; ++i) {
      const Vec a = runs[2 * i], b = runs[2 * i + 1 < Count ? 2 * i + 1 : 0];
      halved[i] = combine(halves_of<Run, 0>(a, b, kAll), halves_of<Run, Run / 2>(a, b, kAll));
    }
    reduce_each<kHalved, Combine, Run / 2, Results>(halved, to, stride, combine);
  }
}

struct Sum {
  template <typename V>
  TAILRACE_INLINE V operator()(V a, V b) const {
    return a + b;
  }
};

struct Largest {
  template <typename V>
  TAILRACE_INLINE V operator()(V a, V b) const {
    return larger(a, b);
  }
};
