#include <fmt/core.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <fstream>
#include <random>
#include <thread>

#include "samebits/error.hpp"
#include "support/tensor_file.hpp"
#include "support/tensors.hpp"

namespace samebits::testing {
namespace {

class Safetensors : public ::testing::Test {
 protected:
  void TearDown() override { std::filesystem::remove(path_); }

  static std::string with_header(const std::string& header, const std::string& data) {
    const std::uint64_t length = header.size();
    return std::string(reinterpret_cast<const char*>(&length), sizeof length) + header + data;
  }

  static std::string one_tensor(const std::string& dtype, const std::string& shape,
                                const std::string& offsets) {
    return with_header(
        fmt::format(R"({{"x":{{"dtype":{},"shape":{},"data_offsets":{}}}}})", dtype, shape, offsets),
        "12345678");
  }

  TensorFile open(const std::string& content) {
    std::ofstream(path_, std::ios::binary) << content;
    return TensorFile(path_);
  }

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_ = fmt::format("{}samebits-{}.safetensors", ::testing::TempDir(), getpid());
};

constexpr const char* kHeader = R"({"__metadata__":{"note":"\"[[["},)"
                                R"("a":{"dtype":"I32","shape":[1,2],"data_offsets":[0,8]},)"
                                R"("empty":{"dtype":"BF16","shape":[0,3],"data_offsets":[8,8]},)"
                                R"("scalar":{"dtype":"F8_E8M0","shape":[],"data_offsets":[8,9]}})";

TEST_F(Safetensors, GivesAlignedViewsWhateverTheHeadersLength) {
  for (int padding = 0; padding < 4; ++padding) {
    const TensorFile file = open(with_header(kHeader + std::string(padding, ' '), "123456789"));
    const TensorView& a = file.at("a");
    EXPECT_EQ(file.tensors().size(), 3);
    EXPECT_EQ(a.shape, (Dims{1, 2}));
    ASSERT_EQ(reinterpret_cast<std::uintptr_t>(a.data) % 4, 0);
    EXPECT_EQ(a.as<std::int32_t>()[1], 0x38373635);
    EXPECT_EQ(file.at("empty").elements(), 0);
    EXPECT_EQ(file.at("scalar").dtype, DType::e8m0);
    EXPECT_EQ(*file.at("scalar").as<char>(), '9');
  }
}

TEST_F(Safetensors, ReadsAnyPartOfATensor) {
  open(one_tensor(R"("U8")", "[2,4]", "[0,8]"));
  const Tensor part = open_safetensors(path()).at("x").slice(1, 1, 2).read();
  EXPECT_EQ(std::string(part.as<char>(), 4), "2367");
}

TEST_F(Safetensors, RefusesToReadAFileThatWasWrittenToButNotOneThatWasDeleted) {
  namespace fs = std::filesystem;
  const std::string content = one_tensor(R"("U8")", "[8]", "[0,8]");
  const auto opened = [&] {
    open(content);
    // A write within the same tick of the file system's clock would leave no trace.
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
    return open_safetensors(path()).at("x");
  };
  StoredTensor tensor = opened();
  const fs::file_time_type written = fs::last_write_time(path());
  open(content);
  fs::last_write_time(path(), written);
  EXPECT_TRUE(refuses([&] { return tensor.read(); }, "was overwritten"));
  tensor = opened();
  fs::resize_file(path(), 0);
  EXPECT_TRUE(refuses([&] { return tensor.read(); }, "was overwritten"));
  tensor = opened();
  fs::remove(path());
  EXPECT_EQ(std::string(tensor.read().as<char>(), 8), "12345678");
}

TEST_F(Safetensors, PassesOverFieldsThatItDoesNotKnow) {
  const TensorFile file = open(with_header(
      R"({"x":{"shape":[2],"more":{"shape":[9],"dtype":"F32"},"dtype":"U8","list":[7],"data_offsets":[0,2]},)"
      R"("__metadata__":null})",
      "12"));
  EXPECT_EQ(file.tensors().size(), 1);
  EXPECT_EQ(file.at("x").shape, Dims{2});
  EXPECT_EQ(file.at("x").dtype, DType::u8);
}

TEST_F(Safetensors, RefusesFilesThatLie) {
  const std::string u8 = R"("U8")";
  const std::vector<std::pair<std::string, std::string>> cases{
      {"", "it has 0 bytes"},
      {std::string(16, '\xFF'), "claims a header"},
      {"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"},
      {with_header("{}", "").substr(0, 9), "truncated inside its header"},
      {with_header("{\xFF}", ""), "not valid JSON"},
      {with_header("[]", ""), "must hold a JSON object"},
      {with_header(R"({"x":1})", ""), "data_offsets must be"},
      {with_header(R"({"x":[{"dtype":"U8","shape":[0],"data_offsets":[0,0]}]})", ""), "data_offsets must be"},
      {with_header(R"({"x":[)" + std::string(3'000'000, ',') + "]}", ""), "more than 3000000 values"},
      {with_header(fmt::format(R"({{"{:10000001}":1}})", ""), ""), "a string of over 10000000 bytes"},
      {one_tensor(u8, "[[4]]", "[0,4]"), "shape must be"},
      {one_tensor(u8, R"({"a":4})", "[0,4]"), "shape must be"},
      {one_tensor(u8, "4", "[0,4]"), "shape must be"},
      {one_tensor(u8, "[null,4]", "[0,4]"), "shape must be"},
      {one_tensor(R"(["U8"])", "[4]", "[0,4]"), "it has no dtype"},
      {one_tensor(u8, "[9]", "[0,9]"), "truncated"},
      {one_tensor(u8, "[4]", "[0,8]"), "needs 4 bytes, but has 8"},
      {one_tensor(u8, "[4]", "[8,4]"), "a start and an end"},
      {one_tensor(u8, "[-4]", "[0,4]"), "shape must be"},
      {one_tensor(u8, "[4]", "[0,18446744073709551615]"), "data_offsets must be"},
      {one_tensor(u8, "[4294967296,4294967296]", "[0,0]"), "too large"},
      {one_tensor(u8, "[1e999]", "[0,0]"), "too large"},
      {one_tensor(u8, "[1,1,1,1,1,1,1]", "[0,1]"), "at most 6 axes"},
      {one_tensor(R"("F8_E5M2")", "[8]", "[0,8]"), R"(tensor "x": dtype "F8_E5M2" is not supported)"},
      {with_header(R"({"a":{"dtype":"U8","shape":[2],"data_offsets":[0,2]},)"
                   R"("b":{"dtype":"U8","shape":[2],"data_offsets":[1,3]}})",
                   "123"),
       "overlap"}};
  for (const auto& each : cases) EXPECT_TRUE(refuses([&] { open(each.first); }, each.second));
  EXPECT_TRUE(refuses([] { return TensorFile(::testing::TempDir()); }, "not a regular file"));
}

TEST_F(Safetensors, ADamagedFileIsRefusedOrReadWithinItsBounds) {
  const std::string data = "123456789";
  std::mt19937 engine(1);
  int refused = 0;
  for (int trial = 0; trial < 1000; ++trial) {
    std::string content = with_header(kHeader, data);
    content[engine() % content.size()] = static_cast<char>(trial % 2 == 0 ? '0' + engine() % 10 : engine());
    try {
      const TensorFile file = open(content);
      std::size_t bytes = 0;
      for (const auto& [name, view] : file.tensors()) bytes += view.span_bytes();
      EXPECT_LE(bytes, data.size()) << "trial " << trial;
    } catch (const InvalidArgument&) {
      ++refused;
    }
  }
  EXPECT_GT(refused, 500);
}

}  // namespace
}  // namespace samebits::testing
