// Sequences, and batches of their chunks in shuffled pages.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "samebits/attention.hpp"
#include "samebits/hardware.hpp"
#include "support/tensors.hpp"

namespace samebits::testing {

struct Geometry {
  DType dtype = DType::bf16;
  int head_size = 64;
  int kv_heads = 2;
  int group = 3;

  [[nodiscard]] int heads() const { return kv_heads * group; }
};
std::string to_string(const Geometry& geometry);

struct Sequence {
  // Logits have about the deviation `sharpness`.
  Sequence(const Geometry& geometry, int tokens, std::uint64_t seed, float sharpness = 3.0F);

  // [1, heads, head_size]. Long sequences repeat their queries.
  [[nodiscard]] TensorView query(int position) const {
    return q.view().slice(0, position % q.view().shape[0], 1);
  }

  Tensor q;
  Tensor k;  // [tokens, kv_heads, head_size]
  Tensor v;
};

// Sets columns [first, first + count) of every head of a token.
void set_columns(const Tensor& heads, int token, int first, int count, float value);

// One request: the rows [first, end) of a sequence, whose first `end` tokens are cached. Negative positions
// are padding.
struct Chunk {
  const Sequence* sequence;
  int first;
  int end;
};

enum class Layout : std::uint8_t { separate, by_page, by_token, heads_outermost };

struct Paging {
  int page_size = 16;
  Layout layout = Layout::separate;
  std::uint64_t seed = 1;
  int spare_rows = 0;  // That no request owns, at each end of q.
};

// The storage and index arrays of a call, on the CPU and open to changes. Unused memory holds NaN.
struct Batch {
  Batch(const Geometry& shape, const std::vector<Chunk>& chunks, const Paging& pages = {});

  // The views of K (0) or V (1) in a copy of `cache`.
  [[nodiscard]] TensorView cache_view(const TensorView& storage, int which) const;
  // Returns out as [rows, heads, head_size]. It is written through a view with gaps, which must stay intact.
  [[nodiscard]] Tensor attend(Device device = Device::cpu(), const Launch& launch = {},
                              DType out_dtype = DType::f32) const;
  // The same, with caches already on the device.
  [[nodiscard]] Tensor attend_to(const TensorView& k_cache, const TensorView& v_cache,
                                 const Launch& launch = {}, DType out_dtype = DType::f32) const;

  Geometry geometry;
  Paging paging;
  int page_count = 1;
  Tensor fused;  // [rows, heads + 2 kv_heads, head_size], beginning with q.
  Tensor cache;
  std::vector<int> qo_indptr;
  std::vector<int> kv_indptr{0};
  std::vector<int> kv_indices;
  std::vector<int> kv_last_page_len;
  int max_kv_length = 1;
  std::optional<float> scale;
};

Tensor int_tensor(const std::vector<int>& values, Device device = Device::cpu());

// Those that the first GPU must have for this head size.
inline std::vector<std::string_view> gpu_variants(int head_size) {
  std::vector<std::string_view> names{"split", "walk", "split_wide", "walk_wide"};
  if (head_size >= 128 && kernel_set(Device::cuda()) == KernelSet::hopper)
    names.insert(names.end(), {"walk_wgmma", "walk_wgmma_turns"});
  return names;
}

}  // namespace samebits::testing
