// What a caller works out on the host before it runs ops.
#include <fmt/core.h>

#include <memory>

#include "capi/convert.hpp"

using namespace samebits;
using namespace samebits::capi;

namespace {

samebits_status count_segments(const Place& function, uint32_t numerics_version, int64_t* result,
                               std::int64_t (*count)(std::int64_t, std::int64_t), int64_t value,
                               int64_t head_size) {
  return guarded([&] {
    check_numerics(function, numerics_version);
    require_pointer(function, "the result", result);
    *result = count(value, head_size);
  });
}

}  // namespace

samebits_status samebits_exl3_input_exponent(const void* suh, size_t count, int32_t* exponent) {
  return guarded([&] {
    const Place function{"samebits_exl3_input_exponent"};
    require_pointer(function, "exponent", exponent);
    *exponent = exl3_input_exponent(vector_at({"suh", &function}, suh, DType::f16, count));
  });
}

samebits_status samebits_exl3_unpack_signs(const void* packed, size_t words, void* signs) {
  return guarded([&] {
    const Place function{"samebits_exl3_unpack_signs"};
    const Tensor unpacked = exl3_unpack_signs(vector_at({"packed", &function}, packed, DType::i16, words));
    copy(unpacked, vector_at({"signs", &function}, signs, DType::f16, unpacked.view().elements()));
  });
}

samebits_status samebits_exl3_experts_create(const samebits_exl3_experts_config* config,
                                             samebits_exl3_experts** experts) {
  return guarded([&] {
    require_pointer({"samebits_exl3_experts_create"}, "experts", static_cast<const void*>(experts));
    const Exl3ExpertsConfig wanted = mirror_of(config);
    auto made = std::make_unique<samebits_exl3_experts>();
    made->views = made->owner.emplace(wanted.experts, wanted.device, wanted.pieces).views();
    *experts = made.release();
  });
}

void samebits_exl3_experts_destroy(samebits_exl3_experts* experts) { delete experts; }

samebits_status samebits_make_rope_table(const samebits_rope_config* config, float* table, size_t capacity) {
  return guarded([&] {
    const Place function{"samebits_make_rope_table"};
    const Tensor made = make_rope_table(mirror_of(config));
    const std::int64_t count = made.view().elements();
    if (std::cmp_less(capacity, count))
      function.refuse(fmt::format("the table has {} values, but capacity is {}", count, capacity));
    copy(made.view().reshape({count}), vector_at({"table", &function}, table, DType::f32, count));
  });
}

samebits_status samebits_attention_segments(uint32_t numerics_version, int64_t width, int64_t head_size,
                                            int64_t* segments) {
  return count_segments({"samebits_attention_segments"}, numerics_version, segments, attention_segments,
                        width, head_size);
}

samebits_status samebits_attention_segment_start(uint32_t numerics_version, int64_t segment,
                                                 int64_t head_size, int64_t* start) {
  return count_segments({"samebits_attention_segment_start"}, numerics_version, start,
                        attention_segment_start, segment, head_size);
}
