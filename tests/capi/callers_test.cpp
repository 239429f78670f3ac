// Callers that are wrong, older or newer.
#include <gtest/gtest.h>

#include <thread>

#include "capi/to_c.hpp"
#include "core/text_file.hpp"
#include "support/scratch_folder.hpp"

namespace samebits {

// An op as a later release might have it, with `gain` added at the end.
struct Grown {
  std::int64_t count = 0;
  float gain = 2.5F;
};
struct GrownArgs {
  samebits_header header;
  std::int64_t count;
  float gain;
};

template <>
struct capi::Facts<GrownArgs> {
  using Mirror = Grown;
  static constexpr std::string_view kName = "grown";
  static constexpr samebits_kind kKind = 9000;
};
template <>
constexpr std::size_t capi::kFirstSize<GrownArgs> = offsetof(GrownArgs, gain);

namespace testing {
namespace {

constexpr samebits_device kCpu{SAMEBITS_CPU, 0};

void expect_failure(samebits_status status, samebits_status expected, std::string_view cause) {
  EXPECT_EQ(status, expected) << cause;
  EXPECT_NE(std::string_view(samebits_last_error()).find(cause), std::string_view::npos)
      << samebits_last_error() << "\nlacks: " << cause;
}

void expect_invalid(samebits_status status, std::string_view cause) {
  expect_failure(status, SAMEBITS_INVALID_ARGUMENT, cause);
}

// A valid call, which a test then spoils.
class CCaller : public ::testing::Test {
 protected:
  CCaller() {
    op.x = samebits_packed(x.data(), SAMEBITS_F32, kCpu, 2, shape.data());
    op.weight = samebits_packed(weight.data(), SAMEBITS_F32, kCpu, 1, &shape[1]);
    op.out = samebits_packed(out.data(), SAMEBITS_F32, kCpu, 2, shape.data());
  }

  // By running and by planning, and with nothing written.
  void expect_refused(samebits_status expected, std::string_view cause) {
    expect_failure(samebits_rms_norm(&op, &launch, &plan), expected, cause);
    expect_failure(samebits_plan_op(&op.header, &launch, &plan), expected, cause);
    EXPECT_EQ(out, (std::array<float, 4>{})) << cause;
    EXPECT_EQ(plan.variant, nullptr);
  }

  template <class Field>
  void expect_refused_with(Field& field, std::type_identity_t<Field> value, samebits_status expected,
                           std::string_view cause) {
    const Field before = std::exchange(field, value);
    expect_refused(expected, cause);
    field = before;
  }

  std::array<std::int64_t, 2> shape{1, 4};
  std::array<float, 4> x{1e-3F, 1e-3F, -1e-3F, 1e-3F};
  std::array<float, 4> weight{1, 2, 3, 4};
  std::array<float, 4> out{};
  samebits_rms_norm_args op = initialised<samebits_rms_norm_args>();
  samebits_launch launch = initialised<samebits_launch>();
  samebits_plan plan = initialised<samebits_plan>();
};

TEST_F(CCaller, GetsTheDefaultsThatAreNotZero) {
  ASSERT_EQ(samebits_rms_norm(&op, nullptr, nullptr), SAMEBITS_OK);
  EXPECT_NEAR(out[0], 0.70711, 1e-5);  // It would be 1 without epsilon.
}

TEST_F(CCaller, OfAnotherAbiOrNumericsVersionIsRefused) {
  for (samebits_header* header : {&op.header, &launch.header, &plan.header}) {
    expect_refused_with(*header, {}, SAMEBITS_ABI_MISMATCH, "was not set up with SAMEBITS_INIT");
    expect_refused_with(header->abi_version, 2, SAMEBITS_ABI_MISMATCH,
                        "is for ABI 2, but this library has ABI 1");
    expect_refused_with(header->numerics_version, 3, SAMEBITS_NUMERICS_MISMATCH,
                        "asks for numerics version 3");
    expect_refused_with(header->size, header->size + 8, SAMEBITS_ABI_MISMATCH, "from a later release");
    expect_refused_with(header->size, header->size - 8, SAMEBITS_ABI_MISMATCH, "had in no release");
  }
  expect_refused_with(plan.header.kind, SAMEBITS_KIND_LAUNCH, SAMEBITS_INVALID_ARGUMENT,
                      "plan was set up as kind 1");
  std::int64_t segments = 0;
  expect_failure(samebits_attention_segments(3, 100, 128, &segments), SAMEBITS_NUMERICS_MISMATCH,
                 "version 3");
}

TEST_F(CCaller, WhoIgnoresAFailedInitIsRefusedLater) {
  const samebits_kind kind = SAMEBITS_KIND_RMS_NORM;
  expect_failure(samebits_init(&op.header, kind, sizeof op, 7, 1), SAMEBITS_ABI_MISMATCH, "ABI 7");
  expect_refused(SAMEBITS_ABI_MISMATCH, "ABI 7");
  expect_failure(samebits_init(&op.header, kind, sizeof op, 1, 0), SAMEBITS_NUMERICS_MISMATCH, "version 0");
  expect_refused(SAMEBITS_NUMERICS_MISMATCH, "version 0");
  expect_failure(SAMEBITS_INIT(&op, SAMEBITS_KIND_TOP_K), SAMEBITS_ABI_MISMATCH, "it is another struct");
  expect_invalid(samebits_rms_norm(&op, nullptr, nullptr), "was set up as kind");
  expect_failure(SAMEBITS_INIT(&op, 9999), SAMEBITS_ABI_MISMATCH, "kind 9999 is no struct");
  expect_failure(samebits_plan_op(&op.header, nullptr, &plan), SAMEBITS_ABI_MISMATCH, "kind 9999 is no op");
  expect_invalid(samebits_init(&op.header, kind, sizeof(void*), 1, 1), "no room for a header");
}

TEST(CApi, AnOlderCallersStructGetsDefaultsAndIsNotOverrun) {
  GrownArgs given{{1, 1, 9000, sizeof given}, 3, 7.0F};
  EXPECT_EQ(capi::mirror_of(&given).gain, 7.0F);

  given.header.size = offsetof(GrownArgs, gain);
  const Grown older = capi::mirror_of(&given);
  EXPECT_EQ(older.count, 3);
  EXPECT_EQ(older.gain, 2.5F);
  capi::store(GrownArgs{given.header, 4, -1.0F}, &given);
  EXPECT_EQ(given.count, 4);
  EXPECT_EQ(given.gain, 7.0F);

  struct Older {
    samebits_header header;
    std::int64_t count;
  };
  const std::array<Older, 2> array{{{given.header, 5}, {given.header, 6}}};
  std::vector<Grown> list;
  capi::convert_list({"list"}, reinterpret_cast<const GrownArgs*>(array.data()), array.size(), list);
  EXPECT_EQ(list.at(1).count, 6);
}

TEST_F(CCaller, LearnsWhichFieldIsBad) {
  constexpr samebits_status kInvalid = SAMEBITS_INVALID_ARGUMENT;
  expect_refused_with(op.x.rank, 7, kInvalid, "rms_norm: x.rank must be from 1 to 6, not 7");
  expect_refused_with(op.x.rank, -1, kInvalid, "x.rank must be");
  expect_refused_with(op.x.dtype, 256, kInvalid, "x.dtype must be from 0 to 9, not 256");
  expect_refused_with(op.out.device.kind, 2, kInvalid, "out.device.kind must be");
  expect_refused_with(op.out.device.index, 1, kInvalid, "out.device.index must be 0 for the CPU");
  expect_refused_with(op.weight, {}, kInvalid, "weight is missing");
  expect_refused_with(op.weight.data, nullptr, kInvalid, "weight has a null pointer");
  expect_refused_with(op.weight.shape[0], -4, kInvalid, "weight has a negative size");
  expect_refused_with(op.delta.data, x.data(), kInvalid, "delta.rank must be");
  expect_refused_with(op.x, samebits_packed(x.data(), SAMEBITS_F32, kCpu, 9, shape.data()), kInvalid,
                      "x.rank");
  expect_refused_with(op.x, samebits_packed(x.data(), SAMEBITS_F32, kCpu, 2, nullptr), kInvalid, "x.rank");
  expect_refused_with(launch.workspace_bytes, 256, kInvalid, "launch.workspace is a null pointer");
  expect_refused_with(launch.variant, "no\nsuch", kInvalid, "variant 'no such' cannot take this call");

  auto swiglu = initialised<samebits_swiglu_quantize_args>();
  swiglu.gate = swiglu.up = swiglu.q = swiglu.scale = op.x;
  swiglu.ue8m0 = 2;
  expect_invalid(samebits_swiglu_quantize(&swiglu, nullptr, nullptr), "ue8m0 must be from 0 to 1, not 2");
  swiglu.activation.kind = 5;
  expect_invalid(samebits_swiglu_quantize(&swiglu, nullptr, nullptr), "activation.kind must be from 0 to 4");

  auto moe = initialised<samebits_exl3_moe_args>();
  moe.tokens.x = moe.tokens.ids = moe.tokens.weights = moe.tokens.out = op.x;
  expect_invalid(samebits_exl3_moe(&moe, nullptr, nullptr), "exl3_moe: experts is a null pointer");

  std::array<samebits_exl3_linear_args, 2> layers{initialised<samebits_exl3_linear_args>()};
  layers[0].x = layers[0].trellis = layers[0].suh = layers[0].svh = layers[0].out = op.x;
  auto linears = initialised<samebits_exl3_linears_args>();
  linears.layers = {layers.data(), 2};
  expect_failure(samebits_exl3_linears(&linears, nullptr, nullptr), SAMEBITS_ABI_MISMATCH,
                 "layers[1] was not set up");
  linears.layers = {nullptr, 1};
  expect_invalid(samebits_exl3_linears(&linears, nullptr, nullptr), "layers.items is a null pointer");
  linears.layers = {layers.data(), SIZE_MAX};
  expect_invalid(samebits_exl3_linears(&linears, nullptr, nullptr), "layers has too many items");
}

TEST_F(CCaller, MayNotPassNull) {
  std::size_t count = 0;
  std::int32_t exponent = 0;
  samebits_exl3_experts* experts = nullptr;
  const auto expect_null = [](samebits_status status) { expect_invalid(status, "is a null pointer"); };
  expect_null(samebits_init(nullptr, SAMEBITS_KIND_PLAN, sizeof plan, 1, 1));
  expect_null(samebits_rms_norm(nullptr, nullptr, nullptr));
  expect_null(samebits_plan_op(nullptr, nullptr, &plan));
  expect_null(samebits_plan_op(&op.header, nullptr, nullptr));
  expect_null(samebits_variants(&op.header, nullptr, 1, &count));
  expect_null(samebits_variants(&op.header, nullptr, 0, nullptr));
  expect_null(samebits_gpu_count(nullptr));
  expect_null(samebits_describe_gpu(0, nullptr));
  expect_null(samebits_arithmetic_profile(kCpu, nullptr));
  expect_null(samebits_compiled_architectures(nullptr));
  expect_null(samebits_allocate(kCpu, 1, nullptr));
  expect_null(samebits_copy(kCpu, nullptr, kCpu, x.data(), 4, nullptr));
  expect_null(samebits_copy(kCpu, out.data(), kCpu, nullptr, 4, nullptr));
  expect_null(samebits_load_tuning_table(nullptr));
  expect_null(samebits_tuning_table_card(nullptr));
  expect_null(samebits_exl3_input_exponent(nullptr, 128, &exponent));
  expect_null(samebits_exl3_input_exponent(x.data(), 2, nullptr));
  expect_null(samebits_exl3_unpack_signs(x.data(), 1, nullptr));
  expect_null(samebits_exl3_experts_create(nullptr, &experts));
  expect_null(samebits_make_rope_table(nullptr, out.data(), 4));
  expect_null(samebits_attention_segment_start(1, 0, 128, nullptr));
}

TEST_F(CCaller, HasALastErrorForEachThread) {
  expect_invalid(samebits_gpu_count(nullptr), "samebits_gpu_count");
  std::thread([] {
    EXPECT_STREQ(samebits_last_error(), "");
    expect_invalid(samebits_tuning_table_card(nullptr), "samebits_tuning_table_card");
  }).join();
  EXPECT_STREQ(samebits_last_error(), "samebits_gpu_count: count is a null pointer");
}

TEST_F(CCaller, IsToldOfAMissingGpuOrMemory) {
  const samebits_device missing{SAMEBITS_CUDA, 999};
  const std::string why = why_unusable(Device::cuda(999));
  auto info = initialised<samebits_gpu_info>();
  void* data = nullptr;
  expect_failure(samebits_check_device(missing), SAMEBITS_DEVICE_ERROR, why);
  expect_failure(samebits_describe_gpu(999, &info), SAMEBITS_DEVICE_ERROR, why);
  expect_failure(samebits_allocate(missing, 1, &data), SAMEBITS_DEVICE_ERROR, why);
  expect_failure(samebits_allocate(kCpu, SIZE_MAX, &data), SAMEBITS_FAILURE, "out of host memory");
  op.x.device = op.weight.device = op.out.device = missing;
  expect_refused(SAMEBITS_DEVICE_ERROR, why);
}

TEST(CApi, ATuningTableOfAnotherVersionIsRefusedAndChangesNothing) {
  const ScratchFolder folder;
  const auto card = [] {
    const char* name = "";
    EXPECT_EQ(samebits_tuning_table_card(&name), SAMEBITS_OK);
    return std::string(name);
  };
  const std::string built_in = card();
  write_text_file(folder / "ours", "samebits-tuning 1\ncard Ours\n");
  write_text_file(folder / "other", "samebits-tuning 2\ncard Other\n");
  ASSERT_EQ(samebits_load_tuning_table((folder / "ours").c_str()), SAMEBITS_OK);
  expect_invalid(samebits_load_tuning_table((folder / "other").c_str()), "the table has version 2");
  EXPECT_EQ(card(), "Ours");
  ASSERT_EQ(samebits_unload_tuning_table(), SAMEBITS_OK);
  EXPECT_EQ(card(), built_in);
}

}  // namespace
}  // namespace testing
}  // namespace samebits
