#include "checkpoint/header_entries.hpp"

#include <limits>

#include "checkpoint/json.hpp"
#include "core/refuse.hpp"

namespace samebits {
namespace {

constexpr std::size_t kMaxValues = 3'000'000;  // A tensor has about eight.

// Takes the events of Json::sax_parse().
class EntryReader {
 public:
  EntryReader(const std::string& source, const std::function<void(const HeaderEntry&)>& visit)
      : source_(source), visit_(visit) {}

  bool key(const std::string& key) {
    if (depth_ == kInHeader) entry_ = {key, {}, {}, {}};
    if (depth_ == kInEntry) field_ = key;
    return true;
  }

  bool start_object(std::size_t /*size*/) {
    if (depth_ > kInHeader) ignore_value();
    ++depth_;
    return true;
  }

  bool start_array(std::size_t /*size*/) {
    if (depth_ != kInHeader) ignore_value();
    if (HeaderEntry::Sizes* sizes = named_sizes(); sizes != nullptr && depth_ == kInEntry) sizes->emplace();
    ++depth_;
    return true;
  }

  bool end_object() {
    if (--depth_ == kInHeader) finish_entry();
    return true;
  }
  bool end_array() { return end_object(); }

  bool string(const std::string& text) {
    ignore_value();
    if (depth_ == kInEntry && field_ == "dtype") entry_.dtype = text;
    return true;
  }

  bool number_unsigned(std::uint64_t value) {
    HeaderEntry::Sizes* sizes = named_sizes();
    if (depth_ != kInField || sizes == nullptr || !sizes->has_value() ||
        value > std::numeric_limits<std::int64_t>::max())
      return ignore_value();
    (*sizes)->push_back(static_cast<std::int64_t>(value));
    return true;
  }

  bool null() { return ignore_value(); }
  bool boolean(bool /*value*/) { return ignore_value(); }
  bool number_integer(std::int64_t /*value*/) { return ignore_value(); }
  bool number_float(double /*value*/, const std::string& /*text*/) { return ignore_value(); }
  bool binary(const Json::binary_t& /*bytes*/) { return ignore_value(); }

  [[noreturn]] bool parse_error(std::size_t /*byte*/, const std::string& /*token*/,
                                const Json::exception& error) const {
    refuse_json(error, source_);
  }

 private:
  static constexpr int kInHeader = 1;
  static constexpr int kInEntry = 2;
  static constexpr int kInField = 3;

  HeaderEntry::Sizes* named_sizes() {
    if (field_ == std::string_view("shape")) return &entry_.shape;
    return field_ == std::string_view("data_offsets") ? &entry_.data_offsets : nullptr;
  }

  // It empties the field that it stands in.
  bool ignore_value() {
    if (depth_ < kInHeader) refuse("{} must hold a JSON object", source_);
    if (depth_ == kInHeader) finish_entry();
    if (HeaderEntry::Sizes* sizes = named_sizes()) sizes->reset();
    if (field_ == std::string_view("dtype")) entry_.dtype.reset();
    return true;
  }

  void finish_entry() {
    field_.clear();
    if (entry_.name != "__metadata__") visit_(entry_);
  }

  const std::string& source_;
  const std::function<void(const HeaderEntry&)>& visit_;
  int depth_ = 0;
  HeaderEntry entry_;
  std::string field_;
};

}  // namespace

void for_each_header_entry(std::span<const std::byte> header, const std::string& source,
                           const std::function<void(const HeaderEntry&)>& visit) {
  EntryReader reader(source, visit);
  Json::sax_parse(check_outline(header, kMaxValues, source), &reader);
}

}  // namespace samebits
