#pragma once

#include <cstddef>
#include <vector>

#include "core/storage.hpp"
#include "runtime/layout.hpp"

namespace samebits {

// What a model keeps of its sequences between passes: the cache parts of its layout.
class ModelCache {
 public:
  ModelCache(const Layout& layout, Device device, const CacheShape& shape);

  // All but the constants'. It is linear in pages and in states.
  static std::size_t bytes_for(const Layout& layout, const CacheShape& shape);
  [[nodiscard]] std::size_t bytes() const { return storage_.bytes(); }

  const TensorView& operator[](CacheHandle part) const { return parts_[part.index]; }

 private:
  Storage storage_;
  std::vector<TensorView> parts_;
};

}  // namespace samebits
