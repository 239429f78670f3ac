#include "layers/caches.hpp"

#include <utility>

namespace samebits {

// An FP8 head is no whole number of memory sectors, so a page keeps each head's tokens together.
HeadCache::HeadCache(const Scope& module, std::string_view name, std::int64_t heads, std::int64_t size,
                     std::int64_t ratio) {
  const CacheFormat format = module.layout().cache_format();
  if (format == CacheFormat::nvfp4)
    refuse("the nvfp4 cache is for latent attention, which this model lacks: use fp8");
  const bool is_fp8 = format == CacheFormat::fp8;
  heads_ = module.layout().cache(module.name(name), is_fp8 ? DType::u8 : module.weights.dtype(),
                                 [=](const CacheShape& cache) {
                                   const std::int64_t entries = ceil_div(cache.page_size, ratio);
                                   return is_fp8 ? Dims{cache.pages, heads, entries, size + kFp8HeadTailBytes}
                                                 : Dims{cache.pages, entries, heads, size};
                                 });
}

TensorView HeadCache::in(const Forward& pass) const {
  TensorView heads = pass[heads_];
  if (heads.dtype == DType::u8) {
    std::swap(heads.shape[1], heads.shape[2]);
    std::swap(heads.strides[1], heads.strides[2]);
  }
  return heads;
}

Ring::Ring(const Scope& module, DType dtype, std::int64_t width, std::int64_t reach)
    : rings_(module.layout().cache(module.name("rings"), dtype, [=](const CacheShape& cache) {
        return Dims{cache.states, reach + cache.max_drafts, width};
      })) {}

RecentRows Ring::with(const Forward& pass, const TensorView& rows) const {
  const Batch& batch = pass.batch;
  return {rows, pass[rings_], batch.qo_indptr, batch.positions, batch.requests, batch.states};
}

}  // namespace samebits
