// Reads a column of ids, or of lists of ids, through Arrow's C data interface.
#pragma once

#include <algorithm>
#include <deque>
#include <stdexcept>
#include <string>

#include "host/id_map.h"

namespace jtbe::host {

// These three structs have the layouts that the interface fixes.
struct ArrowSchema {
  const char *format, *name, *metadata;
  int64_t flags, n_children;
  ArrowSchema** children;
  ArrowSchema* dictionary;
  void (*release)(ArrowSchema*);
  void* private_data;
};

struct ArrowArray {
  int64_t length, null_count, offset, n_buffers, n_children;
  const void** buffers;
  ArrowArray** children;
  ArrowArray* dictionary;
  void (*release)(ArrowArray*);
  void* private_data;
};

struct ArrowStream {
  int (*get_schema)(ArrowStream*, ArrowSchema*);
  int (*get_next)(ArrowStream*, ArrowArray*);
  const char* (*get_last_error)(ArrowStream*);
  void (*release)(ArrowStream*);
  void* private_data;
};

// A schema or an array, which is given back to its producer at the end.
template <class T>
struct Owned : T {
  Owned() : T{} {}
  Owned(const Owned&) = delete;
  ~Owned() {
    if (this->release) this->release(this);
  }
};

// Consecutive items of an array.
struct Items {
  int64_t begin;
  int64_t end;

  int64_t size() const { return end - begin; }
};

// One array with its type.
class TypedArray {
 public:
  TypedArray(const ArrowSchema& schema, const ArrowArray& array)
      : schema_(schema), array_(array), format_(schema.format) {}

  static bool IsList(const ArrowSchema& schema) {
    const std::string_view format = schema.format;
    return format == "+l" || format == "+L" || format.starts_with("+w:");
  }

  // Returns whether WithIds reads this type.
  static bool HoldsIds(const ArrowSchema& schema) {
    const std::string_view format = schema.format;
    if (schema.dictionary) return !schema.dictionary->dictionary && HoldsIds(*schema.dictionary);
    if (format.size() == 1) return std::string_view("ncCsSiIlLuUzZ").find(format[0]) != format.npos;
    return format == "vu" || format == "vz" || format.starts_with("w:");
  }

  int64_t length() const { return array_.length; }
  TypedArray ListItems() const { return {*schema_.children[0], *array_.children[0]}; }

  // Calls f(the items of a list) for each list. A null one is empty.
  template <class F>
  void ForLists(F f) const {
    const int64_t width = format_[1] == 'w' ? std::stoll(std::string(format_.substr(3))) : 0;
    for (int64_t i = array_.offset; i < array_.offset + array_.length; ++i) {
      Items items{i * width, (i + 1) * width};
      if (format_[1] == 'l') items = Between<int32_t>(i);
      if (format_[1] == 'L') items = Between<int64_t>(i);
      if (IsNull(i)) items = {0, 0};
      RequireValid(items.begin >= 0 && items.size() >= 0 &&
                   items.end <= array_.children[0]->length);
      f(items);
    }
  }

  // Calls f(id_at) once, with a function that returns what `map` makes of the item at an index.
  template <class F>
  void WithIds(const IdMap& map, F f) const {
    if (!schema_.dictionary) return WithPlainIds(map, f);
    const TypedArray values(*schema_.dictionary, *array_.dictionary);
    values.WithPlainIds(map, [&](auto value_at) {
      f([&](int64_t i) {
        if (IsNull(array_.offset + i)) return IdMap::kNull;
        const uint64_t index = Integer(array_.offset + i);
        RequireValid(index < static_cast<uint64_t>(values.length()));
        return value_at(static_cast<int64_t>(index));
      });
    });
  }

 private:
  static void RequireValid(bool condition) {
    if (!condition) throw std::invalid_argument("an Arrow column's offsets or indices are damaged");
  }

  // From here on, indices include the array's offset.
  bool IsNull(int64_t i) const {
    return array_.null_count != 0 && array_.buffers[0] && (At<uint8_t>(0, i / 8) >> i % 8 & 1) == 0;
  }

  // The interface only recommends that buffers be aligned.
  template <class T>
  T At(int64_t buffer, int64_t i) const {
    T value;
    std::memcpy(&value, Bytes(buffer) + i * sizeof(T), sizeof(T));
    return value;
  }

  const char* Bytes(int64_t buffer) const {
    return static_cast<const char*>(array_.buffers[buffer]);
  }

  template <class Offset>
  Items Between(int64_t i) const {
    return {At<Offset>(1, i), At<Offset>(1, i + 1)};
  }

  // Returns an integer of any width modulo 2^64.
  uint64_t Integer(int64_t i) const {
    switch (format_[0]) {
      case 'c':
        return At<int8_t>(1, i);
      case 'C':
        return At<uint8_t>(1, i);
      case 's':
        return At<int16_t>(1, i);
      case 'S':
        return At<uint16_t>(1, i);
      case 'i':
        return At<int32_t>(1, i);
      case 'I':
        return At<uint32_t>(1, i);
      default:
        return At<uint64_t>(1, i);
    }
  }

  template <class Offset>
  std::string_view Text(int64_t i) const {
    const Items bytes = Between<Offset>(i);
    RequireValid(bytes.begin >= 0 && bytes.size() >= 0);
    return {Bytes(2) + bytes.begin, static_cast<size_t>(bytes.size())};
  }

  // A view is four words: a size, and then either the text itself, or its start, buffer and offset.
  std::string_view ViewedText(int64_t i) const {
    constexpr uint32_t kMostInline = 12;
    const auto word = [&](int64_t which) { return At<uint32_t>(1, 4 * i + which); };
    if (word(0) <= kMostInline) return {Bytes(1) + 16 * i + 4, word(0)};
    // The last buffer has the sizes of those that hold text.
    const int64_t sizes = array_.n_buffers - 1;
    RequireValid(2 + int64_t{word(2)} < sizes &&
                 int64_t{word(3)} + word(0) <= At<int64_t>(sizes, word(2)));
    return {Bytes(2 + int64_t{word(2)}) + word(3), word(0)};
  }

  template <class F>
  void WithPlainIds(const IdMap& map, F f) const {
    const auto with = [&](auto item_at) {
      f([&](int64_t i) {
        return IsNull(array_.offset + i) ? IdMap::kNull : map.Of(item_at(array_.offset + i));
      });
    };
    const size_t width = format_[0] == 'w' ? std::stoull(std::string(format_.substr(2))) : 0;
    switch (format_[0]) {
      case 'n':
        return f([](int64_t) { return IdMap::kNull; });
      case 'u':
      case 'z':
        return with([&](int64_t i) { return Text<int32_t>(i); });
      case 'U':
      case 'Z':
        return with([&](int64_t i) { return Text<int64_t>(i); });
      case 'v':
        return with([&](int64_t i) { return ViewedText(i); });
      case 'w':
        return with([&](int64_t i) { return std::string_view(Bytes(1) + i * width, width); });
      default:
        return with([&](int64_t i) { return Integer(i); });
    }
  }

  const ArrowSchema& schema_;
  const ArrowArray& array_;
  const std::string_view format_;
};

// How to cut bags that are too long.
struct Cut {
  int64_t max_length;
  bool keeps_last;

  Items operator()(Items bag) const {
    const int64_t length = std::min(bag.size(), max_length);
    return keeps_last ? Items{bag.end - length, bag.end} : Items{bag.begin, bag.begin + length};
  }
};

// A column's chunks. Each example is a bag: its list, or its one id unless that is padding.
class ArrowColumn {
 public:
  // Takes all that a stream has.
  explicit ArrowColumn(ArrowStream& stream) {
    const auto check = [&](int status) {
      if (status == 0) return;
      const char* error = stream.get_last_error(&stream);
      throw std::invalid_argument(error ? error : "an Arrow column could not be read");
    };
    check(stream.get_schema(&stream, &schema_));
    while (true) {
      check(stream.get_next(&stream, &chunks_.emplace_back()));
      if (!chunks_.back().release) break;
    }
    chunks_.pop_back();
  }

  // Takes an array and its schema.
  ArrowColumn(ArrowSchema& schema, ArrowArray& array) {
    static_cast<ArrowSchema&>(schema_) = schema;
    static_cast<ArrowArray&>(chunks_.emplace_back()) = array;
    schema.release = nullptr;
    array.release = nullptr;
  }

  bool has_lists() const { return TypedArray::IsList(schema_); }

  // Returns whether it can be read here. An extension type's values may mean anything.
  bool HoldsIds() const {
    const ArrowSchema* items = has_lists() ? schema_.children[0] : &schema_;
    return !IsExtension(schema_) && !IsExtension(*items) && TypedArray::HoldsIds(*items);
  }

  int64_t examples() const {
    int64_t total = 0;
    for (const ArrowArray& chunk : chunks_) total += chunk.length;
    return total;
  }

  // Returns a bound on the ids that Read writes.
  int64_t MostIds(Cut cut) const {
    if (!has_lists()) return examples();
    int64_t total = 0;
    for (const ArrowArray& chunk : chunks_) {
      TypedArray(schema_, chunk).ForLists([&](Items bag) { total += cut(bag).size(); });
    }
    return total;
  }

  // Writes the ids of the cut bags, and each bag's length before the cut. Returns the ids' count.
  // With everything inlined and no aliases, its loops keep the column's fields in registers.
  __attribute__((flatten)) int64_t Read(const IdMap& map, Cut cut, int64_t* __restrict ids,
                                        int64_t* __restrict lengths) const {
    int64_t count = 0;
    for (const ArrowArray& chunk : chunks_) {
      const TypedArray array(schema_, chunk);
      if (has_lists()) {
        array.ListItems().WithIds(map, [&](auto id_at) {
          array.ForLists([&](Items bag) {
            *lengths++ = bag.size();
            const Items kept = cut(bag);
            for (int64_t i = kept.begin; i < kept.end; ++i) ids[count++] = id_at(i);
          });
        });
        continue;
      }
      // Padding is dropped in a second pass, so that no hash has to wait for the one before it.
      int64_t* const mapped = ids + count;
      array.WithIds(map, [&](auto id_at) {
        for (int64_t i = 0; i < array.length(); ++i) mapped[i] = id_at(i);
      });
      for (int64_t i = 0; i < array.length(); ++i) {
        const int64_t id = mapped[i];
        ids[count] = id;
        *lengths = id != IdMap::kNull ? 1 : 0;
        count += std::min(*lengths++, cut.max_length);
      }
    }
    return count;
  }

 private:
  // Metadata is a count of pairs, and then each key and value after its int32 size.
  static bool IsExtension(const ArrowSchema& schema) {
    const char* rest = schema.metadata;
    if (!rest) return false;
    const auto number = [&] {
      int32_t value;
      std::memcpy(&value, rest, sizeof value);
      rest += sizeof value;
      return value;
    };
    for (int32_t i = 0, texts = 2 * number(); i < texts; ++i) {
      const int32_t size = number();
      if (i % 2 == 0 && std::string_view(rest, size) == "ARROW:extension:name") return true;
      rest += size;
    }
    return false;
  }

  Owned<ArrowSchema> schema_;
  std::deque<Owned<ArrowArray>> chunks_;
};

}  // namespace jtbe::host
