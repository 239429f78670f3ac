// The C interface of samebits, in C99. docs/c-api.md has examples, and the rules of the ABI.
//
// An op is a struct of tensors and options, and a function that runs it:
//
//   samebits_rms_norm_args op;
//   SAMEBITS_INIT(&op, SAMEBITS_KIND_RMS_NORM);
//   op.x = samebits_packed(x, SAMEBITS_BF16, device, 2, shape);
//   ...
//   if (samebits_rms_norm(&op, NULL, NULL) != SAMEBITS_OK) puts(samebits_last_error());
//
// It runs where its tensors live: the twin on the CPU, a kernel on a GPU. An op never allocates GPU memory,
// synchronises, or reads GPU memory from the host, so any call can be captured in a CUDA graph.
//
// Any function may be called from any thread. Structs and lists are read only during the call. All text that
// comes back, except samebits_last_error()'s, lives as long as the library.
#ifndef SAMEBITS_H
#define SAMEBITS_H

// NOLINTBEGIN(modernize-*, readability-identifier-naming): this is C.
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

// ---- Versions and errors ----------------------------------------------------------------------------------

// Changes only if a program built before would be misread. New ops, and new fields of a struct, keep it.
#define SAMEBITS_ABI_VERSION 1
// Names the orders of roundings. A call gives the bits of the version that it asks for, or is refused.
#define SAMEBITS_NUMERICS_VERSION 2

// Of the library that is loaded, which may be newer than this header.
const char* samebits_version(void);  // Such as "0.1.0".
uint32_t samebits_abi_version(void);
uint32_t samebits_numerics_version(void);  // The newest that it has.

// Later releases may add failures. After INVALID_ARGUMENT or a MISMATCH, nothing was launched or written.
typedef uint32_t samebits_status;
enum {
  SAMEBITS_OK = 0,
  SAMEBITS_INVALID_ARGUMENT = 1,
  SAMEBITS_DEVICE_ERROR = 2,       // The GPU is missing, unsupported or out of memory, or its driver failed.
  SAMEBITS_ABI_MISMATCH = 3,       // A struct was not initialised, or is from another ABI or a later release.
  SAMEBITS_NUMERICS_MISMATCH = 4,  // The library does not have the numerics version that a struct asks for.
  SAMEBITS_FAILURE = 5             // Anything else, such as running out of host memory.
};

// One line that names the cause of this thread's latest failure, until its next one. Never null.
const char* samebits_last_error(void);

// ---- Initialising a struct --------------------------------------------------------------------------------

// The kinds of the ops are listed with them.
typedef uint32_t samebits_kind;
enum {
  SAMEBITS_KIND_LAUNCH = 1,
  SAMEBITS_KIND_PLAN = 2,
  SAMEBITS_KIND_GPU_INFO = 3,
  SAMEBITS_KIND_ROPE_CONFIG = 4,
  SAMEBITS_KIND_EXL3_EXPERTS_CONFIG = 5
};

// The start of every struct that a function takes. It has this layout in every ABI.
typedef struct samebits_header {
  uint32_t abi_version;
  uint32_t numerics_version;
  samebits_kind kind;
  uint32_t size;  // Of the whole struct, in bytes.
} samebits_header;

// Fills in the header of a struct of `size` bytes, and gives each field its default: zero or absent, unless
// its comment says otherwise. If it fails, every function that gets the struct fails likewise, so the status
// may be ignored.
samebits_status samebits_init(samebits_header* header, samebits_kind kind, size_t size, uint32_t abi_version,
                              uint32_t numerics_version);

#define SAMEBITS_INIT(pointer, kind)                                                 \
  samebits_init(&(pointer)->header, (kind), sizeof *(pointer), SAMEBITS_ABI_VERSION, \
                SAMEBITS_NUMERICS_VERSION)

// ---- Devices and memory -----------------------------------------------------------------------------------

typedef uint32_t samebits_device_kind;
enum { SAMEBITS_CPU = 0, SAMEBITS_CUDA = 1 };

// It has this layout in every ABI.
typedef struct samebits_device {
  samebits_device_kind kind;
  int32_t index;  // CUDA's number for a GPU, and 0 for the CPU.
} samebits_device;

typedef struct samebits_gpu_info {
  samebits_header header;
  const char* name;
  int32_t compute_capability;  // 90 for Hopper.
  int32_t sm_count;
} samebits_gpu_info;

// Zero if the library was built without CUDA, or no driver is installed.
samebits_status samebits_gpu_count(int32_t* count);
samebits_status samebits_describe_gpu(int32_t index, samebits_gpu_info* info);

// SAMEBITS_OK if this build can run on `device`. If not, samebits_last_error() says why.
samebits_status samebits_check_device(samebits_device device);

// Devices with one profile give the same bits. It is "hopper" for a Hopper GPU and for the CPU, and
// "portable-sm_86" and the like for other GPUs.
samebits_status samebits_arithmetic_profile(samebits_device device, const char** profile);

// What the library has machine code for, such as "sm_90a sm_80 sm_86". Empty without CUDA.
samebits_status samebits_compiled_architectures(const char** names);

// Ops take any memory and any stream of a GPU's primary context, which is the CUDA runtime's. These four are
// for a program that has no CUDA of its own. A `stream` is a cudaStream_t; null is the default stream.

// Uninitialised, and aligned to 256 bytes. Zero bytes give null.
samebits_status samebits_allocate(samebits_device device, size_t bytes, void** data);
// Null is allowed.
samebits_status samebits_free(samebits_device device, void* data);
// In the order of `stream`. A copy to or from the CPU is done with that memory on return.
samebits_status samebits_copy(samebits_device target_device, void* target, samebits_device source_device,
                              const void* source, size_t bytes, void* stream);
samebits_status samebits_synchronize(samebits_device device, void* stream);

// ---- Tensors ----------------------------------------------------------------------------------------------

typedef uint32_t samebits_bool;  // 0 or 1.

typedef uint32_t samebits_dtype;
enum {
  SAMEBITS_F32 = 0,
  SAMEBITS_BF16 = 1,
  SAMEBITS_F16 = 2,
  SAMEBITS_E4M3 = 3,
  SAMEBITS_E8M0 = 4,
  SAMEBITS_F64 = 5,
  SAMEBITS_U8 = 6,
  SAMEBITS_I16 = 7,
  SAMEBITS_I32 = 8,
  SAMEBITS_I64 = 9
};

#define SAMEBITS_MAX_RANK 6

// Memory that the caller owns. A tensor with rank 0 and null data is absent, which only those marked
// "Optional" may be. Ops write only to those marked "written" or "updated".
typedef struct samebits_tensor {
  void* data;
  samebits_device device;
  samebits_dtype dtype;
  int32_t rank;
  int64_t shape[SAMEBITS_MAX_RANK];    // Outermost first. Entries from `rank` on are not read.
  int64_t strides[SAMEBITS_MAX_RANK];  // In elements.
} samebits_tensor;

// Row-major memory without gaps. A bad rank or shape gives a tensor that every op refuses.
static inline samebits_tensor samebits_packed(const void* data, samebits_dtype dtype, samebits_device device,
                                              int32_t rank, const int64_t* shape) {
  samebits_tensor tensor = {(void*)(uintptr_t)data, device, dtype, shape ? rank : -1, {0}, {0}};
  uint64_t stride = 1;
  for (int32_t axis = tensor.rank <= SAMEBITS_MAX_RANK ? tensor.rank : 0; axis > 0; --axis) {
    tensor.shape[axis - 1] = shape[axis - 1];
    tensor.strides[axis - 1] = (int64_t)stride;
    if (shape[axis - 1] > 0) stride *= (uint64_t)shape[axis - 1];
  }
  return tensor;
}

// ---- Planning and running ---------------------------------------------------------------------------------
// Each op's function checks it and runs it; on a GPU, it queues it. `launch` may be null, for the defaults.
// Unless `ran` is null, it gets the plan that was followed.

// How to run an op. Nothing here changes a bit of the result: the op's own header names its numerics version.
typedef struct samebits_launch {
  samebits_header header;
  void* stream;  // A cudaStream_t. Null is the default stream; the CPU ignores it.
  // Scratch memory on the op's device: at least what its plan asks for, 256-byte aligned, with any content.
  void* workspace;
  size_t workspace_bytes;
  const char* variant;  // One of samebits_variants() to force. Null lets dispatch choose.
  int32_t max_sms;      // Schedule as if the GPU had only this many SMs. Zero means all of them.
} samebits_launch;

// The caller initialises it, and the library fills it in.
typedef struct samebits_plan {
  samebits_header header;
  samebits_device device;
  const char* variant;  // "twin" on the CPU.
  size_t workspace_bytes;
} samebits_plan;

// Checks any op, given as &op.header, and says what running it would do and need. `launch` may be null.
samebits_status samebits_plan_op(const samebits_header* op, const samebits_launch* launch,
                                 samebits_plan* plan);

// Sets `count` to the number of variants that can take this call, and stores the first `capacity` names.
samebits_status samebits_variants(const samebits_header* op, const char** names, size_t capacity,
                                  size_t* count);

// Dispatch consults a table of measured winners, which changes speed and never a bit. `samebits bench
// --sweep` writes one for any card. A file that is refused, such as one of another format version, leaves
// the table in use as it was.
samebits_status samebits_load_tuning_table(const char* path);
samebits_status samebits_unload_tuning_table(void);             // Goes back to the built-in table.
samebits_status samebits_tuning_table_card(const char** card);  // On which the table in use was swept.

// A copy of one layer's experts on a device, gathered so that exl3_moe can reach any of them in one launch.
typedef struct samebits_exl3_experts samebits_exl3_experts;

// ---- The ops ----------------------------------------------------------------------------------------------
// scripts/generate_ops.py writes this part from the C++ headers that its sections are named after, so change
// those and not this. Sketches of calls in the comments are in C++'s notation.
// clang-format off

// SAMEBITS_KIND_X is the kind of samebits_x_args.
enum {
  SAMEBITS_KIND_FP8_QUANTIZE = 100,
  SAMEBITS_KIND_FP8_QUANTIZE_WEIGHT = 101,
  SAMEBITS_KIND_FP8_GEMM = 102,
  SAMEBITS_KIND_FP8_GROUPED_GEMM = 103,
  SAMEBITS_KIND_FP8_MASKED_GEMM = 104,
  SAMEBITS_KIND_DENSE_GEMM = 105,
  SAMEBITS_KIND_EXL3_DECODE = 106,
  SAMEBITS_KIND_EXL3_LINEAR = 107,
  SAMEBITS_KIND_EXL3_LINEARS = 108,
  SAMEBITS_KIND_RMS_NORM = 109,
  SAMEBITS_KIND_SWIGLU = 110,
  SAMEBITS_KIND_ROPE = 111,
  SAMEBITS_KIND_EMBEDDING = 112,
  SAMEBITS_KIND_ROUTE = 113,
  SAMEBITS_KIND_EXL3_MOE = 114,
  SAMEBITS_KIND_FP8_MOE = 115,
  SAMEBITS_KIND_DENSE_MOE = 116,
  SAMEBITS_KIND_CACHE_WRITE = 117,
  SAMEBITS_KIND_PAGED_ATTENTION = 118,
  SAMEBITS_KIND_RMS_NORM_QUANTIZE = 119,
  SAMEBITS_KIND_SWIGLU_QUANTIZE = 120,
  SAMEBITS_KIND_ROPE_CACHE_WRITE = 121,
  SAMEBITS_KIND_OUTPUT_GATE = 122,
  SAMEBITS_KIND_OUTPUT_GATE_QUANTIZE = 123,
  SAMEBITS_KIND_TOP_K = 124,
  SAMEBITS_KIND_INDEX_PREPARE = 125,
  SAMEBITS_KIND_INDEX_SCORES = 126,
  SAMEBITS_KIND_INDEX_SELECT = 127,
  SAMEBITS_KIND_EXPAND_BLOCKS = 128,
  SAMEBITS_KIND_RESOLVE_SLOTS = 129,
  SAMEBITS_KIND_SPARSE_ATTENTION = 130,
  SAMEBITS_KIND_SPARSE_PARTIALS = 131,
  SAMEBITS_KIND_MERGE_PARTIALS = 132,
  SAMEBITS_KIND_CAUSAL_CONV = 133,
  SAMEBITS_KIND_GATED_NORM = 134,
  SAMEBITS_KIND_GATED_DELTA_NET = 135,
  SAMEBITS_KIND_HYPER_INJECT = 136,
  SAMEBITS_KIND_HYPER_MIX = 137,
  SAMEBITS_KIND_HYPER_GATES = 138,
  SAMEBITS_KIND_HYPER_MEAN = 139,
  SAMEBITS_KIND_NGRAM_HASH = 140,
  SAMEBITS_KIND_NGRAM_GATE = 141,
  SAMEBITS_KIND_GREEDY_CHOICE = 142,
  SAMEBITS_KIND_SAMPLE = 143,
  SAMEBITS_KIND_MOE_COMBINE = 144,
  SAMEBITS_KIND_HEAD_GEMM = 145,
  SAMEBITS_KIND_LATENT_CACHE_WRITE = 146,
  SAMEBITS_KIND_LATENT_ATTENTION = 147,
  SAMEBITS_KIND_TOKEN_KEY_WRITE = 148,
  SAMEBITS_KIND_TOKEN_SCORES = 149,
  SAMEBITS_KIND_TOKEN_SELECT = 150,
};

// ---- activation.hpp ---------------------------------------------------------------------------------------

typedef uint32_t samebits_activation_kind;
enum {
  SAMEBITS_ACTIVATION_SWIGLU = 0,          // silu(gate) * up
  // gpt-oss: g * sigmoid(alpha * g) * (u + 1), with g at most `limit` and u within it
  SAMEBITS_ACTIVATION_CLAMPED_SWIGLU = 1,
  SAMEBITS_ACTIVATION_GELU = 2,            // gelu(gate) * up
  SAMEBITS_ACTIVATION_GELU_TANH = 3,       // The same with gelu's tanh form.
  SAMEBITS_ACTIVATION_LIMITED_SWIGLU = 4,  // silu(g) * u, with g at most `limit` and u within it
};

// How a gated MLP joins its two projections.
typedef struct samebits_activation {
  samebits_activation_kind kind;
  float alpha;  // Default: 1.702.
  float limit;  // Default: 7.0.
} samebits_activation;

// out = silu(gate) * up, or another activation. Leading axes are flattened to rows, which may have any even
// spacing: gate and up can be the halves of one buffer.
typedef struct samebits_swiglu_args {
  samebits_header header;
  samebits_tensor gate;  // [..., I] f32, bf16 or f16
  samebits_tensor up;    // [..., I], the dtype of gate
  samebits_tensor out;   // [..., I] f32, bf16 or f16, written. It may be gate or up itself.
  samebits_activation activation;
} samebits_swiglu_args;
samebits_status samebits_swiglu(
    const samebits_swiglu_args* op, const samebits_launch* launch, samebits_plan* ran);

// ---- attention.hpp ----------------------------------------------------------------------------------------
// Causal grouped-query attention over a paged cache, with FlashInfer's conventions for pages and ragged
// batches.
//
// K and V caches are two views [pages, page_size, kv_heads, head_size] of bf16 or f16. Their first three
// strides are free, so they may be separate, or interleaved by page or by token. page_size is a multiple of
// 16, head_size is 64, 128 or 256, and there are fewer than 2^31 slots (pages x page_size). Unused slots may
// hold anything.
//
// An FP8 cache is u8, with head_size + 8 bytes on its last axis and heads on 8-byte boundaries. A write
// quantizes each head by itself, and attention widens it to the dtype of q: see docs/orders/cache-formats.md.
// Where a tensor must have the dtype of the caches, it may then be bf16 or f16.
//
// In every 16- or 32-bit float view here, the last axis is contiguous and each head starts on a 16-byte
// boundary. The other strides are free, so q, k and v may be column ranges of one fused buffer.

// Copies row i of k and v to slot slots[i] = page * page_size + offset. A slot outside the cache, such as -1,
// marks a padding row, which writes nothing. The other slots of one call must be distinct.
typedef struct samebits_cache_write_args {
  samebits_header header;
  samebits_tensor k;        // [rows, kv_heads, head_size], the dtype of the caches
  samebits_tensor v;        // [rows, kv_heads, head_size]
  samebits_tensor slots;    // [rows] i32
  samebits_tensor k_cache;  // written
  samebits_tensor v_cache;  // written
} samebits_cache_write_args;
samebits_status samebits_cache_write(
    const samebits_cache_write_args* op, const samebits_launch* launch, samebits_plan* ran);

// out = softmax(scale * q k^T) v, where query head h reads KV head h / (heads / kv_heads).
//
// Request b owns rows [qo_indptr[b], qo_indptr[b + 1]) of q, and the pages listed in
// kv_indices[kv_indptr[b] .. kv_indptr[b + 1]). Its last page holds kv_last_page_len[b] tokens. Its rows are
// its last tokens, already written to the cache, and each attends to the tokens up to itself.
//
// The four index arrays are read where the tensors live, so they may change between replays of a graph. They
// never cause an access outside the views.
// - Padding rows get zeros: rows that no request owns, and rows that would lie before their request's first
//   token, such as those of a request with no pages.
// - A row gets NaN if it attends to more than max_kv_length tokens or to a page outside the cache, or if its
//   request's kv_indptr or kv_last_page_len is out of range. All rows do if qo_indptr descends or leaves
//   [0, rows].
typedef struct samebits_paged_attention_args {
  samebits_header header;
  samebits_tensor q;                 // [rows, heads, head_size], the dtype of the caches
  samebits_tensor k_cache;
  samebits_tensor v_cache;
  samebits_tensor qo_indptr;         // [requests + 1] i32
  samebits_tensor kv_indptr;         // [requests + 1] i32
  samebits_tensor kv_indices;        // [any] i32
  samebits_tensor kv_last_page_len;  // [requests] i32
  samebits_tensor out;               // [rows, heads, head_size] f32 or the dtype of q, written
  // No request has more tokens than this. It sizes the grid and the workspace, and changes no bit of a row
  // within it. From 1 to 2^24.
  int64_t max_kv_length;
  float scale;                       // Optional (0 if absent): Positive. The default is 1 / sqrt(head_size).
} samebits_paged_attention_args;
samebits_status samebits_paged_attention(
    const samebits_paged_attention_args* op, const samebits_launch* launch, samebits_plan* ran);

// ---- deltanet.hpp -----------------------------------------------------------------------------------------
// The recurrent layers of Qwen's hybrid models. Prefill and decode have one order: docs/orders/deltanet.md.
//
// Request i owns rows [qo_indptr[i], qo_indptr[i + 1]): consecutive tokens, the first of them at the position
// that `positions` gives for its row. It keeps what later calls need in slot states[i], which no other
// request of the call may have. No slot needs clearing. To take back up to max_drafts tokens, which may span
// calls, just start the next call at an earlier position.
//
// The index arrays are read where the tensors live, and never cause an access outside the views. Results are
// unspecified if qo_indptr descends. A row is padding, and gets zeros, if no request owns it, or if its
// request has a negative slot or first position. It is invalid, and gets NaN, if its request's slot does not
// exist or its positions pass 2^30. Neither kind changes a slot.
//
// A call has at most 65535 requests, and max_drafts is at most 16.
//
// Rows are contiguous and may have any spacing, so they can be column ranges of one projection's output. All
// float tensors but a, b, a_log, dt_bias and scale have rows that start on 16-byte boundaries.
// Limit on recurrent drafts: 16.

typedef uint32_t samebits_norm_gate;
enum {
  SAMEBITS_GATE_SILU = 0,
  SAMEBITS_GATE_SIGMOID = 1,
};

// out[t] = silu(the sum over i of weight[:, i] * x[t - (3 - i) * dilation]), with zeros before position 0.
typedef struct samebits_causal_conv_args {
  samebits_header header;
  samebits_tensor x;          // [rows, channels] f32, bf16 or f16; channels is a multiple of 8
  samebits_tensor weight;     // [channels, 4] f32, bf16 or f16, packed
  samebits_tensor qo_indptr;  // [requests + 1] i32
  samebits_tensor positions;  // [rows] i32
  samebits_tensor states;     // [requests] i32
  samebits_tensor history;    // [slots, 3 * dilation + max_drafts, channels], the dtype of x, updated
  samebits_tensor out;        // [rows, channels] f32, bf16 or f16, written
  int32_t dilation;           // From 1 to 16. Default: 1.
  samebits_bool accumulate;   // Add the result to `out`, whose padding rows then stay as they are.
} samebits_causal_conv_args;
samebits_status samebits_causal_conv(
    const samebits_causal_conv_args* op, const samebits_launch* launch, samebits_plan* ran);

// Where a gated norm's result goes: to `out`, or through fp8_quantize to `q` and `scale`, or both.
typedef struct samebits_gated_output {
  samebits_tensor out;          // Optional: [rows, heads * 128] f32, bf16 or f16, written
  samebits_tensor q;            // Optional: [rows, heads * 128] e4m3, written
  samebits_tensor scale;        // Optional: [rows, heads] f32, written
  // bf16 or f16. The result is narrowed to it before it is quantized. Default: bf16.
  samebits_dtype normed_dtype;
  samebits_bool ue8m0;
} samebits_gated_output;

// x / sqrt(mean(x^2) + epsilon) * weight * gate(z), for each head of 128.
typedef struct samebits_gated_norm_args {
  samebits_header header;
  samebits_tensor x;       // [rows, heads * 128] f32, bf16 or f16
  samebits_tensor z;       // [rows, heads * 128] f32, bf16 or f16
  samebits_tensor weight;  // [128] f32, bf16 or f16
  samebits_gated_output output;
  samebits_norm_gate gate;
  float epsilon;           // Default: 1e-6.
} samebits_gated_norm_args;
samebits_status samebits_gated_norm(
    const samebits_gated_norm_args* op, const samebits_launch* launch, samebits_plan* ran);

// All of a delta-net layer between its projections: causal_conv of qkv into f32, the gated delta rule, and
// gated_norm. Hv is a multiple of Hk and at most 1024, and value head i uses key head i / (Hv / Hk).
//
// A request's slot has taken in its first settled_before tokens for good; with 0 it counts as empty, whatever
// it holds. The tokens from there to its first row were drafts of earlier calls. Afterwards it has taken in
// settled_after tokens. `matrices` hold the settled tokens up to a multiple of 16, and all later
// ones are replayed from `history`, so the two belong together. With `first` and `end` the positions of its
// rows, a request is invalid unless
//
//   0 <= settled_before <= first <= settled_before + max_drafts, and
//   settled_before <= settled_after <= end <= settled_after + max_drafts.
//
// If qkv and the results (`out`, and `normed_dtype` with `q`) are all bf16, the rule takes a coarser and
// faster order. So a sequence must keep to the same types.
//
// A slot serves one numerics version. In version 1, rings may be 12 tokens shorter. A request without rows is
// left alone. On a GPU the op needs a workspace.
typedef struct samebits_gated_delta_net_args {
  samebits_header header;
  samebits_tensor qkv;             // [rows, (2 Hk + Hv) * 128] f32, bf16 or f16
  samebits_tensor z;               // [rows, Hv * 128] f32, bf16 or f16
  samebits_tensor a;               // [rows, Hv], the dtype of qkv
  samebits_tensor b;               // [rows, Hv], the dtype of qkv
  samebits_tensor conv_weight;     // [(2 Hk + Hv) * 128, 4] f32, bf16 or f16, packed
  samebits_tensor a_log;           // [Hv] f32, bf16 or f16
  samebits_tensor dt_bias;         // [Hv] f32, bf16 or f16
  samebits_tensor norm_weight;     // [128] f32, bf16 or f16
  samebits_tensor qo_indptr;       // [requests + 1] i32
  samebits_tensor positions;       // [rows] i32
  samebits_tensor states;          // [requests] i32
  samebits_tensor settled_before;  // [requests] i32
  samebits_tensor settled_after;   // [requests] i32
  samebits_tensor matrices;        // [slots, Hv, 128, 128] f32, updated. Only axis 0 may have gaps.
  // [slots, 18 + max_drafts, (2 Hk + Hv) * 128 + 2 Hv rounded up to a multiple of 8], the dtype of qkv,
  // updated. It sets max_drafts.
  samebits_tensor history;
  samebits_gated_output output;
  samebits_norm_gate gate;
  float epsilon;                   // Of the gated norm. Default: 1e-6.
} samebits_gated_delta_net_args;
samebits_status samebits_gated_delta_net(
    const samebits_gated_delta_net_args* op, const samebits_launch* launch, samebits_plan* ran);

// ---- dense.hpp --------------------------------------------------------------------------------------------
// Unquantized weights. Leading axes ("...") are flattened to rows. The last axis must be contiguous; rows may
// have any even spacing.

// out = a b^T + bias.
// On a GPU, a workspace is needed only if the rows of `a` or `b` do not start on 16-byte boundaries.
typedef struct samebits_dense_gemm_args {
  samebits_header header;
  samebits_tensor a;               // [..., K] bf16 or f16
  samebits_tensor b;               // [N, K], the dtype of a
  samebits_tensor out;             // [..., N] f32, bf16 or f16, written
  samebits_tensor bias;            // Optional: [N] f32, bf16 or f16
  samebits_bool constant_weights;  // As in fp8_gemm.
} samebits_dense_gemm_args;
samebits_status samebits_dense_gemm(
    const samebits_dense_gemm_args* op, const samebits_launch* launch, samebits_plan* ran);

// out[:, h] = a[:, h] b[h]^T for each head h, with the bits of dense_gemm. N and K are multiples of 8, and
// every row of the three starts on a 16-byte boundary. Their other strides are free.
typedef struct samebits_head_gemm_args {
  samebits_header header;
  samebits_tensor a;    // [rows, heads, K] bf16 or f16
  samebits_tensor b;    // [heads, N, K], the dtype of a
  samebits_tensor out;  // [rows, heads, N] f32 or the dtype of a, written
} samebits_head_gemm_args;
samebits_status samebits_head_gemm(
    const samebits_head_gemm_args* op, const samebits_launch* launch, samebits_plan* ran);

// ---- embedding.hpp ----------------------------------------------------------------------------------------

// out[t] = table[ids[t]], converted: token embeddings, or any gather of rows.
// A negative id marks padding and gives a row of zeros. An id past the table gives a row of NaN.
// The rows of table and out may have any even spacing.
typedef struct samebits_embedding_args {
  samebits_header header;
  samebits_tensor ids;    // [...] i32, contiguous
  samebits_tensor table;  // [rows, D] f32, bf16 or f16
  samebits_tensor out;    // [..., D] f32, bf16 or f16, written
} samebits_embedding_args;
samebits_status samebits_embedding(
    const samebits_embedding_args* op, const samebits_launch* launch, samebits_plan* ran);

// ---- exl3.hpp ---------------------------------------------------------------------------------------------
// EXL3 trellis weights, as exllamav3's converter stores them. K and N are the padded sizes, multiples of 128.
// The width in bits is the trellis's last size over 16: 1 to 8, or 1.5, 2.5 or 3.5 with the mul1 codebook.
// A trellis may be a range of another's columns. On a GPU it must start on a 16-byte boundary.

typedef uint32_t samebits_exl3_codebook;
enum {
  SAMEBITS_CODEBOOK_3INST = 0,
  SAMEBITS_CODEBOOK_MCG = 1,
  SAMEBITS_CODEBOOK_MUL1 = 2,
};

// The matrix Q that a trellis encodes, exactly.
typedef struct samebits_exl3_decode_args {
  samebits_header header;
  samebits_tensor trellis;  // [K / 16, N / 16, 16 * bits] i16
  samebits_exl3_codebook codebook;
  samebits_tensor out;      // [K, N] f16, written
} samebits_exl3_decode_args;
samebits_status samebits_exl3_decode(
    const samebits_exl3_decode_args* op, const samebits_launch* launch, samebits_plan* ran);

// out = had(had(x * suh) Q) * svh + bias, where had transforms each block of 128 values.
// On a GPU it needs a workspace, which is never larger than Q in f16.
typedef struct samebits_exl3_linear_args {
  samebits_header header;
  samebits_tensor x;        // [..., at most K and over K - 128] f32, bf16 or f16; extended with zeros
  samebits_tensor trellis;  // [K / 16, N / 16, 16 * bits] i16
  samebits_tensor suh;      // [K] f16
  samebits_tensor svh;      // [N] f16
  samebits_exl3_codebook codebook;
  // samebits_exl3_input_exponent() of suh. The transformed input is held in f16 times two to this power, so
  // it is part of the bits.
  int32_t input_exponent;
  samebits_tensor out;      // [..., at most N and over N - 128] f32, bf16 or f16, written
  samebits_tensor bias;     // Optional: [N] f32, bf16 or f16
} samebits_exl3_linear_args;
samebits_status samebits_exl3_linear(
    const samebits_exl3_linear_args* op, const samebits_launch* launch, samebits_plan* ran);

// ---- exl3_linears.hpp -------------------------------------------------------------------------------------

typedef struct samebits_exl3_linear_list {
  const samebits_exl3_linear_args* items;  // An array, each of whose items is initialised.
  size_t count;
} samebits_exl3_linear_list;

// One to three exl3_linear calls whose inputs have one shape, such as query, key and value, with the bits of
// those calls. They share launches, which with few rows are most of their time. The workspace grows with the
// rows, up to 8,192. No output may overlap another, or anything that a layer reads.
// Limit on layers: 3.
typedef struct samebits_exl3_linears_args {
  samebits_header header;
  samebits_exl3_linear_list layers;
} samebits_exl3_linears_args;
samebits_status samebits_exl3_linears(
    const samebits_exl3_linears_args* op, const samebits_launch* launch, samebits_plan* ran);

// ---- fp8.hpp ----------------------------------------------------------------------------------------------
// Block FP8: e4m3 values with one f32 scale for each 1x128 activation group or 128x128 weight block.
// Leading axes ("...") are flattened to rows. The last axis must be contiguous; rows may have any even
// spacing.

// x is about q * scale.
typedef struct samebits_fp8_quantize_args {
  samebits_header header;
  samebits_tensor x;      // [..., K] f32, bf16 or f16
  samebits_tensor q;      // [..., K] e4m3, written
  samebits_tensor scale;  // [..., ceil(K / 128)] f32, written
  samebits_bool ue8m0;    // Round each scale up to a power of two.
} samebits_fp8_quantize_args;
samebits_status samebits_fp8_quantize(
    const samebits_fp8_quantize_args* op, const samebits_launch* launch, samebits_plan* ran);

typedef struct samebits_fp8_quantize_weight_args {
  samebits_header header;
  samebits_tensor weight;  // [N, K] f32, bf16 or f16
  samebits_tensor q;       // [N, K] e4m3, written
  samebits_tensor scale;   // [ceil(N / 128), ceil(K / 128)] f32, written
  samebits_bool ue8m0;
} samebits_fp8_quantize_weight_args;
samebits_status samebits_fp8_quantize_weight(
    const samebits_fp8_quantize_weight_args* op, const samebits_launch* launch, samebits_plan* ran);

// out = (a * a_scale) (b * b_scale)^T + bias.
// On a GPU, a workspace is needed only if the rows of `a` or `b` do not start on 16-byte boundaries.
typedef struct samebits_fp8_gemm_args {
  samebits_header header;
  samebits_tensor a;        // [..., K] e4m3
  samebits_tensor a_scale;  // [..., ceil(K / 128)] f32
  samebits_tensor b;        // [N, K] e4m3
  samebits_tensor b_scale;  // [ceil(N / 128), ceil(K / 128)] f32
  samebits_tensor out;      // [..., N] f32, bf16 or f16, written
  samebits_tensor bias;     // Optional: [N] f32, bf16 or f16
  // A promise that no unfinished work on the stream writes `b` or `b_scale`. The kernel then loads them while
  // the kernel before still runs, which is much of the speed at small M.
  samebits_bool constant_weights;
} samebits_fp8_gemm_args;
samebits_status samebits_fp8_gemm(
    const samebits_fp8_gemm_args* op, const samebits_launch* launch, samebits_plan* ran);

// ---- fp8_grouped.hpp --------------------------------------------------------------------------------------
// Block FP8 GEMMs in which each row takes the weights of its group. A row has the bits that fp8_gemm gives
// it.
//
// Groups are read on the device only, so a captured graph follows them when they change. Weights and their
// scales may have any even spacing. On a GPU these ops need a small workspace, and the rows of `a` and `b`
// must start on 16-byte boundaries.

// The contiguous layout. Any ids are allowed, and groups need no padding; it is fast where a group's rows
// lie together.
typedef struct samebits_fp8_grouped_gemm_args {
  samebits_header header;
  samebits_tensor a;          // [M, K] e4m3
  samebits_tensor a_scale;    // [M, ceil(K / 128)] f32
  samebits_tensor b;          // [G, N, K] e4m3
  samebits_tensor b_scale;    // [G, ceil(N / 128), ceil(K / 128)] f32
  samebits_tensor group_ids;  // [M] i32. A row whose id is outside [0, G) is not written.
  samebits_tensor out;        // [M, N] f32, bf16 or f16, written
} samebits_fp8_grouped_gemm_args;
samebits_status samebits_fp8_grouped_gemm(
    const samebits_fp8_grouped_gemm_args* op, const samebits_launch* launch, samebits_plan* ran);

// The masked layout: each group has room for M rows, and uses the first few.
typedef struct samebits_fp8_masked_gemm_args {
  samebits_header header;
  samebits_tensor a;        // [G, M, K] e4m3
  samebits_tensor a_scale;  // [G, M, ceil(K / 128)] f32
  samebits_tensor b;        // [G, N, K] e4m3
  samebits_tensor b_scale;  // [G, ceil(N / 128), ceil(K / 128)] f32
  samebits_tensor counts;   // [G] i32, each clamped to [0, M]. The rows after a count are not written.
  samebits_tensor out;      // [G, M, N] f32, bf16 or f16, written
  int64_t expected_rows;    // A typical count, which only guides dispatch. Zero stands for M.
} samebits_fp8_masked_gemm_args;
samebits_status samebits_fp8_masked_gemm(
    const samebits_fp8_masked_gemm_args* op, const samebits_launch* launch, samebits_plan* ran);

// ---- fused.hpp --------------------------------------------------------------------------------------------
// Neighbouring ops in one launch. Each gives exactly the bits of the separate ops, with every value between
// two steps narrowed to the 16-bit activation type.

// rms_norm, then fp8_quantize of its result, along rows of D <= 16384. Leading axes are flattened to rows,
// which may have any even spacing. No tensor may overlap one that is written.
typedef struct samebits_rms_norm_quantize_args {
  samebits_header header;
  samebits_tensor x;  // [..., D] f32, bf16 or f16. With a delta it must be f32, and is updated in place.
  samebits_tensor weight;       // [D] f32, bf16 or f16
  samebits_tensor q;            // [..., D] e4m3, written
  samebits_tensor scale;        // [..., ceil(D / 128)] f32, written
  samebits_tensor delta;        // Optional: [..., D] f32, bf16 or f16
  samebits_tensor out;          // Optional: [..., D] of normed_dtype, written: what is quantized
  // bf16 or f16. The norm's result is narrowed to it, stored or not. Default: bf16.
  samebits_dtype normed_dtype;
  float epsilon;                // Default: 1e-6.
  samebits_bool ue8m0;
} samebits_rms_norm_quantize_args;
samebits_status samebits_rms_norm_quantize(
    const samebits_rms_norm_quantize_args* op, const samebits_launch* launch, samebits_plan* ran);

// swiglu into the dtype of gate, then fp8_quantize. Rows are as for swiglu. No tensor may overlap one that is
// written.
typedef struct samebits_swiglu_quantize_args {
  samebits_header header;
  samebits_tensor gate;   // [..., I] bf16 or f16
  samebits_tensor up;     // [..., I], the dtype of gate
  samebits_tensor q;      // [..., I] e4m3, written
  samebits_tensor scale;  // [..., ceil(I / 128)] f32, written
  samebits_activation activation;
  samebits_bool ue8m0;
} samebits_swiglu_quantize_args;
samebits_status samebits_swiglu_quantize(
    const samebits_swiglu_quantize_args* op, const samebits_launch* launch, samebits_plan* ran);

// rms_norm of each head of q and of k where there is a weight, then rope of both, then cache_write of k and
// v. Positions are as for rope, and slots, caches and alignment as in attention.hpp, so a padding row has
// position and slot -1. The finished keys go only to the cache: k itself is left as it was.
typedef struct samebits_rope_cache_write_args {
  samebits_header header;
  samebits_tensor q;          // [rows, heads <= 65536, head_size], the dtype of the caches, updated in place
  samebits_tensor k;          // [rows, kv_heads, head_size], the dtype of the caches
  samebits_tensor v;          // [rows, kv_heads, head_size], the dtype of the caches
  samebits_tensor positions;  // [rows] i32
  samebits_tensor table;  // [any, rotary_size] f32, from samebits_make_rope_table(); rotary_size <= head_size
  samebits_tensor slots;      // [rows] i32
  samebits_tensor k_cache;    // written
  samebits_tensor v_cache;    // written
  samebits_tensor q_norm;     // Optional: [head_size] f32, bf16 or f16
  samebits_tensor k_norm;     // Optional: [head_size] f32, bf16 or f16
  float epsilon;              // Default: 1e-6.
} samebits_rope_cache_write_args;
samebits_status samebits_rope_cache_write(
    const samebits_rope_cache_write_args* op, const samebits_launch* launch, samebits_plan* ran);

// ---- hyper_connections.hpp --------------------------------------------------------------------------------
// Hyper-connections: a residual of four f32 streams, which are mixed into each sublayer's input, and take its
// output back with a weight for each stream. With N the normed streams of a row, joined:
//
//   low = silu(down N / 4)
//   out = mean over c of sigmoid(up low)_c * N_c
//   injection = 2 sigmoid(inject N / 4)
//
// A model runs:
//
//   hyper_inject{streams, embedding}                                 every stream becomes the embedding
//   hyper_mix{streams, ..., out, .next_injection = w}                y = sublayer(out)
//   hyper_mix{streams, ..., out, .y = y, .injection = w, .next_injection = w}     and so on
//   hyper_inject{streams, y, w}                                      only if something else needs the streams
//   hyper_mix{streams, ..., out, .y = y, .injection = w}             the last has no `inject`
//
// hyper_mix takes 16-bit weights. For other formats, or sizes past its limits, a mix is these steps:
//
//   hyper_inject;  rms_norm{streams, norm_weight, normed};  the linear layers down and inject, to f32;
//   hyper_gates;  the linear layer up, to f32;  hyper_mean
//
// H is a multiple of 8. Rows may have any even spacing, but are packed inside. They start on 16-byte
// boundaries, except in hyper_gates and in injections. An output shares no memory with another argument.

// streams[:, c] += injection[:, c] * y; or, without an injection, streams[:, c] = y.
typedef struct samebits_hyper_inject_args {
  samebits_header header;
  samebits_tensor streams;    // [rows, 4, H] f32, updated in place
  samebits_tensor y;          // [rows, H] f32, bf16 or f16
  samebits_tensor injection;  // Optional: [rows, 4] f32
} samebits_hyper_inject_args;
samebits_status samebits_hyper_inject(
    const samebits_hyper_inject_args* op, const samebits_launch* launch, samebits_plan* ran);

// A whole mix, after a hyper_inject if there is a `y`. On a GPU it needs a workspace.
// Limit on width: 4096 (H, which is a multiple of 64 here).
// Limit on rank: 320 (R, which is a multiple of 16).
typedef struct samebits_hyper_mix_args {
  samebits_header header;
  samebits_tensor streams;         // [rows, 4, H] f32, updated in place if there is a `y`
  samebits_tensor norm_weight;     // [4, H] f32, bf16 or f16: the whole factor, as in rms_norm
  samebits_tensor down;            // [R, 4 H] bf16 or f16
  samebits_tensor up;              // [4 H, R], the dtype of down
  samebits_tensor out;             // [rows, H] f32, bf16 or f16, written
  // Both or neither: the last sublayer's output, and the weights that its mix gave.
  samebits_tensor y;               // Optional: [rows, H] f32, bf16 or f16
  samebits_tensor injection;       // Optional: [rows, 4] f32
  // Both or neither.
  samebits_tensor inject;          // Optional: [4, 4 H], the dtype of down
  samebits_tensor next_injection;  // Optional: [rows, 4] f32, written. It may be `injection` itself.
  float epsilon;                   // Default: 1e-6.
  samebits_bool constant_weights;  // As in fp8_gemm, for norm_weight, down, up and inject.
} samebits_hyper_mix_args;
samebits_status samebits_hyper_mix(
    const samebits_hyper_mix_args* op, const samebits_launch* launch, samebits_plan* ran);

// low = silu(down_sums / 4), and injection = 2 sigmoid(inject_sums / 4).
typedef struct samebits_hyper_gates_args {
  samebits_header header;
  samebits_tensor down_sums;    // [rows, R] f32
  samebits_tensor low;          // [rows, R] f32, bf16 or f16, written
  // Both or neither.
  samebits_tensor inject_sums;  // Optional: [rows, 4] f32
  samebits_tensor injection;    // Optional: [rows, 4] f32, written
} samebits_hyper_gates_args;
samebits_status samebits_hyper_gates(
    const samebits_hyper_gates_args* op, const samebits_launch* launch, samebits_plan* ran);

// out = mean over c of sigmoid(logits[:, c]) * normed[:, c].
typedef struct samebits_hyper_mean_args {
  samebits_header header;
  samebits_tensor logits;  // [rows, 4, H] f32, bf16 or f16
  samebits_tensor normed;  // [rows, 4, H] f32, bf16 or f16
  samebits_tensor out;     // [rows, H] f32, bf16 or f16, written
} samebits_hyper_mean_args;
samebits_status samebits_hyper_mean(
    const samebits_hyper_mean_args* op, const samebits_launch* launch, samebits_plan* ran);

// ---- indexer.hpp ------------------------------------------------------------------------------------------
// The indexer of sparse attention (QSA): it scores each block of 4 tokens against a row's index queries, and
// selects the best blocks. A layer runs index_prepare, then index_select. See docs/orders/indexer.md.
//
// The index cache is [pages, page_size / 4, 128]: one compressed key for each block. It has the pages of the
// K and V caches, and the four index arrays are paged_attention's, so one page table serves all three. Unused
// rows may hold anything.
//
// The index arrays are read where the tensors live, and never cause an access outside the views. As in
// paged_attention, a row is padding if no request owns it or if it would lie before its request's first
// token. It is invalid if its context is past the op's limit, or if its request's kv_indptr or
// kv_last_page_len is out of range. All rows are invalid if qo_indptr descends or leaves [0, rows].
//
// In every view whose last axis has 128 values, that axis is contiguous and starts on a 16-byte boundary. The
// other strides are free, so q and k may be column ranges of one projection's output.

// With encode(x, w, p) = rope(x / sqrt(mean(x^2) + epsilon) * (1 + w), p), in one launch:
// - q_out = encode(q, q_weight, position) for each head of each row;
// - for each block that a row completes, its row of index_cache = encode(the mean of its four raw keys,
//   k_weight, the position of its first token).
//
// A block may span calls, so request b keeps its latest raw keys in raw_keys[ring_ids[b]], the key of
// position p at p % ring_size. A ring needs no clearing. To take back up to ring_size - 3 of the last call's
// tokens, such as rejected drafts, just describe a shorter request in the next call. The requests of one call
// must have distinct rings, and complete distinct rows of the cache.
//
// Padding rows get zeros. Invalid rows, such as those past rope_table, get NaN. Neither writes to the cache
// or a ring. A page or a ring that does not exist is not written, and keys read from such a ring are NaN.
typedef struct samebits_index_prepare_args {
  samebits_header header;
  samebits_tensor q;                 // [rows, 4, 128] f32, bf16 or f16
  samebits_tensor k;                 // [rows, 128] f32, bf16 or f16
  samebits_tensor q_weight;          // [128] f32, bf16 or f16
  samebits_tensor k_weight;          // [128] f32, bf16 or f16
  samebits_tensor rope_table;  // [up to 2^24, rotary_size] f32; rotary_size is a multiple of 16, up to 128
  samebits_tensor qo_indptr;         // [requests + 1] i32
  samebits_tensor kv_indptr;         // [requests + 1] i32
  samebits_tensor kv_indices;        // [any] i32
  samebits_tensor kv_last_page_len;  // [requests] i32
  samebits_tensor ring_ids;          // [requests] i32
  samebits_tensor raw_keys;  // [rings, ring_size, 128], the dtype of k, updated; ring_size is 3 to 256
  samebits_tensor index_cache;       // f32, bf16 or f16, written. Only the 16-bit types can be scored.
  samebits_tensor q_out;             // [rows, 4, 128] f32, bf16 or f16, written. It may be q itself.
  float epsilon;                     // Default: 1e-6.
} samebits_index_prepare_args;
samebits_status samebits_index_prepare(
    const samebits_index_prepare_args* op, const samebits_launch* launch, samebits_plan* ran);

// scores[i, b] = the sum over heads of max(0, q[i, head] . key of block b) / sqrt(128), for the lengths[i] =
// (position + 1) / 4 blocks that row i sees. Its other scores are left as they were.
//
// A padding row has length 0, and an invalid row -1. Blocks in a page outside the cache score NaN.
typedef struct samebits_index_scores_args {
  samebits_header header;
  samebits_tensor q;                 // [rows, 4, 128], the dtype of the cache
  samebits_tensor index_cache;       // bf16 or f16
  samebits_tensor qo_indptr;         // [requests + 1] i32
  samebits_tensor kv_indptr;         // [requests + 1] i32
  samebits_tensor kv_indices;        // [any] i32
  samebits_tensor kv_last_page_len;  // [requests] i32
  samebits_tensor scores;            // [rows, at least max_kv_length / 4] f32, written
  samebits_tensor lengths;           // [rows] i32, written
  // No request has more tokens than this. It sizes the grid, and changes no bit of a row within it. From 1 to
  // 2^22.
  int64_t max_kv_length;
} samebits_index_scores_args;
samebits_status samebits_index_scores(
    const samebits_index_scores_args* op, const samebits_launch* launch, samebits_plan* ran);

// top_k of index_scores: each row's k best blocks, ascending, and then -1. Padding and invalid rows get only
// -1. Rows are scored a piece at a time, so the workspace stays under 65 MiB for the scores, plus what top_k
// needs for one piece.
typedef struct samebits_index_select_args {
  samebits_header header;
  samebits_tensor q;       // As in index_scores.
  samebits_tensor index_cache;
  samebits_tensor qo_indptr;
  samebits_tensor kv_indptr;
  samebits_tensor kv_indices;
  samebits_tensor kv_last_page_len;
  samebits_tensor blocks;  // [rows, k] i32, written; k is at most 2048
  int64_t max_kv_length;
} samebits_index_select_args;
samebits_status samebits_index_select(
    const samebits_index_select_args* op, const samebits_launch* launch, samebits_plan* ran);

// ---- token_lists.hpp --------------------------------------------------------------------------------------
// From chosen blocks to the tokens that a row attends to, and from tokens to their slots in a paged cache.
// Lists keep their logical order, duplicates and holes: no address decides a place. Rows may have any even
// spacing.

// Token t of request b lies in slot kv_indices[kv_indptr[b] + t / page_size] * page_size + t % page_size. It
// has slot -1 if t is negative or past the request's pages, or if the request, its kv_indptr or the page is
// out of range.
typedef struct samebits_page_table {
  samebits_tensor requests;    // [rows] i32: whose tokens each row lists
  samebits_tensor kv_indptr;   // [requests + 1] i32
  samebits_tensor kv_indices;  // [any] i32
  int64_t page_size;
  int64_t pages;               // In the cache, which has fewer than 2^31 slots.
} samebits_page_table;

// Where each row stands, for an op that takes the sizes of a PageTable from its cache.
typedef struct samebits_row_places {
  samebits_tensor positions;   // [rows] i32. A negative one marks padding.
  samebits_tensor requests;    // [rows] i32
  samebits_tensor kv_indptr;   // [requests + 1] i32
  samebits_tensor kv_indices;  // [any] i32
} samebits_row_places;

// A row at position t can see n = (t + 1) / ratio whole blocks. Its list is the tokens of its first min(K, n)
// blocks, then the tail n * ratio to t, then -1. A block outside [0, n) gives holes of -1, and a negative
// position an empty list.
typedef struct samebits_expand_blocks_args {
  samebits_header header;
  samebits_tensor blocks;            // [rows, K] i32
  samebits_tensor positions;         // [rows] i32
  samebits_tensor list;              // [rows, (K + 1) * ratio - 1] i32, written
  samebits_tensor counts;  // Optional: [rows] i32, written: how many places its blocks and tail take
  int64_t ratio;                     // Tokens in a block, from 1 to 1024. Default: 4.
  const samebits_page_table* table;  // Optional: If given, the list holds slots, as after resolve_slots.
} samebits_expand_blocks_args;
samebits_status samebits_expand_blocks(
    const samebits_expand_blocks_args* op, const samebits_launch* launch, samebits_plan* ran);

typedef struct samebits_resolve_slots_args {
  samebits_header header;
  samebits_tensor tokens;  // [rows, width] i32
  samebits_tensor slots;   // [rows, width] i32, written
  samebits_page_table table;
} samebits_resolve_slots_args;
samebits_status samebits_resolve_slots(
    const samebits_resolve_slots_args* op, const samebits_launch* launch, samebits_plan* ran);

// ---- latent_attention.hpp ---------------------------------------------------------------------------------
// Multi-head latent attention (MLA), in its absorbed form. A token has one row in the cache for all heads: a
// latent of 512 values, and then 64 rotary ones. The whole row is its key, and the latent is its value.
//
// A latent cache is [pages, page_size, width], and its dtype and width say how a row is stored: bf16 or f16
// and 576, u8 and 656 for FP8, or u8 and 432 for NVFP4. docs/orders/cache-formats.md has the bytes. Rows
// start on 16-byte boundaries, as does every head here, and there are fewer than 2^31 slots.

// Norms each row's latent as rms_norm does, rotates its last 64 values, and stores it in slots[i] = page *
// page_size + offset. It rotates the queries' rotary values too. Positions are as for rope, and slots as for
// cache_write.
typedef struct samebits_latent_cache_write_args {
  samebits_header header;
  samebits_tensor latent;     // [rows, 576] bf16 or f16
  samebits_tensor weight;     // [512] f32, bf16 or f16
  samebits_tensor q;          // [rows, heads, 64], the dtype of latent
  samebits_tensor positions;  // [rows] i32
  samebits_tensor table;      // [any, 64] f32, from samebits_make_rope_table()
  samebits_tensor slots;      // [rows] i32
  samebits_tensor cache;      // written
  samebits_tensor q_out;      // The shape and dtype of q, written
  float epsilon;              // Default: 1e-6.
  samebits_bool interleaved;  // Columns 2i and 2i + 1 turn together. Otherwise i and i + 32 do. Default: 1.
} samebits_latent_cache_write_args;
samebits_status samebits_latent_cache_write(
    const samebits_latent_cache_write_args* op, const samebits_launch* launch, samebits_plan* ran);

// out = softmax(scale * q k^T) v, over the tokens up to a row's own, or over those that it lists. A list of
// tokens 0 to t gives the bits of the first.
//
// A token without a slot, such as -1, is a hole: it keeps its place and weighs nothing. A row with nothing
// else gets zeros, as padding does. One whose position is max_kv_length or more gets NaN.
typedef struct samebits_latent_attention_args {
  samebits_header header;
  // [rows, heads, 576] bf16 or f16; the dtype of the cache, unless that is u8. With heads of 512, the cache's
  // rows lack their rotary values too.
  samebits_tensor q;
  samebits_tensor cache;
  samebits_row_places places;
  samebits_tensor out;  // [rows, heads, 512] f32 or the dtype of q, written. It may be q's first 512 columns.
  // It sizes the grid and the workspace, and changes no bit of a row within it. From 1 to 2^24.
  int64_t max_kv_length;
  float scale;  // Positive. It follows from the heads before they were absorbed, so it has no default.
  // [rows, K] i32. A row at position t takes its first min(K, t + 1).
  samebits_tensor tokens;  // Optional.
} samebits_latent_attention_args;
samebits_status samebits_latent_attention(
    const samebits_latent_attention_args* op, const samebits_launch* launch, samebits_plan* ran);

// ---- moe.hpp ----------------------------------------------------------------------------------------------
// Mixture-of-experts layers. A route is one of a token's k choices, and computes
//
//   down(activation(gate(x), up(x)))
//
// with the bits of its format's linear op. A token's routes are weighted and added in slot order.
//
// On a GPU these ops need a workspace. Its size depends on shapes alone, never on the routes, and grows with
// the tokens up to `capacity`: what samebits_plan_op() asks for that many serves every call and variant.
// Limit on experts: 1024.
// Limit on experts per token: 16.

// What a layer computes on its way, for inspection: packed f32, written. A token has S slots, which is k
// times the pieces of an expert. Skipped slots get zeros.
typedef struct samebits_moe_captures {
  samebits_tensor fc1;        // Optional: [T, S, 2 I], gate first
  samebits_tensor activated;  // Optional: [T, S, I]
  samebits_tensor fc2;        // Optional: [T, S, H], before the route's weight
} samebits_moe_captures;

// The part of a call that is the same for every format. Rows may have any even spacing.
typedef struct samebits_moe_tokens {
  samebits_tensor x;            // [T, H] f32, bf16 or f16
  samebits_tensor ids;  // [T, k] i32. A slot whose id is outside [0, E) is skipped, whatever its weight.
  samebits_tensor weights;      // [T, k] f32
  samebits_tensor out;          // [T, H] f32, bf16 or f16, written
  samebits_activation activation;
  // It may be `out` itself.
  samebits_tensor shared;       // Optional: [T, H] f32, bf16 or f16: a shared expert's output, added last
  samebits_tensor shared_gate;  // Optional: [T, 1] f32, bf16 or f16: `shared` is weighted by its sigmoid
  int64_t capacity;  // More tokens than this are taken in parts, with the same bits. Default: 3072.
  samebits_moe_captures captures;
} samebits_moe_tokens;

// Widths may differ by expert and by projection. H may lack the padding of its last block; I includes it.
typedef struct samebits_exl3_moe_args {
  samebits_header header;
  samebits_moe_tokens tokens;
  const samebits_exl3_experts* experts;  // No unfinished work on the stream may write them.
} samebits_exl3_moe_args;
samebits_status samebits_exl3_moe(
    const samebits_exl3_moe_args* op, const samebits_launch* launch, samebits_plan* ran);

// One projection of every expert. Experts may have any even spacing, so gate and up can be the halves of one
// fused tensor.
typedef struct samebits_stacked_weights {
  samebits_tensor weight;  // [E, N, K]
  samebits_tensor scale;   // Optional: [E, ceil(N / 128), ceil(K / 128)] f32, exactly when the weight is e4m3
  samebits_tensor bias;    // Optional: [E, N] f32, bf16 or f16
} samebits_stacked_weights;

// x and the activation are quantized as by fp8_quantize.
typedef struct samebits_fp8_moe_args {
  samebits_header header;
  samebits_moe_tokens tokens;
  samebits_stacked_weights gate;  // [E, I, H] e4m3
  samebits_stacked_weights up;    // [E, I, H] e4m3
  samebits_stacked_weights down;  // [E, H, I] e4m3
  samebits_bool ue8m0;
} samebits_fp8_moe_args;
samebits_status samebits_fp8_moe(
    const samebits_fp8_moe_args* op, const samebits_launch* launch, samebits_plan* ran);

// The activation is narrowed to the weights' dtype, which is also that of x.
typedef struct samebits_dense_moe_args {
  samebits_header header;
  samebits_moe_tokens tokens;
  samebits_stacked_weights gate;  // [E, I, H] bf16 or f16
  samebits_stacked_weights up;    // [E, I, H]
  samebits_stacked_weights down;  // [E, H, I]
} samebits_dense_moe_args;
samebits_status samebits_dense_moe(
    const samebits_dense_moe_args* op, const samebits_launch* launch, samebits_plan* ran);

// ---- moe_combine.hpp --------------------------------------------------------------------------------------
// The last step of a mixture-of-experts layer by itself, for routes that were computed elsewhere, such as on
// other ranks. Given the rows of a layer's captures.fc2, wherever they lie, it has the bits of the whole
// layer.
//
// On a GPU it needs a workspace of 16 bytes a slot.

// out[t] = the sum over slots s, in ascending order, of weights[t, s] * routes[rows[t, s]].
// H is a multiple of 8, up to 2^20. S is from 1 to 128: each piece of an expert takes a slot.
typedef struct samebits_moe_combine_args {
  samebits_header header;
  samebits_tensor routes;       // [R, H] f32. Its rows start on 16-byte boundaries.
  samebits_tensor rows;  // [T, S] i32. A slot whose row is outside [0, R) is skipped, whatever its weight.
  samebits_tensor weights;      // [T, S] f32
  samebits_tensor out;          // [T, H] f32, bf16 or f16, written
  samebits_tensor shared;       // Optional: [T, H] f32, bf16 or f16: a shared expert's output, added last
  samebits_tensor shared_gate;  // Optional: [T, 1] f32, bf16 or f16: `shared` is weighted by its sigmoid
} samebits_moe_combine_args;
samebits_status samebits_moe_combine(
    const samebits_moe_combine_args* op, const samebits_launch* launch, samebits_plan* ran);

// ---- ngram.hpp --------------------------------------------------------------------------------------------
// The n-gram embedding of qwen4_exp. Its table is too large for a GPU, so the host looks rows up:
//
//   const NgramTable table(NgramScheme::read(multipliers, offsets, sizes, eos_token), shards);
//   table.look_up(contexts, embeddings);   // On the host, for each pass. Then upload `embeddings`.
//   key = key_proj(embeddings);  value = value_proj(embeddings);
//   run(ngram_gate{key, value, streams, key_norm, query_norm, conv_norm, normed});
//   streams += silu(the dilated causal convolution of normed);

typedef struct samebits_int64_list {
  const int64_t* items;  // On the CPU.
  size_t count;
} samebits_int64_list;

// How a token z0 and the N - 1 before it, z1, z2, ..., choose one table row for each head. The heads are in
// N - 1 equal runs, for 2-grams, 3-grams and so on. Head j of the n-grams takes row
//
//   offsets[j] + (z0 * multipliers[0] xor ... xor z(n-1) * multipliers[n-1]) mod sizes[j]
//
// Products wrap in 64 bits, and the remainder is never negative. From the first predecessor that is
// `eos_token` or absent, all earlier ones read as `eos_token`.
// Limit on tokens: 8.
// Limit on heads: 64.
typedef struct samebits_ngram_scheme {
  samebits_int64_list multipliers;  // N of them, from 2 to 8
  samebits_int64_list offsets;      // One for each head. No head may reach past row 2^31 - 1.
  samebits_int64_list sizes;
  int32_t eos_token;
} samebits_ngram_scheme;

// The table rows of each context. A negative token is absent, and a context without z0 is padding, whose rows
// are -1: what embedding takes, for a table that does fit the device.
typedef struct samebits_ngram_hash_args {
  samebits_header header;
  samebits_tensor contexts;  // [rows, N] i32: z0, z1, ...
  samebits_tensor out;       // [rows, heads] i32, written
  samebits_ngram_scheme scheme;
} samebits_ngram_hash_args;
samebits_status samebits_ngram_hash(
    const samebits_ngram_hash_args* op, const samebits_launch* launch, samebits_plan* ran);

// For each row and each stream c, with norm() as in rms_norm:
//
//   a = norm(key[c], key_norm[c]) . norm(streams[c], query_norm[c]) / sqrt(D)
//   u = sigmoid(sign(a) * sqrt(max(|a|, 1e-6))) * value
//   streams[c] += u;   out[c] = norm(u, conv_norm[c])
//
// D is at most 8192. The last axis must be contiguous, and the others may have any spacing, so key and value
// can be cut from one buffer. No tensor may overlap one that is written.
typedef struct samebits_ngram_gate_args {
  samebits_header header;
  samebits_tensor key;         // [rows, C, D] f32, bf16 or f16
  samebits_tensor value;       // [rows, D], the dtype of key
  samebits_tensor streams;     // [rows, C, D] f32, updated in place
  samebits_tensor key_norm;    // [C, D] f32, bf16 or f16: the whole factor, so 1 + w of a checkpoint
  samebits_tensor query_norm;  // [C, D], the dtype of key_norm
  samebits_tensor conv_norm;   // [C, D], the dtype of key_norm
  samebits_tensor out;         // [rows, C, D] f32, bf16 or f16, written
  float epsilon;               // Default: 1e-6.
} samebits_ngram_gate_args;
samebits_status samebits_ngram_gate(
    const samebits_ngram_gate_args* op, const samebits_launch* launch, samebits_plan* ran);

// ---- norm.hpp ---------------------------------------------------------------------------------------------

// x += delta, if there is one; then out = x / sqrt(mean(x^2) + epsilon) * weight along rows of D <= 16384.
// The last axis must be contiguous. Views of rank 3 may have any spacing on their first two axes, so
// [tokens, heads, head_size] can be cut from a fused qkv buffer; other ranks must be evenly spaced rows.
typedef struct samebits_rms_norm_args {
  samebits_header header;
  samebits_tensor x;       // [..., D] f32, bf16 or f16. With a delta it must be f32, and is updated in place.
  samebits_tensor weight;  // [D] f32, bf16 or f16; or [heads, D] for x [tokens, heads, D]
  // [..., D] f32, bf16 or f16, written. It may be the delta itself, or x if there is none.
  samebits_tensor out;
  samebits_tensor delta;   // Optional: [..., D] f32, bf16 or f16
  float epsilon;           // Default: 1e-6.
} samebits_rms_norm_args;
samebits_status samebits_rms_norm(
    const samebits_rms_norm_args* op, const samebits_launch* launch, samebits_plan* ran);

// ---- output_gate.hpp --------------------------------------------------------------------------------------
// The gate between dense attention and its output projection. Where q_proj gives each head's query and then
// its gate, as `both` [rows, heads, 2 * head_size]:
//
//   gate = both.slice(2, head_size, head_size);
//   run(output_gate{attended, gate, attended});            // For a 16-bit or EXL3 projection, or
//   run(output_gate_quantize{attended, gate, q, scale});    // for an FP8 one.
//
// head_size is a multiple of 8. Tensors of rank 3 have a contiguous last axis, and may have any spacing on
// the others that keeps each head on a 16-byte boundary.

// out = attended * sigmoid(gate).
typedef struct samebits_output_gate_args {
  samebits_header header;
  samebits_tensor attended;  // [rows, heads, head_size] bf16 or f16
  samebits_tensor gate;      // [rows, heads, head_size], the dtype of attended
  samebits_tensor out;       // [rows, heads, head_size] f32, bf16 or f16, written. It may be attended itself.
} samebits_output_gate_args;
samebits_status samebits_output_gate(
    const samebits_output_gate_args* op, const samebits_launch* launch, samebits_plan* ran);

// output_gate into the dtype of attended, then fp8_quantize of each row's heads side by side, in one launch.
// No tensor may overlap one that is written.
typedef struct samebits_output_gate_quantize_args {
  samebits_header header;
  samebits_tensor attended;  // [rows, heads, head_size] bf16 or f16
  samebits_tensor gate;      // [rows, heads, head_size], the dtype of attended
  samebits_tensor q;         // [rows, heads * head_size] e4m3, written. Its rows start on 8-byte boundaries.
  samebits_tensor scale;     // [rows, ceil(heads * head_size / 128)] f32, written
  samebits_bool ue8m0;
} samebits_output_gate_quantize_args;
samebits_status samebits_output_gate_quantize(
    const samebits_output_gate_quantize_args* op, const samebits_launch* launch, samebits_plan* ran);

// ---- rope.hpp ---------------------------------------------------------------------------------------------
// Rotary position embedding.

// Rotates columns i and i + rotary_size / 2 of every head as a pair, and copies the columns past rotary_size.
// A negative position marks padding, which is copied unrotated. A position past the table gives NaN in the
// rotated columns.
// The last axis must be contiguous; tokens and heads may have any spacing. An output may be its input itself.
typedef struct samebits_rope_args {
  samebits_header header;
  samebits_tensor q;          // [tokens, q_heads, head_size] f32, bf16 or f16
  samebits_tensor k;          // [tokens, k_heads, head_size], the dtype of q; k_heads may be 0
  samebits_tensor positions;  // [tokens] i32
  samebits_tensor table;  // [any, rotary_size] f32, from samebits_make_rope_table(); rotary_size <= head_size
  samebits_tensor q_out;      // The shape of q; f32, bf16 or f16, written
  samebits_tensor k_out;      // The shape of k, the dtype of q_out, written
} samebits_rope_args;
samebits_status samebits_rope(
    const samebits_rope_args* op, const samebits_launch* launch, samebits_plan* ran);

// ---- router.hpp -------------------------------------------------------------------------------------------
// Choosing experts. docs/orders/router.md gives each kind's arithmetic, and the models that use it.

typedef uint32_t samebits_scoring;
enum {
  SAMEBITS_SCORING_SOFTMAX = 0,
  SAMEBITS_SCORING_SIGMOID = 1,
  SAMEBITS_SCORING_SQRT_SOFTPLUS = 2,
};

// Experts that are fixed by the token, whatever the logits.
typedef struct samebits_route_hash {
  samebits_tensor table;      // [V, k] i32. An entry outside [0, E) gives id -1 and weight 0.
  samebits_tensor token_ids;  // [T] i32. One outside [0, V) marks a padding row.
} samebits_route_hash;

// Each row's k best experts, best first, and their weights. Ties go to the lower index. A row that holds NaN
// or plus infinity, or nothing but minus infinity, gets ids 0 to k - 1 and weights 0. Rows may have any even
// spacing.
// Limit on experts: 1024.
// Limit on chosen: 16.
// Limit on groups: 32.
typedef struct samebits_route_args {
  samebits_header header;
  samebits_tensor logits;                // [T, E] f32, bf16 or f16
  samebits_tensor weights;               // [T, k] f32, written
  samebits_tensor ids;                   // [T, k] i32, written
  samebits_scoring scoring;
  samebits_bool renormalize;             // Divides the chosen scores by their sum. Default: 1.
  float scale;                           // Multiplies the weights last. Default: 1.0.
  // [E] f32. Experts are then chosen by score + bias in place of the logit. It never enters a weight.
  samebits_tensor bias;                  // Optional.
  // Experts form `groups` equal runs, and only the best `top_groups` of these are open. A group counts as its
  // largest logit, or with a bias as the sum of its two largest biased scores.
  int32_t groups;                        // Default: 1.
  int32_t top_groups;                    // Default: 1.
  const samebits_route_hash* hash;       // Optional.
  samebits_tensor padding;               // Optional: [T] u8. Where it is not zero, ids are -1 and weights 0.
  samebits_tensor token_expert_indices;  // Optional: [T, k] i32, written: entry (t, j) is j T + t.
} samebits_route_args;
samebits_status samebits_route(
    const samebits_route_args* op, const samebits_launch* launch, samebits_plan* ran);

// ---- sampling.hpp -----------------------------------------------------------------------------------------

// The index of each row's largest logit, and the lowest such index on a tie. -0 equals +0, and NaN ranks
// below -infinity, so a row of NaN gives 0. Rows may have any even spacing.
typedef struct samebits_greedy_choice_args {
  samebits_header header;
  samebits_tensor logits;  // [rows, vocabulary] f32, vocabulary > 0
  samebits_tensor ids;     // [rows] i32, contiguous, written
} samebits_greedy_choice_args;
samebits_status samebits_greedy_choice(
    const samebits_greedy_choice_args* op, const samebits_launch* launch, samebits_plan* ran);

// Draws a token for each row of logits, by the Gumbel-max rule with counter-based noise: a token's noise
// depends on the row's seed and position and on the token's id, and on nothing else.
//
// The settings are arrays, so they may change between replays of a graph. All but `logits` are contiguous.
// A row that holds NaN or +infinity, or nothing but -infinity, gets greedy_choice's id and NaN
// log-probabilities. docs/orders/sampling.md defines the noise, and the result of every setting.
// Limit on vocabulary: 2^20.
typedef struct samebits_sample_args {
  samebits_header header;
  samebits_tensor logits;        // [rows, vocabulary] f32
  samebits_tensor temperatures;  // [rows] f32. Unless it is positive, the row takes greedy_choice's id.
  samebits_tensor top_k;         // [rows] i32. Unless it is positive, it keeps all.
  // [rows] f32, applied after temperature and top-k: the fewest of the best tokens whose probability reaches
  // it, and at least one. Unless it is below 1, it keeps all.
  samebits_tensor top_p;
  samebits_tensor seeds;         // [rows] i64
  samebits_tensor positions;     // [rows] i32
  // [rows] i32: the token whose log-probabilities to give. Where it is negative or absent, the drawn one.
  // Past the vocabulary, they are NaN. It has no effect on the draw.
  samebits_tensor scored;        // Optional.
  samebits_tensor ids;           // [rows] i32, written
  // [rows, 2] f32, written: before temperature, top-k and top-p, and after them. For a greedy row the second
  // is 0 at its id, and -infinity elsewhere.
  samebits_tensor logprobs;
} samebits_sample_args;
samebits_status samebits_sample(
    const samebits_sample_args* op, const samebits_launch* launch, samebits_plan* ran);

// ---- sparse_attention.hpp ---------------------------------------------------------------------------------
// Attention in which each row has its own list of cache slots. It has the order of paged_attention, with a
// key's place in the list for its position: a list of tokens 0 to t gives the bits of dense attention. Caches
// and heads are laid out as attention.hpp says.

// A slot outside the cache, such as -1, is a hole: it keeps its place and weighs nothing. A duplicate counts
// twice.
typedef struct samebits_listed_queries {
  samebits_tensor q;       // [rows, heads, head_size], the dtype of the caches
  samebits_tensor k_cache;
  samebits_tensor v_cache;
  samebits_tensor slots;   // [rows, 1 to 2^24] i32, with any even spacing
  // [rows] i32. Places from a row's count on are holes, and take no time.
  samebits_tensor counts;  // Optional.
  float scale;             // Optional (0 if absent): Positive. The default is 1 / sqrt(head_size).
} samebits_listed_queries;

// A row whose list has only holes gets zeros.
typedef struct samebits_sparse_attention_args {
  samebits_header header;
  samebits_listed_queries queries;
  samebits_tensor out;   // [rows, heads, head_size] f32 or the dtype of q, written
  // [rows, heads, head_size] f32, bf16 or f16. The output is multiplied by its sigmoid before it is narrowed.
  samebits_tensor gate;  // Optional.
} samebits_sparse_attention_args;
samebits_status samebits_sparse_attention(
    const samebits_sparse_attention_args* op, const samebits_launch* launch, samebits_plan* ran);

// Each query's softmax over single segments of its list, not yet normalised. The first three strides are
// free, so a rank can write its range of a gathered buffer.
typedef struct samebits_segment_sums {
  // [rows, heads, segments, 2] f32: the level, or -infinity without a key, and the sum of the weights.
  samebits_tensor weights;
  samebits_tensor values;  // [rows, heads, segments, head_size] f32
} samebits_segment_sums;

// The first half of sparse_attention, for as many segments as `sums` has. It reads only their places of the
// lists.
typedef struct samebits_sparse_partials_args {
  samebits_header header;
  samebits_listed_queries queries;
  samebits_segment_sums sums;  // Written.
  int64_t first_segment;
} samebits_sparse_partials_args;
samebits_status samebits_sparse_partials(
    const samebits_sparse_partials_args* op, const samebits_launch* launch, samebits_plan* ran);

// The second half. All segments in ascending order give the bits of sparse_attention, whoever computed each.
typedef struct samebits_merge_partials_args {
  samebits_header header;
  samebits_segment_sums sums;
  samebits_tensor out;   // [rows, heads, head_size] f32, bf16 or f16, written
  samebits_tensor gate;  // Optional.
} samebits_merge_partials_args;
samebits_status samebits_merge_partials(
    const samebits_merge_partials_args* op, const samebits_launch* launch, samebits_plan* ran);

// ---- token_indexer.hpp ------------------------------------------------------------------------------------
// The indexer of DeepSeek's sparse attention (DSA), which chooses single tokens for latent_attention.
//
// The index cache is [pages, page_size, 128] of bf16 or f16, with a key for each token. Keys and query heads
// start on 16-byte boundaries. See docs/orders/token-indexer.md.
// Limit on token index heads: 64.

// Stores LayerNorm(k) with its first 64 values rotated, and rotates the first 64 of each query head in place.
// Positions are as for rope, and slots as for cache_write.
typedef struct samebits_token_key_write_args {
  samebits_header header;
  samebits_tensor q;            // [rows, heads, 128], the dtype of the cache, updated in place
  samebits_tensor k;            // [rows, 128], the dtype of the cache
  samebits_tensor weight;       // [128] f32, bf16 or f16
  samebits_tensor bias;         // [128] f32, bf16 or f16
  samebits_tensor positions;    // [rows] i32
  samebits_tensor table;        // [any, 64] f32, from samebits_make_rope_table()
  samebits_tensor slots;        // [rows] i32
  samebits_tensor index_cache;  // written
  float epsilon;                // Default: 1e-6.
  samebits_bool interleaved;    // Columns 2i and 2i + 1 turn together. Otherwise i and i + 32 do.
} samebits_token_key_write_args;
samebits_status samebits_token_key_write(
    const samebits_token_key_write_args* op, const samebits_launch* launch, samebits_plan* ran);

// For each token up to a row's own, the sum over the heads of weight * max(0, q . key); or -infinity if the
// token has no slot. `lengths` says how many scores that makes, and the others are left as they were. It is 0
// for padding, and for a row whose scores would not fit.
typedef struct samebits_token_scores_args {
  samebits_header header;
  samebits_tensor q;        // [rows, heads, 128], the dtype of the cache; heads is a multiple of 8, up to 64
  samebits_tensor weights;  // [rows, heads] f32, bf16 or f16
  samebits_tensor index_cache;
  samebits_row_places places;
  samebits_tensor scores;   // [rows, 1 to 2^20] f32, written
  samebits_tensor lengths;  // [rows] i32, written
} samebits_token_scores_args;
samebits_status samebits_token_scores(
    const samebits_token_scores_args* op, const samebits_launch* launch, samebits_plan* ran);

// top_k of token_scores: each row's k best tokens, ascending, and then -1. Rows are scored a piece at a time,
// so the workspace stays under 65 MiB for the scores, plus what top_k needs for one piece.
typedef struct samebits_token_select_args {
  samebits_header header;
  samebits_tensor q;       // As in token_scores.
  samebits_tensor weights;
  samebits_tensor index_cache;
  samebits_row_places places;
  samebits_tensor tokens;  // [rows, k] i32, written; k is at most 2048
  // From 1 to 2^20. A row whose position is this or more gets only -1.
  int64_t max_kv_length;
} samebits_token_select_args;
samebits_status samebits_token_select(
    const samebits_token_select_args* op, const samebits_launch* launch, samebits_plan* ran);

// ---- top_k.hpp --------------------------------------------------------------------------------------------
// Exact selection of a row's largest scores. See docs/orders/top-k.md.

// The indices of each row's k largest scores, ascending, and then -1 where a row has fewer than k. Ties go to
// the lower index. -0 equals +0, and all NaNs are equal and above infinity. Rows may have any even spacing.
// Limit on scores: 2^20 (n).
// Limit on chosen: 2048 (k).
typedef struct samebits_top_k_args {
  samebits_header header;
  samebits_tensor scores;   // [rows, n] f32, bf16 or f16
  samebits_tensor indices;  // [rows, k] i32, written
  samebits_tensor lengths;  // Optional: [rows] i32: how many of a row's scores count, clamped to [0, n]
} samebits_top_k_args;
samebits_status samebits_top_k(
    const samebits_top_k_args* op, const samebits_launch* launch, samebits_plan* ran);

// clang-format on

// ---- Preparing what ops take ------------------------------------------------------------------------------

// The power of two that brings the largest finite |suh| into [0.5, 1). `suh` is `count` f16 on the CPU.
samebits_status samebits_exl3_input_exponent(const void* suh, size_t count, int32_t* exponent);

// suh or svh from the packed signs `su` or `sv` of older checkpoints: `words` i16 to 16 * words f16, on the
// CPU.
samebits_status samebits_exl3_unpack_signs(const void* packed, size_t words, void* signs);

// One linear layer, on the CPU. The tensors are as in exl3_linear.
typedef struct samebits_exl3_layer {
  samebits_tensor trellis;
  samebits_tensor suh;
  samebits_tensor svh;
  samebits_exl3_codebook codebook;
  samebits_tensor bias;  // Optional.
} samebits_exl3_layer;

// An expert, or one stored piece of an expert that was cut along its intermediate size.
typedef struct samebits_exl3_expert {
  samebits_exl3_layer gate;
  samebits_exl3_layer up;
  samebits_exl3_layer down;
} samebits_exl3_expert;

typedef struct samebits_exl3_expert_list {
  const samebits_exl3_expert* items;
  size_t count;
} samebits_exl3_expert_list;

typedef struct samebits_exl3_experts_config {
  samebits_header header;
  // Each expert's pieces, in rank order. They share a codebook and a hidden size.
  samebits_exl3_expert_list experts;
  samebits_device device;
  int32_t pieces;  // Of each expert, at most 8. Default: 1.
} samebits_exl3_experts_config;

// The copy is complete on return.
samebits_status samebits_exl3_experts_create(const samebits_exl3_experts_config* config,
                                             samebits_exl3_experts** experts);
// No queued work or captured graph may still need them. Null is allowed.
void samebits_exl3_experts_destroy(samebits_exl3_experts* experts);

// The "llama3" rope_type of a transformers config. All four must be set.
typedef struct samebits_llama3_scaling {
  double factor;
  double low_frequency_factor;
  double high_frequency_factor;
  int64_t original_positions;  // original_max_position_embeddings
} samebits_llama3_scaling;

// The "yarn" rope_type of a transformers config. The first four must be set.
typedef struct samebits_yarn_scaling {
  double factor;
  int64_t original_positions;  // original_max_position_embeddings
  double beta_fast;            // Usually 32.
  double beta_slow;            // Usually 1.
  double attention_factor;     // It multiplies the table. Zero means 1 + 0.1 ln(factor).
} samebits_yarn_scaling;

typedef struct samebits_rope_config {
  samebits_header header;
  int64_t positions;                      // At most 2^24.
  int64_t rotary_size;                    // Even.
  double theta;                           // Default: 10000.
  const samebits_llama3_scaling* llama3;  // Optional.
  const samebits_yarn_scaling* yarn;      // Optional; not with llama3.
} samebits_rope_config;

// Writes [positions, rotary_size] values to `table` on the CPU, which has room for `capacity` of them. Each
// row is its cosines, then its sines. A row's bits depend neither on the number of rows nor on the C library.
samebits_status samebits_make_rope_table(const samebits_rope_config* config, float* table, size_t capacity);

// How many segments a list of `width` places has, and the place where one of them begins. They are part of
// the order, so pass SAMEBITS_NUMERICS_VERSION, or the version that the ops ask for.
samebits_status samebits_attention_segments(uint32_t numerics_version, int64_t width, int64_t head_size,
                                            int64_t* segments);
samebits_status samebits_attention_segment_start(uint32_t numerics_version, int64_t segment,
                                                 int64_t head_size, int64_t* start);

#ifdef __cplusplus
}
#endif
// NOLINTEND(modernize-*, readability-identifier-naming)

#endif
