#include <sys/mman.h>

#include "ops/attention/batch.hpp"

namespace samebits::testing {
namespace {

constexpr Geometry kGeometry{.head_size = 128, .kv_heads = 1};
constexpr int kTokens = 150;
constexpr int kPageSize = 16;
constexpr std::int64_t kPageElements = std::int64_t{kPageSize} * kGeometry.kv_heads * kGeometry.head_size;
// K and V are interleaved by page, and the pages in use start 2^31 elements in.
constexpr int kSkippedPages = (std::int64_t{1} << 30) / kPageElements;
constexpr int kPages = kSkippedPages + 16;
const Dims kStorageShape{kPages, 2 * kPageElements};  // NOLINT(cert-err58-cpp)

void check_far_pages(const TensorView& storage, const std::vector<std::string_view>& names) {
  const Sequence sequence(kGeometry, kTokens, 1);
  Batch batch(kGeometry, {{&sequence, 140, kTokens}}, {.page_size = kPageSize, .layout = Layout::by_page});
  const Tensor expected = batch.attend();
  batch.page_count = kPages;
  for (int& page : batch.kv_indices) page += kSkippedPages;
  std::vector<int> slots(kTokens);
  for (int token = 0; token < kTokens; ++token) {
    slots[token] = batch.kv_indices[token / kPageSize] * kPageSize + token % kPageSize;
  }
  const TensorView k_cache = batch.cache_view(storage, 0);
  const TensorView v_cache = batch.cache_view(storage, 1);
  run_now(CacheWrite{.k = Tensor::copy_of(sequence.k, storage.device),
                     .v = Tensor::copy_of(sequence.v, storage.device),
                     .slots = int_tensor(slots, storage.device),
                     .k_cache = k_cache,
                     .v_cache = v_cache});
  EXPECT_TRUE(same_bits(storage.slice(0, batch.kv_indices[0], 1).slice(1, 0, kPageElements),
                        sequence.k.view().slice(0, 0, kPageSize).reshape({1, kPageElements})));
  for (const std::string_view name : names) {
    EXPECT_TRUE(same_bits(batch.attend_to(k_cache, v_cache, {.variant = name}), expected)) << name;
  }
}

TEST(AttentionTwin, ReachesPagesPastTwoToThe31Elements) {
  const std::size_t bytes = kStorageShape.product() * size_of(kGeometry.dtype);
  // Only the pages that are touched take memory.
  void* memory =
      mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  ASSERT_NE(memory, MAP_FAILED);
  check_far_pages(TensorView::packed(memory, kGeometry.dtype, kStorageShape), {"twin"});
  munmap(memory, bytes);
}

TEST(AttentionGpu, ReachesPagesPastTwoToThe31Elements) {
  SKIP_WITHOUT_GPU();
  check_far_pages(Tensor(kGeometry.dtype, kStorageShape, Device::cuda()), gpu_variants(kGeometry.head_size));
}

}  // namespace
}  // namespace samebits::testing
