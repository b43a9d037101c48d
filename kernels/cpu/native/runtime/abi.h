// Generated from kernels/cpu/abi.py, which explains the fields. Do not edit: change that file, and run
//     python -m specloom.kernels.cpu.generate_abi
// clang-format off
#pragma once

#include "view.h"

constexpr int kNone = -1;  // in place of a page, a slot or an offset
constexpr int kPageSize = 16;  // tokens in a page of the KV cache
constexpr int kPanel = 16;  // rows of a weight in a panel
constexpr int kCodeBlock = 32;  // columns in a block of quantised codes
constexpr int kSpan = 256;  // columns that have the same outer scale

enum class Type : i64 { kFloat32, kBfloat16, kFloat16 };
constexpr int kTypeCount = 3;

enum class Code : i64 { kNone, kInt2, kInt3, kInt4, kInt5, kInt6, kInt8, kE2m1, kE4m3, kSign, kNf4, kFp4, kIq4, kIq3S, kIq3Xxs, kIq2S, kIq2Xs, kIq2Xxs, kIq1 };
constexpr int kCodeCount = 19;

enum class ScaleType : i64 { kFloat32, kBfloat16, kFloat16, kE4m3, kE8m0, kInt8, kUint4, kOdd4 };
constexpr int kScaleTypeCount = 8;

enum class Function : i64 { kIdentity, kSilu, kGelu, kGeluTanh, kRelu, kRelu2, kSigmoid, kTanh };
constexpr int kFunctionCount = 8;

enum class Scoring : i64 { kSigmoid, kSoftmax, kSqrtSoftplus };
constexpr int kScoringCount = 3;

enum class Ceiling : i64 { kRead, kFloat32, kBfloat16, kInt8 };
constexpr int kCeilingCount = 4;

enum class Status : i64 { kDone, kBadIndex, kNoResource };
constexpr int kStatusCount = 3;

struct Scheme {
  Code code;
  ScaleType scale_type;
  i64 group;
  i64 spanned;
  double unit;
  const char* levels;
  const std::uint32_t* grid;
  i64 outer;
  i64 outer_minima;
  i64 scales;
  i64 minima;
  i64 zeros;
  i64 high;
  i64 signs;
  i64 codes;
};

struct Weight {
  const char* data;
  Type type;
  i64 count;
  i64 rows;
  i64 columns;
  i64 panel_bytes;
  Scheme scheme;
};

struct Batch {
  i64 rows;
  i64 sequences;
  const std::int32_t* positions;
  const std::int32_t* horizons;
  const std::int32_t* sequence_of;
  const std::int32_t* save_slots;
  const std::int32_t* starts;
  const std::int32_t* source_slots;
  const std::int32_t* target_slots;
};

struct Activation {
  Function function;
  double slope;
  double limit;
  double offset;
  i64 limit_after;
  double silu_cap;
  double up_cap;
};

struct KvPages {
  View<void> view;
  Type type;
  Floats scales;
};

struct AnglesFields {
  Batch batch;
  Floats frequencies;
  Pair scales;
  i64 threshold;
  Floats out;
  i64 block;
  Indices shifts;
};

struct AttendFields {
  Batch batch;
  Indices table;
  Floats q;
  KvPages keys;
  KvPages values;
  Floats out;
  double scale;
  i64 window;
  i64 chunk;
  double soft_cap;
  Floats slopes;
  Floats sinks;
  Indices chosen;
  i64 block;
  Floats distance_bias;
  Floats row_sinks;
  i64 both_ways;
  Indices spans;
  i64 bias_ahead;
  i64 bfloat16_model;
};

struct ExpandPagesFields {
  Batch batch;
  Indices table;
  KvPages pages;
  Weight k;
  Weight v;
  i64 first_head;
  KvPages keys;
  KvPages values;
};

struct RotateFields {
  Floats x;
  Floats angles;
  i64 interleaved;
};

struct WritePagesFields {
  Batch batch;
  Indices table;
  Floats x;
  KvPages pages;
};

struct AttendCompressedFields {
  Batch batch;
  Indices table;
  Floats q;
  KvPages keys;
  i64 window;
  Indices block_table;
  KvPages pages;
  i64 block;
  Indices chosen;
  Floats sinks;
  double scale;
  Floats out;
};

struct CompressFields {
  Batch batch;
  Indices table;
  KvPages pages;
  Floats bias;
  Floats out;
};

struct WriteBlocksFields {
  Batch batch;
  Indices table;
  Floats x;
  KvPages pages;
  i64 block;
};

struct ExpertsFields {
  Floats x;
  Indices ids;
  Floats weights;
  Indices slots;
  Weight up;
  Weight more_up;
  Floats up_bias;
  Weight down;
  Floats down_bias;
  Activation activation;
  Floats inner;
  Floats outer;
  Floats out;
  i64 weight_input;
  i64 accumulate;
};

struct RouteFields {
  Floats logits;
  Indices ids;
  Floats weights;
  Scoring scoring;
  Floats bias;
  i64 groups;
  i64 top_groups;
  i64 group_best;
  i64 renormalize;
  double eps;
  double scale;
};

struct EmbedFields {
  Weight table;
  Indices ids;
  Floats out;
  double scale;
  i64 offset;
  i64 accumulate;
};

struct GatherFields {
  Floats x;
  Indices rows;
  Floats out;
};

struct LinearFields {
  Floats x;
  Weight weight;
  Floats bias;
  Floats out;
};

struct ReorderFields {
  Floats x;
  Indices columns;
  Floats out;
};

struct HashNgramsFields {
  Batch batch;
  Indices ids;
  Indices multipliers;
  Indices sizes;
  Indices offsets;
  i64 boundary;
  Floats state;
  Indices rows;
};

struct MatchGateFields {
  Floats q;
  Floats k;
  Floats v;
  double floor;
  Floats out;
};

struct ActivateFields {
  Activation activation;
  Floats x;
  Floats y;
  Floats out;
};

struct AddFields {
  Floats x;
  Floats y;
  Floats out;
  double x_scale;
  double y_scale;
};

struct LimitFields {
  Floats x;
  double bound;
  i64 soft;
};

struct NormFields {
  Floats x;
  Floats weight;
  Floats bias;
  double eps;
  Floats out;
  i64 center;
  Floats gate;
  Activation gate_activation;
  i64 gate_first;
};

struct ChannelDeltaRuleFields {
  Batch batch;
  Floats q;
  Floats k;
  Floats v;
  Floats decay;
  Floats beta;
  Floats log_rate;
  Floats decay_bias;
  Floats state;
  Floats out;
  double log_decay_floor;
};

struct ChannelScanFields {
  Batch batch;
  Floats x;
  Floats b;
  Floats c;
  Floats step;
  Floats log_rate;
  Floats skip;
  Floats state;
  Floats out;
};

struct ConvolveFields {
  Batch batch;
  Floats x;
  Floats weight;
  Floats bias;
  Activation activation;
  Floats state;
  Floats out;
};

struct DeltaRuleFields {
  Batch batch;
  Floats q;
  Floats k;
  Floats v;
  Floats decay;
  Floats beta;
  Floats log_rate;
  Floats decay_bias;
  Floats state;
  Floats out;
  double beta_scale;
};

struct ScanFields {
  Batch batch;
  Floats x;
  Floats b;
  Floats c;
  Floats step;
  Floats log_rate;
  Floats step_bias;
  Floats skip;
  Floats state;
  Floats out;
  Pair step_range;
};

struct DrawTokensFields {
  Floats logits;
  Indices logit_rows;
  Floats settings;
  Indices top_k;
  Indices starts;
  Indices adjusted;
  Floats adjustments;
  Indices mask_of;
  Indices masks;
  Indices out;
};

struct PoolPagesFields {
  Batch batch;
  Indices table;
  KvPages pages;
  Floats out;
  i64 block;
  Floats bias;
};

struct ScorePagesFields {
  Indices table;
  Indices sequence_of;
  Indices positions;
  Floats q;
  KvPages keys;
  Floats out;
  i64 block;
  i64 pooled;
  i64 rectified;
  Floats weights;
};

struct TopBlocksFields {
  Indices positions;
  Floats scores;
  Indices out;
  i64 count;
  i64 block;
  i64 pooled;
  i64 local;
  i64 tail;
};

struct MixStreamsFields {
  Floats streams;
  i64 keep;
  Floats matrix;
  Floats branch;
  Floats gains;
};

struct ProjectStreamsFields {
  Floats x;
  Floats weight;
  double eps;
  Floats out;
};

struct SumStreamsFields {
  Floats streams;
  Floats weights;
  Floats out;
  double scale;
};

struct WeighStreamsFields {
  Floats logits;
  Floats scale;
  Floats offset;
  Floats out;
  i64 streams;
  double eps;
  double write_scale;
  double write_eps;
  i64 iterations;
};

// An operation's kind is its index in this list. ops/ derives each from its fields.
template <class... Op>
struct OperationList {};
using Operations = OperationList<
    struct Angles,
    struct Attend,
    struct ExpandPages,
    struct Rotate,
    struct WritePages,
    struct AttendCompressed,
    struct Compress,
    struct WriteBlocks,
    struct Experts,
    struct Route,
    struct Embed,
    struct Gather,
    struct Linear,
    struct Reorder,
    struct HashNgrams,
    struct MatchGate,
    struct Activate,
    struct Add,
    struct Limit,
    struct Norm,
    struct ChannelDeltaRule,
    struct ChannelScan,
    struct Convolve,
    struct DeltaRule,
    struct Scan,
    struct DrawTokens,
    struct PoolPages,
    struct ScorePages,
    struct TopBlocks,
    struct MixStreams,
    struct ProjectStreams,
    struct SumStreams,
    struct WeighStreams>;

// Tells a library that was built from other declarations than these.
EXPORT i64 specloom_abi_checksum() { return 3777783678; }
