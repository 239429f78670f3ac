// The names and shapes of a model's tensors, by the random values that they are to hold.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "bench/model_shape.hpp"

namespace samebits::bench {

// Of the large matrices in the layers. The others are bf16, and so is the head unless the format is exl3.
enum class WeightFormat : std::uint8_t {
  bf16,
  fp8,
  exl3,
  exl3_experts,   // Only the routed experts are quantized.
  exl3_and_fp8,   // Those are EXL3, and the rest is FP8.
  mixed_and_fp8,  // The same, with experts of 3 and 4 bits in turn.
};

inline constexpr int kExl3Bits = 4;
inline constexpr int kExl3ExpertsBits = 3;
inline constexpr int kExl3HeadBits = 6;

struct Inventory {
  static constexpr std::string_view kNgramTable = "ngram_embedding.shard_0";

  // Those of i16 are uniformly random bits.
  struct Values {
    DType dtype;
    float deviation = 0;
    float mean = 0;

    friend auto operator<=>(const Values&, const Values&) = default;
  };

  struct Wanted {
    std::string name;
    Dims shape;
  };

  struct Integers {
    Dims shape;
    std::vector<std::int64_t> values;
  };

  std::map<Values, std::vector<Wanted>> wanted;
  std::map<std::string, Integers> integers;
  std::vector<std::string> markers;  // Of EXL3's mul1 codebook.
};

Inventory inventory_of(const ModelShape& config, WeightFormat format);

}  // namespace samebits::bench
