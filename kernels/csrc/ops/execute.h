// Every operation. Each file of isa/ includes this once, in a namespace of its own, after its
// vector layer. Nothing in ops/ or simd/ may include a system header: see context.h.
//
// A row's result is the same bit for bit whatever its batch, the number of threads and the chunks
// of its prompt. NaN in one token reaches only the tokens that attend to it, and stale cache slots
// reach nothing.
#pragma once

#include "attention.h"
#include "compressor.h"
#include "convolve.h"
#include "elementwise.h"
#include "embed.h"
#include "encoder_attention.h"
#include "experts.h"
#include "head_linear.h"
#include "hyper.h"
#include "indexer.h"
#include "latent_attention.h"
#include "linear.h"
#include "lora.h"
#include "norm.h"
#include "pack.h"
#include "rope.h"
#include "rope_pairs.h"
#include "route.h"
#include "sample.h"
#include "scan.h"
#include "select.h"

Packing packing_from(int64_t parameter) { return load<Packing>(&parameter); }

template <typename T>
void execute_as(Context& context, Op op, const View* v, const double* parameters) {
  const auto whole = [parameters](int i) { return static_cast<int64_t>(parameters[i]); };
  const auto real = [parameters](int i) { return static_cast<float>(parameters[i]); };
  const auto packing = [&](int i) { return packing_from(whole(i)); };
  switch (op) {
    case Op::kLinear:
    case Op::kGatedLinear:
      return with_weights<T>(packing(0), [&](auto kind) {
        const Ending ending{op == Op::kLinear ? Ending::kPlain : Ending::kGated};
        linear(context, kind, v[0], v[1], v[2], v[3], ending);
      });
    case Op::kFloat32Linear:
      return linear(context, PlainWeights<float>{}, v[0], v[1], v[2], {}, {Ending::kPlain});
    case Op::kEmbed:
      return with_weights<T>(
          packing(0), [&](auto kind) { embed(context, kind, v[0], v[1], v[2], v[3], whole(1)); });
    case Op::kAddEmbeddings:
      return add_embeddings(context, v[0], v[1], v[2], whole(0));
    case Op::kExperts:
      return experts<T>(context, v[0], v[1], v[2],
                        {{v[3], v[4], packing(0)},
                         {v[5], v[6], packing(1)},
                         {v[7], v[8], packing(2)},
                         whole(3),
                         gating(real(4), real(5), real(6), whole(7))});
    case Op::kRmsNorm:
      return rms_norm(context, v[0], v[1], v[2], nullptr, real(0));
    case Op::kAddRmsNorm:
      return rms_norm(context, v[0], v[1], v[3], &v[2], real(0));
    case Op::kAddLayerNorm:
      return add_layer_norm(context, v[0], v[1], v[2], v[3].at(), v[4].at(), real(0));
    case Op::kEncoderAttention:
      return encoder_attention(context, v[0], v[1], v[2], v[3], v[4], v[5]);
    case Op::kLora:
      return lora<T>(context, v[0], v[1], v[2], v[3],
                     {v[4], v[5], v[6].at<int64_t>(), v[7].at<int64_t>(), whole(0)});
    case Op::kRope:
      return rope(context, v[0], v[1], v[2], v[3], v[4]);
    case Op::kSelect:
      return select_rows(context, v[0], v[1], v[2]);
    case Op::kSelectColumns:
      return select_columns(context, v[0], v[1], v[2].at<int64_t>());
    case Op::kCopy:
      return copy_rows(context, v[0], v[1]);
    case Op::kAttention:
      return (whole(2) ? attend<Byte> : attend<T>)(context, v[0], v[1], v[2], v[3], v[5],
                                                   v[4].at<int64_t>(), {whole(1), whole(3) != 0},
                                                   v[6].at(), real(0));
    case Op::kAppendLatent:
      return append_latent<T>(context, v[0], v[1], v[2].at<int64_t>(), {v[3], whole(0), whole(1)});
    case Op::kLatentAttention:
      return attend_latent<T>(
          context, v[0], v[1], v[2], v[3].at<int64_t>(),
          {{{v[6], whole(1), whole(2)}, v[4]}, {{v[7], whole(3), whole(4)}, v[5]}}, v[8].at(),
          real(0));
    case Op::kChooseEntries:
      return Indexer<T>(v[0], v[1], v[2], v[3].at<int64_t>(), {v[4], 0, whole(0)}).run(context);
    case Op::kHeadLinear:
      return head_linear<T>(context, v[0], v[1], v[2]);
    case Op::kSample:
      return sample(context, v[0], v[1], v[2].at<Draw>());
    case Op::kPack:
      return pack<T>(context, v[0], v[1], static_cast<Format>(whole(0)), whole(1), whole(2));
    case Op::kPackCodes:
      return pack_parts(context, v[0], {v[1], v[2], v[3], v[4], v[5], v[6]}, packing(0), whole(1),
                        whole(2));
    case Op::kConvolve:
      return convolve(context, v[0], v[1], v[2].at<int64_t>(), v[3], v[4].at(), v[5], whole(0));
    case Op::kDeltaRule:
      return scan<true>(context, {v[0], v[1], v[2], v[3], v[4], v[5], v[7].at(), v[8].at(), v[9]},
                        v[6].at<int64_t>());
    case Op::kSelectiveScan:
      return scan<false>(context, {v[0], v[1], v[2], v[3], v[4], v[6], v[7].at(), v[8].at(), v[9]},
                         v[5].at<int64_t>());
    case Op::kRoute:
      return route(context, v[0], v[1], v[2],
                   {v[3].at(), v[4].at(), whole(0), whole(1), whole(2) != 0,
                    static_cast<Scoring>(whole(3)), whole(4), whole(5)});
    case Op::kRouteByToken:
      return route_by_token(context, v[0], v[1], v[2], v[3], v[4],
                            {nullptr, v[5].at(), whole(0), whole(1), whole(2) != 0,
                             static_cast<Scoring>(whole(3)), 1, 1});
    case Op::kMixExperts:
      return mix_experts(context, v[0], v[1], v[2], v[3]);
    case Op::kAdd:
      return add(context, v[0], v[1], v[2]);
    case Op::kCompress:
      return compress(context, v[0], v[1], v[2], v[3].at<int64_t>(), v[4], v[5]);
    case Op::kRopePairs:
      return rope_pairs(context, v[0], v[1], v[2], whole(0), whole(1));
    case Op::kCollapseStreams:
      return collapse_streams(context, v[0], v[1], v[2], v[3],
                              {v[4].at(), v[5].at(), real(0), real(1), whole(2)});
    case Op::kExpandStreams:
      return expand_streams(context, v[0], v[1], v[2], v[3]);
    case Op::kClamp:
      return clamp(context, v[0], v[1], real(0), real(1));
    case Op::kAffine:
      return affine(context, v[0], v[1], v[2].at(), v[3].at());
    case Op::kActivate:
      return activate(context, v[0], v[1], static_cast<Activation>(whole(0)));
    case Op::kSoftCap:
      return soft_cap(context, v[0], v[1], real(0));
    case Op::kGate:
      return gate(context, v[0], v[1], v[2], static_cast<Activation>(whole(0)));
    case Op::kMixHeads:
      return mix_heads(context, v[0], v[1], v[2]);
  }
}

void execute(Context& context, Op op, const View* views, const double* parameters) {
  (context.bfloat16 ? execute_as<Bf16> : execute_as<float>)(context, op, views, parameters);
}
