#include "engine/checkpoint_hash.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

#include "checkpoint/safetensors.hpp"
#include "core/parallel.hpp"
#include "core/portable.hpp"
#include "engine/sha256.hpp"

namespace samebits {
namespace {

constexpr std::int64_t kPieceBytes = std::int64_t{1} << 22;

std::int64_t piece_count(const StoredTensor& tensor) {
  return ceil_div(static_cast<std::int64_t>(tensor.bytes()), kPieceBytes);
}

std::vector<std::string> hash_pieces(const StoredTensors& checkpoint) {
  std::vector<std::pair<const StoredTensor*, std::int64_t>> pieces;  // With the first byte of each.
  for (const auto& [name, tensor] : checkpoint) {
    for (std::int64_t i = 0; i < piece_count(tensor); ++i) pieces.emplace_back(&tensor, i * kPieceBytes);
  }
  std::vector<std::string> hashes(pieces.size());
  parallel_for(std::ssize(pieces), 1, [&](std::int64_t first, std::int64_t end) {
    const Tensor buffer(DType::u8, {kPieceBytes});
    for (std::int64_t i = first; i < end; ++i) {
      const StoredTensor bytes = pieces[i].first->as_bytes();
      const std::int64_t count = std::min(kPieceBytes, bytes.shape()[0] - pieces[i].second);
      bytes.slice(0, pieces[i].second, count).read(buffer.view().slice(0, 0, count));
      Sha256 hash;
      hash.add({buffer.as<std::byte>(), buffer.as<std::byte>() + count});
      hashes[i] = hash.digest();
    }
  });
  return hashes;
}

}  // namespace

std::string checkpoint_sha256(const StoredTensors& checkpoint) {
  const std::vector<std::string> hashes = hash_pieces(checkpoint);
  Sha256 whole;
  auto next = hashes.begin();
  for (const auto& [name, tensor] : checkpoint) {
    std::string line = fmt::format("{} {} [{}]", name, safetensors_name(tensor.dtype()),
                                   fmt::join(tensor.shape().begin(), tensor.shape().end(), ","));
    for (std::int64_t left = piece_count(tensor); left > 0; --left) line += " " + *next++;
    line += '\n';
    whole.add(std::as_bytes(std::span(line)));
  }
  return whole.digest();
}

}  // namespace samebits
