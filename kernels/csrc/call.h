// What Python asks of the kernels. cpu/calls.py writes these structures, and its callers check
// every shape beforehand; the kernels check the indices that they read from memory.
#pragma once

#include <cstdint>

namespace tailrace {

constexpr int kPageSize = 16;
constexpr int kMaxOperands = 10;
constexpr int kMaxParameters = 8;
constexpr int64_t kNowhere = -1;
constexpr int32_t kNoExpert = -1;

enum class Op : int64_t {
  kLinear,
  kGatedLinear,
  kEmbed,
  kRmsNorm,
  kAddRmsNorm,
  kRope,
  kSelect,
  kAttention,
  kSample,
  kPack,
  kConvolve,
  kDeltaRule,
  kRoute,
  kExperts,
  kMixExperts,
  kAdd,
  kAffine,
  kActivate,
  kGate,
  kMixHeads,
  kPackCodes,
  kSelectColumns,
  kCopy,
  kSoftCap,
  kAddLayerNorm,
  kEncoderAttention,
  kLora,
  kFloat32Linear,
  kAppendLatent,
  kLatentAttention,
  kHeadLinear,
  kChooseEntries,
  kAddEmbeddings,
  kCompress,
  kRopePairs,
  kCollapseStreams,
  kExpandStreams,
  kClamp,
  kRouteByToken,
  kSelectiveScan,
};

enum class Activation { kSilu, kSigmoid, kGelu, kGeluTanh, kRelu2 };
enum class Scoring { kSoftmax, kSigmoid, kSqrtSoftplus };
enum class Format : uint8_t {
  kFloat32,
  kBfloat16,
  kFloat16,
  kE4M3,
  kE8M0
};  // The last two: scales.
enum class CodeKind : uint8_t {
  kNone,
  kInt8,
  kInt4,
  kFp8,
  kFp4,
  kInt3,
  kInt5,
  kInt6,
  kUint2,
  kUint4,
  kUint5,
  kIq4
};

// The bytes of a whole number that is passed as a parameter. It is zero for plain weights.
struct Packing {
  CodeKind codes;
  Format scales;
  uint16_t group;
  bool has_zeros : 1, has_row_scales : 1, has_subscales : 1;
  bool rounds_activations : 1, is_gguf : 1;
};

// A `[rows, heads, width]` tensor whose last axis is contiguous. Strides count elements. An
// operand that was left out is all zeros.
struct View {
  int64_t address, rows, heads, width, row_stride, head_stride;

  template <typename T = float>
  T* at(int64_t row = 0, int64_t head = 0) const {
    return reinterpret_cast<T*>(address) + row * row_stride + head * head_stride;
  }
};

// Memory whose place and length change from one run of a program to the next.
struct Slot {
  int64_t address, rows;
};

struct Operand {
  int64_t slot;  // Unless negative, the view has this slot's rows and its address is an offset.
  View view;
};

struct Call {
  Op op;
  double parameters[kMaxParameters];
  Operand operands[kMaxOperands];
};

struct PageTable {
  int64_t offset, size;  // In the plan.
};

// A plan is the number of spans, the spans, and then their page numbers and images.
struct Span {
  int64_t start, length;
  PageTable pages, window_pages;
  int64_t source, target;
  int64_t images, image_count;  // In the plan, each has its first position and the one past it.
};

inline const Span* spans_of(const int64_t* plan) { return reinterpret_cast<const Span*>(plan + 1); }

struct Draw {
  uint64_t key;
  double temperature;
  int64_t top_k;
  double top_p, min_p;
};

}  // namespace tailrace
