#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <string>

#include "engine/lockstep.hpp"
#include "layers/decoder.hpp"
#include "samebits/model.hpp"

namespace samebits {

// What copies of a Model share: a decoder, and what is known of its weights as they are updated.
class LoadedModel {
 public:
  // Gives the next part of an update, or nothing after the last.
  using Parts = std::function<std::optional<StoredTensors>()>;

  LoadedModel(ModelConfig config, StoredTensors checkpoint, const LoadOptions& options);
  ~LoadedModel();
  // On all of options.ranks, or on none.
  static std::shared_ptr<LoadedModel> load(const std::filesystem::path& folder, const LoadOptions& options);

  [[nodiscard]] Lockstep& lockstep() const { return *lockstep_; }
  [[nodiscard]] Lockstep::Id id() const { return id_; }
  [[nodiscard]] const Decoder& decoder() const { return decoder_; }
  [[nodiscard]] PlantedFault fault() const { return fault_; }
  // Rises whenever the weights change, which outdates all that was cached.
  [[nodiscard]] std::uint64_t weights_version() const { return weights_version_; }
  // Refuses weights that an update has left half old and half new.
  void require_whole() const;

  // These are as in Model.
  std::string weights_sha256();
  void check_update(const StoredTensors& tensors) const;
  void update(const Parts& next);
  void update(const StoredTensors& tensors);
  void update_from(const std::filesystem::path& folder);

 private:
  [[nodiscard]] Update plan(const StoredTensors& tensors) const;
  [[nodiscard]] bool loads_alike(const StoredTensors& other) const;

  std::shared_ptr<Lockstep> lockstep_;
  Lockstep::Id id_ = -1;
  Decoder decoder_;
  PlantedFault fault_;
  std::uint64_t weights_version_ = 0;
  std::map<const void*, std::string>
      stranded_;  // The weights that an unfinished update wrote, with their names.

  std::mutex hash_mutex_;
  std::uint64_t hashed_version_ = 0;          // Of the weights that the next two are about.
  std::optional<StoredTensors> replacement_;  // Of the decoder's own checkpoint.
  std::string hash_;                          // Empty until it is asked for.
};

}  // namespace samebits
