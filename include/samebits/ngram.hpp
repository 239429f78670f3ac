// The n-gram embedding of qwen4_exp. Its table is too large for a GPU, so the host looks rows up:
//
//   const NgramTable table(NgramScheme::read(multipliers, offsets, sizes, eos_token), shards);
//   table.look_up(contexts, embeddings);   // On the host, for each pass. Then upload `embeddings`.
//   key = key_proj(embeddings);  value = value_proj(embeddings);
//   run(NgramGate{key, value, streams, key_norm, query_norm, conv_norm, normed});
//   streams += silu(the dilated causal convolution of normed);
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string_view>
#include <vector>

#include "samebits/op.hpp"
#include "samebits/tensor.hpp"

namespace samebits {

// How a token z0 and the N - 1 before it, z1, z2, ..., choose one table row for each head. The heads are in
// N - 1 equal runs, for 2-grams, 3-grams and so on. Head j of the n-grams takes row
//
//   offsets[j] + (z0 * multipliers[0] xor ... xor z(n-1) * multipliers[n-1]) mod sizes[j]
//
// Products wrap in 64 bits, and the remainder is never negative. From the first predecessor that is
// `eos_token` or absent, all earlier ones read as `eos_token`.
struct NgramScheme {
  static constexpr int kMaxTokens = 8;
  static constexpr int kMaxHeads = 64;

  std::vector<std::int64_t> multipliers;  // N of them, from 2 to kMaxTokens
  std::vector<std::int64_t> offsets;      // One for each head. No head may reach past row 2^31 - 1.
  std::vector<std::int64_t> sizes;
  std::int32_t eos_token = 0;

  // From a checkpoint's i64 vectors on the CPU.
  static NgramScheme read(const TensorView& multipliers, const TensorView& offsets, const TensorView& sizes,
                          std::int32_t eos_token);
};

// The table rows of each context. A negative token is absent, and a context without z0 is padding, whose rows
// are -1: what Embedding takes, for a table that does fit the device.
struct NgramHash {
  static constexpr std::string_view kName = "ngram_hash";

  TensorView contexts;  // [rows, N] i32: z0, z1, ...
  TensorView out;       // [rows, heads] i32, written
  NgramScheme scheme;
};

// A table on the host, which is never copied.
class NgramTable {
 public:
  // Rows that are fetched one by one, as from a file.
  struct Rows {
    DType dtype = DType::bf16;
    std::int64_t count = 0;
    std::int64_t width = 0;
    std::function<void(std::int64_t row, std::byte* out)> read;  // Several threads call it at once.
  };

  // `shards` are [any, width] on the CPU at any address, stacked in order: all f32, bf16, f16 or e4m3. An
  // e4m3 table needs `scale`, [1] f32, bf16 or f16 (a checkpoint's `weight_scale`). Refuses a scheme that
  // could leave the table, and tells the system not to read ahead in the shards, which must outlive this.
  NgramTable(NgramScheme scheme, std::vector<TensorView> shards,
             const std::optional<TensorView>& scale = std::nullopt);
  NgramTable(NgramScheme scheme, Rows rows, const std::optional<TensorView>& scale = std::nullopt);

  // The length of an embedding: heads * width.
  [[nodiscard]] std::int64_t columns() const;

  // `contexts` is as for NgramHash, and `out` is [rows, columns()] f32, bf16 or f16, both on the CPU. Each
  // row gets its heads' table rows side by side, or zeros if it is padding. Threaded, and safe to call at
  // once.
  void look_up(const TensorView& contexts, const TensorView& out) const;

 private:
  NgramScheme scheme_;
  Rows rows_;
  float scale_ = 1;
};

// For each row and each stream c, with norm() as in RmsNorm:
//
//   a = norm(key[c], key_norm[c]) . norm(streams[c], query_norm[c]) / sqrt(D)
//   u = sigmoid(sign(a) * sqrt(max(|a|, 1e-6))) * value
//   streams[c] += u;   out[c] = norm(u, conv_norm[c])
//
// D is at most 8192. The last axis must be contiguous, and the others may have any spacing, so key and value
// can be cut from one buffer. No tensor may overlap one that is written.
struct NgramGate {
  static constexpr std::string_view kName = "ngram_gate";

  TensorView key;         // [rows, C, D] f32, bf16 or f16
  TensorView value;       // [rows, D], the dtype of key
  TensorView streams;     // [rows, C, D] f32, updated in place
  TensorView key_norm;    // [C, D] f32, bf16 or f16: the whole factor, so 1 + w of a checkpoint
  TensorView query_norm;  // [C, D], the dtype of key_norm
  TensorView conv_norm;   // [C, D], the dtype of key_norm
  TensorView out;         // [rows, C, D] f32, bf16 or f16, written
  float epsilon = 1e-6F;
};

}  // namespace samebits
