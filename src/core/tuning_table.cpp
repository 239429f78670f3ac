#include "core/tuning_table.hpp"

#include <algorithm>
#include <charconv>
#include <iterator>
#include <limits>

#include "core/refuse.hpp"
#include "core/text_file.hpp"

namespace samebits {
namespace {

constexpr std::string_view kFormat = "samebits-tuning";
constexpr std::int64_t kVersion = 1;
constexpr std::string_view kBlanks = " \t";

using Words = std::vector<std::string_view>;

Words words_of(std::string_view line) {
  Words words;
  for (std::size_t first = line.find_first_not_of(kBlanks); first != std::string_view::npos;) {
    const std::size_t end = line.find_first_of(kBlanks, first);
    words.push_back(line.substr(first, end - first));
    first = line.find_first_not_of(kBlanks, end);
  }
  return words;
}

void refuse_control_characters(std::string_view line) {
  const auto is_control = [](unsigned char letter) { return letter < ' ' && letter != '\t'; };
  if (std::ranges::any_of(line, is_control))
    refuse("it has a control character; save the file as UTF-8 text");
}

std::int64_t parse_number(std::string_view word) {
  std::int64_t value = 0;
  const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), value);
  if (error != std::errc{} || end != word.data() + word.size() || value < 0)
    refuse("'{:.40}' is not a whole number from 0 to 2^63 - 1", word);
  return value;
}

void parse_version(const Words& words) {
  if (words.size() != 2 || words[0] != kFormat)
    refuse("this is not a tuning table, which starts with '{} {}'", kFormat, kVersion);
  if (const std::int64_t version = parse_number(words[1]); version != kVersion)
    refuse("the table has version {}, and this release reads version {}", version, kVersion);
}

std::string parse_card(const Words& words) {
  if (words.size() < 2 || words[0] != "card") refuse("expected 'card NAME'");
  return {words[1].begin(), words.back().end()};
}

TuningKey::Size parse_size(std::string_view word) {
  const std::size_t equals = word.find('=');
  if (equals == 0 || equals == std::string_view::npos) refuse("expected NAME=NUMBER, not '{:.40}'", word);
  return {word.substr(0, equals), parse_number(word.substr(equals + 1))};
}

TuningKey parse_key(const Words& words) {
  if (words.size() < 3 || !words[words.size() - 2].starts_with("rows=") ||
      words.front().find('=') != std::string_view::npos || words.back().find('=') != std::string_view::npos)
    refuse("expected 'OP NAME=NUMBER ... rows=NUMBER VARIANT'");
  TuningKey key{.op = words[0], .rows = parse_size(words[words.size() - 2]).value};
  if (key.rows == 0) refuse("rows must be at least 1");
  const std::size_t count = words.size() - 3;
  if (count > key.sizes.size()) refuse("a shape has at most {} sizes, not {}", key.sizes.size(), count);
  for (std::size_t i = 0; i < count; ++i) key.sizes[i] = parse_size(words[i + 1]);
  return key;
}

}  // namespace

template <class Left, class Right>
bool TuningTable::ShapeOrder::operator()(const Left& left, const Right& right) const {
  const auto before = [](const auto& one, const auto& other) {
    const auto& [name, value] = one;
    const auto& [other_name, other_value] = other;
    return value != other_value ? value < other_value : name < other_name;
  };
  return std::lexicographical_compare(left.begin(), left.end(), right.begin(), right.end(), before);
}

TuningTable TuningTable::parse(std::string_view text, std::string_view source) {
  TuningTable table("");
  bool has_version = false;
  int number = 0;
  for (const std::string_view line : lines_of(text)) {
    ++number;
    const Words words = words_of(line);
    if (words.empty() || words[0].starts_with('#')) continue;
    try {
      refuse_control_characters(line);
      if (!has_version) {
        parse_version(words);
        has_version = true;
      } else if (table.card_.empty()) {
        table.card_ = parse_card(words);
      } else if (!table.set(parse_key(words), words.back())) {
        refuse("an earlier line has the same op, shape and rows");
      }
    } catch (const InvalidArgument& error) {
      refuse("{}, line {}: {}", source, number, error.what());
    }
  }
  if (table.card_.empty()) {
    refuse("{}, line {}: the file ends before its '{}' line", source, number + 1,
           has_version ? "card" : kFormat);
  }
  return table;
}

std::string TuningTable::text() const {
  std::string text = fmt::format("{} {}\ncard {}\n", kFormat, kVersion, card_);
  for (const auto& [op, shapes] : ops_) {
    text += '\n';
    for (const auto& [shape, entries] : shapes) {
      std::string start = op;
      for (const auto& [name, value] : shape) start += fmt::format(" {}={}", name, value);
      for (const auto& [rows, variant] : entries)
        text += fmt::format("{} rows={} {}\n", start, rows, variant);
    }
  }
  return text;
}

bool TuningTable::set(const TuningKey& key, std::string_view variant) {
  Shape shape;
  for (const auto& [name, value] : key.shape()) shape.emplace_back(name, value);
  return ops_[std::string(key.op)][shape].insert_or_assign(key.rows, std::string(variant)).second;
}

void TuningTable::fill_from(const TuningTable& other) {
  for (const auto& [op, shapes] : other.ops_) ops_[op].insert(shapes.begin(), shapes.end());
}

const TuningTable::Entries* TuningTable::entries_of(const TuningKey& key) const {
  const auto op = ops_.find(key.op);
  if (op == ops_.end()) return nullptr;
  const auto shape = op->second.find(key.shape());
  return shape == op->second.end() ? nullptr : &shape->second;
}

std::string_view TuningTable::find(const TuningKey& key, const Usable& usable) const {
  const Entries* entries = entries_of(key);
  if (entries == nullptr) return {};
  const auto entry = entries->lower_bound(key.rows);
  if (entry == entries->end() || !usable(entry->second)) return {};
  return entry->second;
}

std::string_view TuningTable::find_nearest(const TuningKey& key, const Usable& usable) const {
  const auto op = ops_.find(key.op);
  if (op == ops_.end()) return {};
  const auto wanted = key.shape();
  std::string_view nearest;
  double least = std::numeric_limits<double>::infinity();
  for (const auto& [shape, entries] : op->second) {
    if (!std::ranges::equal(shape, wanted, {}, &Shape::value_type::first, &TuningKey::Size::name)) continue;
    double distance = 1;
    for (std::size_t i = 0; i < shape.size(); ++i) {
      const auto [low, high] = std::minmax(shape[i].second, wanted[i].value);
      distance *= (static_cast<double>(high) + 1) / (static_cast<double>(low) + 1);
    }
    const std::string& variant = entries.lower_bound(std::min(key.rows, entries.rbegin()->first))->second;
    if (distance >= least || !usable(variant)) continue;
    least = distance;
    nearest = variant;
  }
  return nearest;
}

}  // namespace samebits
