// A whole tile of a product with bfloat16 weights, for AVX2.
//
// Six rows take all sixteen registers: twelve sums, two columns, a factor and a mask. Compilers
// spill some of them, which costs a third of the speed. The arithmetic is `add_step`'s, in order.
#pragma once

#define TAILRACE_HAS_WIDENING_TILE

// clang-format off
#define TAILRACE_EACH_ROW(DO, part)             \
  DO(0, 0, 1, part "(%[x])")                    \
  DO(1, 2, 3, part "(%[x], %[stride])")         \
  DO(2, 4, 5, part "(%[x], %[stride], 2)")      \
  DO(3, 6, 7, part "(%[x], %[stride3])")        \
  DO(4, 8, 9, part "(%[x], %[stride], 4)")      \
  DO(5, 10, 11, part "(%[x], %[stride5])")
#define TAILRACE_IN_ROW(row, code) ".if %c[rows] > " #row "\n" code ".endif\n"
#define TAILRACE_CLEAR(row, low, high, factor) TAILRACE_IN_ROW(row,  \
  "vpxor %%xmm" #low ", %%xmm" #low ", %%xmm" #low "\n"              \
  "vpxor %%xmm" #high ", %%xmm" #high ", %%xmm" #high "\n")
#define TAILRACE_ADD(row, low, high, factor) TAILRACE_IN_ROW(row,    \
  "vbroadcastss " factor ", %%ymm14\n"                               \
  "vfmadd231ps %%ymm12, %%ymm14, %%ymm" #low "\n"                    \
  "vfmadd231ps %%ymm13, %%ymm14, %%ymm" #high "\n")
#define TAILRACE_STORE(row, low, high, factor) TAILRACE_IN_ROW(row,  \
  "vmovups %%ymm" #low ", 32 * " #low "(%[sums])\n"                  \
  "vmovups %%ymm" #high ", 32 * " #high "(%[sums])\n")

// Each step, of which there is at least one, also prefetches `ahead` and moves it on by `pace`.
template <int Rows>
TAILRACE_INLINE void sum_widening_tile(float* sums, const float* x, int64_t stride,
                                       const Bf16* lanes, int64_t steps, const char* ahead,
                                       int64_t pace) {
  stride *= sizeof(float);
  __asm__ volatile(
      TAILRACE_EACH_ROW(TAILRACE_CLEAR, "")
      "vpcmpeqd %%ymm15, %%ymm15, %%ymm15\n"
      "vpslld $16, %%ymm15, %%ymm15\n"
      ".p2align 6\n"
      "1:\n"
      "prefetcht1 (%[ahead])\n"
      "vmovdqu (%[lanes]), %%ymm12\n"
      "vmovdqu 32(%[lanes]), %%ymm13\n"
      "vpslld $16, %%ymm12, %%ymm12\n"
      "vpslld $16, %%ymm13, %%ymm13\n"
      TAILRACE_EACH_ROW(TAILRACE_ADD, "0")
      "vpand (%[lanes]), %%ymm15, %%ymm12\n"
      "vpand 32(%[lanes]), %%ymm15, %%ymm13\n"
      TAILRACE_EACH_ROW(TAILRACE_ADD, "4")
      "add %[pace], %[ahead]\n"
      "add $8, %[x]\n"
      "add $64, %[lanes]\n"
      "cmp %[end], %[lanes]\n"
      "jne 1b\n"
      TAILRACE_EACH_ROW(TAILRACE_STORE, "")
      : [x] "+&r"(x), [lanes] "+&r"(lanes), [ahead] "+&r"(ahead)
      : [rows] "i"(Rows), [sums] "r"(sums), [end] "r"(lanes + 32 * steps), [pace] "r"(pace),
        [stride] "r"(stride), [stride3] "r"(3 * stride), [stride5] "r"(5 * stride)
      : "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", "xmm10",
        "xmm11", "xmm12", "xmm13", "xmm14", "xmm15", "cc", "memory");
}
// clang-format on

#undef TAILRACE_EACH_ROW
#undef TAILRACE_IN_ROW
#undef TAILRACE_CLEAR
#undef TAILRACE_ADD
#undef TAILRACE_STORE
