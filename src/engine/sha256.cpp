// Only OpenSSL's older interface shows a hash's state, which the lanes need.
#define OPENSSL_SUPPRESS_DEPRECATED
#include "engine/sha256.hpp"

#include <fmt/core.h>
#include <openssl/sha.h>

#include <algorithm>
#include <array>

#include "engine/sha256_lanes.hpp"

namespace samebits {
namespace {

// However few are in use, the lanes take as long as 6.6 (EPYC) to 7.9 (Xeon) messages with SHA instructions.
constexpr std::int64_t kLeastLanes = 8;

}  // namespace

Sha256::Sha256() : context_(new SHA256_CTX, [](SHA256_CTX* context) { delete context; }) {
  SHA256_Init(context_.get());
}

void Sha256::add(std::span<const std::byte> bytes) {
  SHA256_Update(context_.get(), bytes.data(), bytes.size());
}

std::int64_t Sha256::best_together(std::int64_t count) {
  if (!has_sha256_lanes() || count < kLeastLanes) return 1;
  return std::min<std::int64_t>(count, kSha256Lanes);
}

void Sha256::add_each(std::span<const Addition> additions) {
  while (!additions.empty()) {
    const std::span<const Addition> some = additions.first(best_together(std::ssize(additions)));
    some.size() == 1 ? some[0].hash->add(some[0].bytes) : add_in_lanes(some);
    additions = additions.subspan(some.size());
  }
}

// OpenSSL takes each one's bytes up to the end of a block, and those after the blocks that all have.
void Sha256::add_in_lanes(std::span<const Addition> additions) {
  std::array<std::span<const std::byte>, kSha256Lanes> rests;
  std::array<Sha256Lane, kSha256Lanes> lanes{};
  std::size_t blocks = SIZE_MAX;
  for (std::size_t lane = 0; lane < additions.size(); ++lane) {
    const auto [hash, bytes] = additions[lane];
    const std::size_t head =
        std::min(bytes.size(), (kSha256BlockBytes - hash->context_->num) % kSha256BlockBytes);
    hash->add(bytes.first(head));
    rests[lane] = bytes.subspan(head);
    blocks = std::min(blocks, rests[lane].size() / kSha256BlockBytes);
    std::ranges::copy(hash->context_->h, lanes[lane].state.begin());
    lanes[lane].blocks = rests[lane].data();
  }
  std::fill(lanes.begin() + std::ssize(additions), lanes.end(), lanes[0]);
  compress_sha256_lanes(lanes, blocks);
  for (std::size_t lane = 0; lane < additions.size(); ++lane) {
    SHA256_CTX& context = *additions[lane].hash->context_;
    std::ranges::copy(lanes[lane].state, context.h);
    const std::uint64_t bits =
        (std::uint64_t{context.Nh} << 32 | context.Nl) + 8 * kSha256BlockBytes * blocks;
    context.Nh = static_cast<std::uint32_t>(bits >> 32);
    context.Nl = static_cast<std::uint32_t>(bits);
    additions[lane].hash->add(rests[lane].subspan(kSha256BlockBytes * blocks));
  }
}

std::string Sha256::digest() const {
  SHA256_CTX copy = *context_;
  std::array<unsigned char, SHA256_DIGEST_LENGTH> bytes{};
  SHA256_Final(bytes.data(), &copy);
  std::string text;
  for (const unsigned char byte : bytes) text += fmt::format("{:02x}", byte);
  return text;
}

}  // namespace samebits
