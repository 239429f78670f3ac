// Programs that are already built depend on every number in abi_1.txt. Lines may be added to it, and none
// changed.
#include <fmt/core.h>
#include <gtest/gtest.h>

#include <sstream>

#include "capi/to_c.hpp"
#include "core/text_file.hpp"

namespace samebits::testing {
namespace {

static_assert(sizeof(samebits_tensor) == 120 && offsetof(samebits_tensor, device) == 8 &&
              offsetof(samebits_tensor, dtype) == 16 && offsetof(samebits_tensor, rank) == 20 &&
              offsetof(samebits_tensor, shape) == 24 && offsetof(samebits_tensor, strides) == 72);
static_assert(SAMEBITS_INVALID_ARGUMENT == 1 && SAMEBITS_DEVICE_ERROR == 2 && SAMEBITS_ABI_MISMATCH == 3 &&
              SAMEBITS_NUMERICS_MISMATCH == 4 && SAMEBITS_FAILURE == 5);
static_assert(SAMEBITS_CUDA == 1 && SAMEBITS_I64 == 9);
static_assert(SAMEBITS_CODEBOOK_3INST == 0 && SAMEBITS_CODEBOOK_MCG == 1 && SAMEBITS_CODEBOOK_MUL1 == 2);
static_assert(SAMEBITS_ACTIVATION_SWIGLU == 0 && SAMEBITS_ACTIVATION_CLAMPED_SWIGLU == 1 &&
              SAMEBITS_ACTIVATION_GELU == 2 && SAMEBITS_ACTIVATION_GELU_TANH == 3 &&
              SAMEBITS_ACTIVATION_LIMITED_SWIGLU == 4);
static_assert(SAMEBITS_SCORING_SOFTMAX == 0 && SAMEBITS_SCORING_SIGMOID == 1 &&
              SAMEBITS_SCORING_SQRT_SOFTPLUS == 2);
static_assert(SAMEBITS_GATE_SILU == 0 && SAMEBITS_GATE_SIGMOID == 1);

// " name@offset" for each field, with ":type" and any "=default" for a number, and braces around a struct's.
template <class CStruct>
std::string describe_fields(const CStruct& value);

template <class Field>
std::string describe_value(const Field& field) {
  if constexpr (std::is_arithmetic_v<Field>) {
    const char letter = std::is_floating_point_v<Field> ? 'f' : std::is_signed_v<Field> ? 'i' : 'u';
    return fmt::format(":{}{}", letter, 8 * sizeof field) + (field == 0 ? "" : fmt::format("={}", field));
  } else if constexpr (std::is_same_v<Field, samebits_tensor>) {
    return field.rank == 0 && field.data == nullptr ? "" : "=present";
  } else if constexpr (std::is_pointer_v<Field>) {
    return field == nullptr ? "" : "=present";
  } else {
    return "{" + describe_fields(field).substr(1) + "}";
  }
}

template <class Field>
void describe_field(std::string& text, std::string_view name, const void* start, const Field& field) {
  if constexpr (!std::is_same_v<Field, samebits_header>) {
    const auto offset = reinterpret_cast<const char*>(&field) - static_cast<const char*>(start);
    text += fmt::format(" {}@{}{}", name, offset, describe_value(field));
  }
}

template <class CStruct>
std::string describe_fields(const CStruct& value) {
  std::string text;
  auto name = capi::kFieldNames<CStruct>.begin();
  for_each_field(value, [&](const auto& field) { describe_field(text, *name++, &value, field); });
  return text;
}

// "KIND SIZE NAME FIELDS", where kind 0 is a struct without a header.
std::vector<std::string> describe_structs() {
  std::vector<std::string> lines;
  const auto add = [&](samebits_kind kind, std::string_view name, const auto& value) {
    lines.push_back(fmt::format("{} {} {}{}", kind, sizeof value, name, describe_fields(value)));
  };
  add(0, "header", samebits_header{});
  add(0, "exl3_expert", samebits_exl3_expert{});
  add(0, "llama3_scaling", samebits_llama3_scaling{});
  add(0, "route_hash", samebits_route_hash{});
  add(0, "page_table", samebits_page_table{});
  add(0, "yarn_scaling", samebits_yarn_scaling{});
  add(0, "row_places", samebits_row_places{});
  capi::for_each_c_struct([&]<class CStruct>() {
    add(capi::Facts<CStruct>::kKind, capi::Facts<CStruct>::kName, initialised<CStruct>());
  });
  return lines;
}

struct Layout {
  explicit Layout(std::string_view line) {
    std::istringstream words{std::string(line)};
    std::getline(words >> kind >> size >> name, fields);
  }

  samebits_kind kind = 0;
  std::size_t size = 0;
  std::string name;
  std::string fields;
};

TEST(CApi, StructsKeepEveryLayoutThatTheyHad) {
  const std::string text = read_text_file("tests/capi/abi_1.txt");
  const std::vector<std::string_view> recorded = lines_of(text);
  const std::vector<std::string> lines = describe_structs();
  for (const std::string& line : lines)
    EXPECT_TRUE(std::ranges::find(recorded, line) != recorded.end()) << "not in abi_1.txt:\n" << line;

  for (const std::string_view line : recorded) {
    if (line.empty() || line.starts_with('#')) continue;
    const Layout then(line);
    const auto found =
        std::ranges::find(lines, then.name, [](const std::string& other) { return Layout(other).name; });
    ASSERT_TRUE(found != lines.end()) << then.name << " is gone";
    if (*found != line) {
      const Layout now(*found);
      ASSERT_TRUE(then.kind != 0 && now.kind == then.kind && now.fields.starts_with(then.fields + " "))
          << then.name << " may only grow at its end, and only if it has a header";
      EXPECT_GE(std::stoul(now.fields.substr(now.fields.find('@', then.fields.size()) + 1)), then.size)
          << "a new field of " << then.name << " lies in what was padding";
    }
    if (then.kind == 0) continue;
    std::vector<std::uint64_t> memory(then.size / sizeof(std::uint64_t));
    EXPECT_EQ(samebits_init(reinterpret_cast<samebits_header*>(memory.data()), then.kind, then.size, 1, 1),
              SAMEBITS_OK)
        << samebits_last_error();
  }
}

}  // namespace
}  // namespace samebits::testing
