// Blocks of tokens that are pooled into one entry each, and the choice among such entries.
#pragma once

#include "layers/caches.hpp"

namespace samebits {

class BlockPool {
 public:
  struct Shape {
    std::int64_t ratio = 0;
    std::int64_t width = 0;  // Of an entry.
    bool overlaps = false;
    DType dtype = DType::f32;  // Of the tokens and the entries.

    // Of a token's values, and of its gates.
    [[nodiscard]] std::int64_t channels() const { return overlaps ? 2 * width : width; }
  };

  // See PoolBlocks.
  struct Entries {
    TensorView values;
    TensorView slots;
    TensorView starts;
    TensorView last_blocks;
  };

  BlockPool(const Scope& module, std::string_view bias, const Shape& shape, Layout::Scratch& scratch);

  [[nodiscard]] Entries pool(const Forward& pass, const TensorView& values_and_gates) const;

 private:
  TensorView bias_;
  Ring ring_;
  ScratchHandle values_;
  ScratchHandle slots_;
  ScratchHandle starts_;
  ScratchHandle last_blocks_;
};

// The index keys of blocks of four tokens.
class BlockKeys {
 public:
  static constexpr std::int64_t kRatio = 4;

  BlockKeys(const Scope& module, std::int64_t heads);

  // Stores the new `keys`, whose values are in the model's 16 bits, and lists each row's best blocks.
  void choose(const Forward& pass, const BlockPool::Entries& keys, const TensorView& queries,
              const TensorView& weights, const TensorView& blocks) const;

 private:
  CacheHandle keys_;
};

}  // namespace samebits
