#include "engine/weights_hash.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <utility>
#include <vector>

#include "core/parallel.hpp"
#include "core/refuse.hpp"
#include "engine/sha256.hpp"
#include "models/decoder.hpp"

namespace samebits {
namespace {

constexpr std::int64_t kPieceBytes = std::int64_t{1} << 22;

std::vector<TensorView> pieces_of(const TensorView& tensor) {
  const auto size = static_cast<std::int64_t>(tensor.span_bytes());
  const TensorView bytes = TensorView::packed(tensor.data, DType::u8, {size});
  std::vector<TensorView> pieces;
  for (std::int64_t first = 0; first < size; first += kPieceBytes) {
    pieces.push_back(bytes.slice(0, first, std::min(kPieceBytes, size - first)));
  }
  return pieces;
}

// An n-gram table is mapped for random access, which would bring it in a page at a time. It is only advice.
void read_ahead(const TensorView& piece) {
  const std::size_t lead = reinterpret_cast<std::uintptr_t>(piece.data) % sysconf(_SC_PAGESIZE);
  madvise(piece.as<std::byte>() - lead, lead + piece.span_bytes(), MADV_WILLNEED);
}

std::vector<std::string> hash_pieces(const Checkpoint& checkpoint) {
  std::vector<TensorView> pieces;
  for (const auto& [name, tensor] : checkpoint.tensors()) {
    std::ranges::copy(pieces_of(tensor), std::back_inserter(pieces));
  }
  std::vector<std::string> hashes(pieces.size());
  std::atomic<bool> failed = false;
  parallel_for(std::ssize(pieces), 1, [&](std::int64_t first, std::int64_t end) {
    try {
      for (std::int64_t i = first; i < end; ++i) {
        read_ahead(pieces[i]);
        Sha256 hash;
        hash.add({pieces[i].as<std::byte>(), pieces[i].span_bytes()});
        hashes[i] = hash.finish();
        checkpoint.evict(pieces[i]);
      }
    } catch (const std::exception&) {
      failed = true;
    }
  });
  checkpoint.evict_all();
  if (failed) throw Error("could not compute the SHA-256 of the weights");
  return hashes;
}

bool same_layout(const NamedTensors& one, const NamedTensors& other) {
  return std::ranges::equal(one, other, [](const auto& ours, const auto& theirs) {
    return ours.first == theirs.first && ours.second.dtype == theirs.second.dtype &&
           ours.second.shape == theirs.second.shape;
  });
}

}  // namespace

std::string checkpoint_sha256(const Checkpoint& checkpoint) {
  checkpoint.refuse_changed_files();  // Reading a truncated one would end the process.
  const std::vector<std::string> hashes = hash_pieces(checkpoint);
  checkpoint.refuse_changed_files();
  Sha256 whole;
  auto next = hashes.begin();
  for (const auto& [name, tensor] : checkpoint.tensors()) {
    std::string line = fmt::format("{} {} [{}]", name, safetensors_name(tensor.dtype),
                                   fmt::join(tensor.shape.begin(), tensor.shape.end(), ","));
    for (std::size_t left = pieces_of(tensor).size(); left > 0; --left) line += " " + *next++;
    line += '\n';
    whole.add(std::as_bytes(std::span(line)));
  }
  return whole.finish();
}

std::string WeightsHash::of(const Decoder& decoder) {
  const std::scoped_lock lock(mutex_);
  if (decoder.weights_version() != version_) {
    refuse("the weights' hash is unknown, since they were updated in place: save them, and load that folder");
  }
  if (hash_.empty()) hash_ = checkpoint_sha256(replacement_ ? *replacement_ : decoder.checkpoint());
  return hash_;
}

void WeightsHash::follow(const Decoder& decoder, Checkpoint checkpoint) {
  // Only then is it certain that loading the checkpoint would give these weights.
  if (!same_layout(checkpoint.tensors(), decoder.checkpoint().tensors())) return;
  const std::scoped_lock lock(mutex_);
  replacement_ = std::move(checkpoint);
  version_ = decoder.weights_version();
  hash_.clear();
}

}  // namespace samebits
