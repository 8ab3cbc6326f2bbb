// What the kernels share, whatever their instruction set.
//
// This is the only header that ops/ may rely on for the standard library. It is included before a
// wider instruction set is switched on, so no inline function that the linker may merge across
// files is ever compiled for one.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <limits>
#include <memory>
#include <new>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "call.h"
#include "pool.h"

#define TAILRACE_INLINE inline __attribute__((always_inline))
#define TAILRACE_OUTLINE __attribute__((noinline))  // Gives a tile every register.
#define TAILRACE_UNROLL _Pragma("GCC unroll 16")

#define TAILRACE_PRAGMA(text) _Pragma(#text)
#if defined(__clang__)
#define TAILRACE_BEGIN_TARGET(features) \
  TAILRACE_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define TAILRACE_END_TARGET TAILRACE_PRAGMA(clang attribute pop)
#else
#define TAILRACE_BEGIN_TARGET(features) \
  TAILRACE_PRAGMA(GCC push_options) TAILRACE_PRAGMA(GCC target(features))
#define TAILRACE_END_TARGET TAILRACE_PRAGMA(GCC pop_options)
#endif

namespace tailrace {

constexpr int kCacheLine = 64;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

enum class Bf16 : uint16_t {};
enum class F16 : uint16_t {};

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

inline void check_index(const char* what, int64_t index, int64_t size) {
  if (index >= 0 && index < size) return;
  throw std::invalid_argument(std::string(what) + " " + std::to_string(index) +
                              " is out of range; there are " + std::to_string(size));
}

// While one lasts, its thread takes subnormal numbers for zero. Many processors are slow on them.
class FlushSubnormals {
 public:
  FlushSubnormals() : saved_(mode()) { set_mode(saved_ | kFlush); }
  ~FlushSubnormals() { set_mode(saved_); }

 private:
#if defined(__x86_64__)
  static constexpr uint64_t kFlush = 0x8040;  // Results, and operands.
  static uint64_t mode() { return __builtin_ia32_stmxcsr(); }
  static void set_mode(uint64_t bits) { __builtin_ia32_ldmxcsr(static_cast<uint32_t>(bits)); }
#elif defined(__aarch64__)
  static constexpr uint64_t kFlush = 1 << 24;
  static uint64_t mode() {
    uint64_t bits;
    __asm__ volatile("mrs %0, fpcr" : "=r"(bits));
    return bits;
  }
  static void set_mode(uint64_t bits) { __asm__ volatile("msr fpcr, %0" : : "r"(bits) : "memory"); }
#else
  static constexpr uint64_t kFlush = 0;
  static uint64_t mode() { return 0; }
  static void set_mode(uint64_t) {}
#endif

  const uint64_t saved_;
};

// Working memory that starts on a cache line. Its contents last until it is next reserved.
class Scratch {
 public:
  template <typename T>
  T* reserve(int64_t count) {
    const int64_t bytes = count * sizeof(T);
    if (bytes > capacity_) {
      lines_.reset(new Line[ceil_div(bytes, kCacheLine)]);
      capacity_ = bytes;
    }
    return reinterpret_cast<T*>(lines_.get());
  }

 private:
  struct alignas(kCacheLine) Line {
    char bytes[kCacheLine];
  };

  std::unique_ptr<Line[]> lines_;
  int64_t capacity_ = 0;
};

struct Context {
  Context(int threads, bool bfloat16) : pool(threads), bfloat16(bfloat16) {}

  // Calls `work(row)` for each row, in pieces large enough to repay handing them to a thread.
  template <typename Work>
  void for_rows(int64_t rows, int64_t width, const Work& work) {
    constexpr int64_t kPieceElements = 4096;
    const int64_t grain = ceil_div(kPieceElements, std::max<int64_t>(width, 1));
    pool.run(ceil_div(rows, grain), [&](int64_t piece, int) {
      const int64_t end = std::min(rows, (piece + 1) * grain);
      for (int64_t row = piece * grain; row < end; ++row) work(row);
    });
  }

  Pool pool;
  Scratch scratch;
  const bool bfloat16;  // Of weights and pages. Activations are always float32.
};

struct InstructionSet {
  const char* name;
  int panel_width;
  void (*execute)(Context& context, Op op, const View* views, const double* parameters);
};

// Those that this machine runs, best first.
std::vector<const InstructionSet*> instruction_sets();

}  // namespace tailrace
