// Loops that do nothing but read memory or multiply, in the best vector layer of the machine that
// compiles them. roofline.py runs one on each core.
#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "context.h"

namespace tailrace {
namespace {

#if defined(__AVX512BF16__) && defined(__AVX512VNNI__)
#include "simd/avx512_bf16.h"
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#include "simd/avx2.h"
#elif defined(__ARM_FEATURE_DOTPROD)
#include "simd/neon.h"
#else
#include "simd/portable.h"
#endif

constexpr int kSums = 12;  // Enough that no instruction waits for the one before.
constexpr int64_t kRounds = 1 << 22;

// The compiler must take `value` for changed, and cannot move its use out of a loop.
template <typename V>
TAILRACE_INLINE void touch(V& value) {
#if defined(__x86_64__)
  __asm__ volatile("" : "+v"(value));
#else
  __asm__ volatile("" : "+w"(value));
#endif
}

// Returns the number of operations. `add` makes `products` of them in each lane, and sums them.
template <typename Sum, typename Factor, typename Add>
int64_t multiply(int products, const Add& add) {
  Sum sums[kSums] = {};
  Factor factor{};
  for (int64_t round = 0; round < kRounds; ++round) {
    TAILRACE_UNROLL for (int i = 0; i < kSums; ++i) {
      touch(factor);
      Sum sum = add(factor, factor, sums[i]);
      touch(sum);
      sums[i] = sum;
    }
  }
  return 2 * products * kLanes * kSums * kRounds;
}

}  // namespace

extern "C" {

int64_t multiply_floats() { return multiply<Vec, Vec>(1, mul_add); }
int64_t multiply_bytes() { return multiply<Words, Words>(4, dot_bytes); }

int64_t multiply_pairs() {
#if defined(TAILRACE_HAS_DOT_PAIRS)
  return multiply<Vec, Words>(2, dot_pairs);
#else
  return multiply_floats();
#endif
}

// In `streams` equal parts at once, fetching `lead` bytes ahead. Returns the number of bytes.
int64_t read_memory(const char* from, int64_t size, int64_t streams, int64_t lead) {
  constexpr int kStretch = 4 * kCacheLine;
  const int64_t part = size / streams / kStretch * kStretch;
  for (int64_t offset = 0; offset < part; offset += kStretch) {
    for (const char* at = from + offset; at < from + streams * part; at += part) {
      TAILRACE_UNROLL for (int line = 0; line < kStretch; line += kCacheLine) {
        if (lead) __builtin_prefetch(at + line + lead);
        Words words = load<Words>(at + line);
        touch(words);
      }
    }
  }
  return streams * part;
}
}

}  // namespace tailrace
