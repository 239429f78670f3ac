// The kinds of cache that several layers declare.
#pragma once

#include "layers/layer.hpp"
#include "ops/attention/recent/op.hpp"

namespace samebits {

// Paged heads in the model's cache format, for each token or for each block of `ratio`.
class HeadCache {
 public:
  HeadCache() = default;
  HeadCache(const Scope& module, std::string_view name, std::int64_t heads, std::int64_t size,
            std::int64_t ratio = 1);

  // As the ops take it.
  [[nodiscard]] TensorView in(const Forward& pass) const;

 private:
  CacheHandle heads_;
};

// Each sequence's latest rows, for what reads `reach` tokens back.
class Ring {
 public:
  Ring() = default;
  Ring(const Scope& module, DType dtype, std::int64_t width, std::int64_t reach);

  // With the pass's own `rows`. A KeepRecent must follow.
  [[nodiscard]] RecentRows with(const Forward& pass, const TensorView& rows) const;

 private:
  CacheHandle rings_;
};

}  // namespace samebits
