// Which variant won at each swept shape and row count. docs/dispatch.md describes the file.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "core/tuning_key.hpp"
#include "samebits/hardware.hpp"

namespace samebits {

class TuningTable {
 public:
  // Whether a variant of this name exists, and can take the call.
  using Usable = std::function<bool(std::string_view variant)>;

  explicit TuningTable(std::string card) : card_(std::move(card)) {}

  // Throws InvalidArgument, naming `source` and the line.
  static TuningTable parse(std::string_view text, std::string_view source);
  [[nodiscard]] std::string text() const;

  [[nodiscard]] const std::string& card() const { return card_; }
  [[nodiscard]] bool has_shape(const TuningKey& key) const { return entries_of(key) != nullptr; }

  // Adds the entry for this shape and row count, or replaces it. Returns whether it is new.
  bool set(const TuningKey& key, std::string_view variant);
  // Takes from `other` the shapes that this table lacks.
  void fill_from(const TuningTable& other);

  // The variant of the entry that covers `key`. Empty if there is none, or if it is not usable.
  [[nodiscard]] std::string_view find(const TuningKey& key, const Usable& usable) const;
  // The usable variant of the shape whose sizes are nearest in ratio. A shape's last entry here also covers
  // all larger row counts.
  [[nodiscard]] std::string_view find_nearest(const TuningKey& key, const Usable& usable) const;

 private:
  using Shape = std::vector<std::pair<std::string, std::int64_t>>;
  using Entries = std::map<std::int64_t, std::string>;  // By the last row count that each covers.

  // Lets a key be looked up without making a Shape of it.
  struct ShapeOrder {
    using is_transparent = void;
    template <class Left, class Right>
    bool operator()(const Left& left, const Right& right) const;
  };

  [[nodiscard]] const Entries* entries_of(const TuningKey& key) const;

  std::string card_;
  std::map<std::string, std::map<Shape, Entries, ShapeOrder>, std::less<>> ops_;
};

// The table in use. It is never changed or freed, so it may be read without a lock.
const TuningTable& active_tuning_table(KernelSet set);

}  // namespace samebits
