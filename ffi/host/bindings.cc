#include "host/bindings.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include <memory>
#include <optional>
#include <vector>

#include "host/arrow_column.h"

namespace jtbe::host {
namespace {

namespace nb = nanobind;

template <class T, int kAxes = 1>
using Array = nb::ndarray<nb::numpy, T, nb::ndim<kAxes>, nb::c_contig, nb::device::cpu>;

// Memory that Python will own.
class Integers {
 public:
  explicit Integers(int64_t size) : data_(new int64_t[size]) {}

  int64_t* data() const { return data_.get(); }

  // Returns the first `size` as a NumPy array.
  nb::object Release(size_t size) {
    const nb::capsule owner(data(),
                            [](void* data) noexcept { delete[] static_cast<int64_t*>(data); });
    return nb::cast(Array<int64_t>(data_.release(), {size}, owner));
  }

 private:
  std::unique_ptr<int64_t[]> data_;
};

nb::object MapIntegers(Array<const uint64_t> integers, uint32_t rows, uint64_t seed,
                       bool keeps_padding) {
  Integers ids(integers.size());
  {
    const nb::gil_scoped_release unlocked;
    const IdMap map(rows, seed, keeps_padding);
    std::transform(integers.data(), integers.data() + integers.size(), ids.data(),
                   [&](uint64_t integer) { return map.Of(integer); });
  }
  return ids.Release(integers.size());
}

// It takes a tuple, since no other thread can then free a text while it is being hashed.
nb::object MapTexts(nb::tuple texts, uint32_t rows, uint64_t seed) {
  std::vector<std::string_view> views;
  views.reserve(texts.size());
  for (nb::handle text : texts) {
    Py_ssize_t size = 0;
    char* bytes = nullptr;
    const char* data = nullptr;
    if (PyUnicode_Check(text.ptr())) {
      data = PyUnicode_AsUTF8AndSize(text.ptr(), &size);
    } else if (PyBytes_AsStringAndSize(text.ptr(), &bytes, &size) == 0) {
      data = bytes;
    }
    if (!data) throw nb::python_error();
    views.emplace_back(data, size);
  }
  Integers ids(views.size());
  {
    const nb::gil_scoped_release unlocked;
    const IdMap map(rows, seed);
    std::transform(views.begin(), views.end(), ids.data(),
                   [&](std::string_view text) { return map.Of(text); });
  }
  return ids.Release(views.size());
}

template <class T>
T& FromCapsule(nb::handle capsule, const char* name) {
  auto* value = static_cast<T*>(PyCapsule_GetPointer(capsule.ptr(), name));
  if (!value) throw nb::python_error();
  if (!value->release) throw std::invalid_argument("an Arrow column has already been read");
  return *value;
}

ArrowColumn Import(nb::handle column) {
  if (nb::hasattr(column, "__arrow_c_stream__")) {
    const nb::object capsule = column.attr("__arrow_c_stream__")();
    return ArrowColumn(FromCapsule<ArrowStream>(capsule, "arrow_array_stream"));
  }
  const nb::object capsules = column.attr("__arrow_c_array__")();
  return ArrowColumn(FromCapsule<ArrowSchema>(nb::object(capsules[0]), "arrow_schema"),
                     FromCapsule<ArrowArray>(nb::object(capsules[1]), "arrow_array"));
}

// Returns the ids of a column's cut bags, the bags' lengths before the cut, and whether they were
// lists. Returns None for a type that it does not read.
nb::object MapArrow(nb::handle exporter, uint32_t rows, uint64_t seed, bool keeps_padding,
                    std::optional<int64_t> max_length, bool keeps_last) {
  const ArrowColumn column = Import(exporter);
  if (!column.HoldsIds()) return nb::none();
  const Cut cut{std::max<int64_t>(max_length.value_or(INT64_MAX), 0), keeps_last};
  Integers lengths(column.examples());
  std::optional<Integers> ids;
  int64_t count = 0;
  {
    const nb::gil_scoped_release unlocked;
    ids.emplace(column.MostIds(cut));
    count = column.Read(IdMap(rows, seed, keeps_padding), cut, ids->data(), lengths.data());
  }
  return nb::make_tuple(ids->Release(count), lengths.Release(column.examples()),
                        column.has_lists());
}

void Require(bool condition) {
  if (!condition) throw std::invalid_argument("jtbe: bags do not fit the arrays that they go into");
}

// Returns the ids of each feature in each shard, flat [features, shards], given its bags' lengths.
nb::object CountIds(const std::vector<Array<const int64_t>>& lengths, size_t shards) {
  Require(shards > 0);
  Integers counts(lengths.size() * shards);
  int64_t* count = counts.data();
  for (const Array<const int64_t>& feature : lengths) {
    const size_t bags = feature.size() / shards;
    for (size_t shard = 0; shard < shards; ++shard, ++count) {
      *count = 0;
      for (size_t bag = 0; bag < bags; ++bag) *count += feature.data()[shard * bags + bag];
    }
  }
  return counts.Release(lengths.size() * shards);
}

// Lays bags out by shard, then feature, then example, in arrays [shards, ...] that it fills. `low`
// takes each id's low word, and `high`, if there is one, its high word.
void Pack(const std::vector<Array<const int64_t>>& ids,
          const std::vector<Array<const int64_t>>& lengths,
          const std::vector<std::optional<Array<const float>>>& weights, Array<int32_t, 2> offsets,
          Array<uint32_t, 2> low, std::optional<Array<uint32_t, 2>> high,
          std::optional<Array<float, 2>> packed_weights) {
  const size_t shards = low.shape(0), capacity = low.shape(1);
  size_t all_bags = 0;
  for (const auto& feature : lengths) all_bags += feature.size();
  Require(ids.size() == lengths.size() && weights.size() == ids.size() &&
          offsets.shape(0) == shards && offsets.size() == all_bags + shards &&
          (!high || high->size() == low.size()) &&
          (!packed_weights || packed_weights->size() == low.size()));

  const nb::gil_scoped_release unlocked;
  std::vector<size_t> taken(ids.size());
  int32_t* offset = offsets.data();
  for (size_t shard = 0; shard < shards; ++shard) {
    const size_t start = shard * capacity;
    size_t end = 0;
    *offset++ = 0;
    for (size_t f = 0; f < ids.size(); ++f) {
      const size_t bags = lengths[f].size() / shards, begin = end;
      for (size_t bag = shard * bags; bag < (shard + 1) * bags; ++bag) {
        end += lengths[f].data()[bag];
        *offset++ = static_cast<int32_t>(end);
      }
      const size_t count = end - begin, first = taken[f];
      Require(begin <= end && end <= capacity && first + count <= ids[f].size() &&
              (!weights[f] || weights[f]->size() == ids[f].size()));
      taken[f] += count;

      const int64_t* from = ids[f].data() + first;
      std::transform(from, from + count, low.data() + start + begin,
                     [](int64_t id) { return static_cast<uint32_t>(id); });
      if (high) {
        std::transform(from, from + count, high->data() + start + begin,
                       [](int64_t id) { return static_cast<uint32_t>(id >> 32); });
      }
      if (!packed_weights) continue;
      float* to = packed_weights->data() + start + begin;
      weights[f] ? std::copy_n(weights[f]->data() + first, count, to)
                 : std::fill_n(to, count, 1.0f);
    }
    std::fill_n(low.data() + start + end, capacity - end, UINT32_MAX);
    if (high) std::fill_n(high->data() + start + end, capacity - end, UINT32_MAX);
    if (packed_weights) std::fill_n(packed_weights->data() + start + end, capacity - end, 0.0f);
  }
}

// Mixes the bytes of each row of one more array into that row's hash. It is a stored format.
void HashRows(Array<const uint8_t, 2> rows, Array<uint64_t> hashes) {
  if (rows.shape(0) != hashes.size()) throw std::invalid_argument("jtbe: each row needs a hash");
  const nb::gil_scoped_release unlocked;
  const Xxh3 xxh3(0);
  const size_t width = rows.shape(1);
  for (size_t i = 0; i < hashes.size(); ++i) {
    uint64_t& hash = hashes.data()[i];
    hash = hash * 0x9E3779B97F4A7C15 +
           xxh3({reinterpret_cast<const char*>(rows.data()) + i * width, width});
  }
}

}  // namespace

void Bind(nb::module_& module) {
  using nb::arg;
  module.def("map_integers", MapIntegers);
  module.def("map_texts", MapTexts);
  module.def("map_arrow", MapArrow, arg(), arg(), arg(), arg(), arg().none(), arg());
  module.def("count_ids", CountIds);
  // A converted result would be a copy, which the caller never sees.
  module.def("hash_rows", HashRows, arg(), arg().noconvert());
  module.def("pack", Pack, arg(), arg(), arg(), arg().noconvert(), arg().noconvert(),
             arg().noconvert().none(), arg().noconvert().none());
}

}  // namespace jtbe::host
