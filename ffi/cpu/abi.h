// Describes to Python, by name, every enum, struct, constant and rule that it shares with the
// kernels of any backend. jtbe/_src/base/abi.py reads the description.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cctype>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "common/admission.h"
#include "common/blocks.h"
#include "common/column_shard.h"
#include "common/fill.h"
#include "common/index.h"
#include "common/optimizers.h"
#include "common/route.h"

namespace jtbe::python_abi {

namespace nb = nanobind;

// Splits a list that a macro has turned into a string.
inline std::vector<std::string> SplitNames(std::string_view list) {
  std::vector<std::string> names(1);
  for (char c : list) {
    if (c == ',') {
      names.emplace_back();
    } else if (c != ' ') {
      names.back() += c;
    }
  }
  return names;
}

// Turns "kTwoWords" into "two_words".
inline std::string PythonName(std::string_view name) {
  std::string result;
  for (char c : name.substr(1)) {
    if (std::isupper(c) && !result.empty()) result += '_';
    result += static_cast<char>(std::tolower(c));
  }
  return result;
}

template <class Enum>
constexpr int CountValues() {
  int count = 1;
  for (char c : std::string_view(ValueNames(Enum{}))) {
    if (c == ',') ++count;
  }
  return count;
}
static_assert(CountValues<BoundsErrorKind>() == kBoundsErrorKinds);
static_assert(CountValues<CacheCounter>() == kCacheCounters);
static_assert(CountValues<IndexCounter>() == kIndexCounters);

// Returns the names of an enum's values, each at the index that is its value.
template <class Enum>
std::vector<std::string> DescribeEnum() {
  constexpr std::string_view kList = ValueNames(Enum{});
  static_assert(kList.find('=') == kList.npos, "the values must count from zero");
  static_assert(kList.back() != ',', "the list must not end in a comma");
  std::vector<std::string> names = SplitNames(kList);
  for (std::string& name : names) name = PythonName(name);
  return names;
}

// Returns NumPy's spelling of a field's type, such as "f4", or "(2,)u4" for an array.
template <class T>
std::string NumpyType() {
  if constexpr (std::is_array_v<T>) {
    std::string type = "(";
    type += std::to_string(std::extent_v<T>) + ",)" + NumpyType<std::remove_extent_t<T>>();
    return type;
  } else if constexpr (std::is_enum_v<T>) {
    return NumpyType<std::underlying_type_t<T>>();
  } else {
    static_assert(std::is_arithmetic_v<T> && (sizeof(T) == 4 || sizeof(T) == 8),
                  "a field must be a number of 32 or 64 bits");
    const char size = sizeof(T) == 4 ? '4' : '8';
    if (std::is_floating_point_v<T>) return {'f', size};
    return {std::is_signed_v<T> ? 'i' : 'u', size};
  }
}

// Returns a struct's layout as the dict that np.dtype takes.
template <class Struct>
nb::dict DescribeStruct() {
  std::vector<std::string> names, formats;
  std::vector<int64_t> offsets;
  if constexpr (!std::is_empty_v<Struct>) {
    const Struct instance{};
    const auto offset_of = [&](const void* field) {
      return static_cast<const char*>(field) - reinterpret_cast<const char*>(&instance);
    };
    instance.VisitFields([&]<class... Fields>(const char* list, const Fields&... fields) {
      static_assert((sizeof(Fields) + ...) == sizeof(Struct),
                    "JTBE_FIELDS must list every field, and the struct must have no padding");
      names = SplitNames(list);
      formats = {NumpyType<Fields>()...};
      offsets = {offset_of(&fields)...};
    });
  }
  nb::dict layout;
  layout["names"] = names;
  layout["formats"] = formats;
  layout["offsets"] = offsets;
  return layout;
}

template <class Settings>
nb::dict DescribeRule(RuleId id, Slots slots, bool decays) {
  const std::vector<std::string> kind_names = DescribeEnum<Slot>();
  std::vector<std::string> kinds;
  for (Slot kind : slots.kind) {
    if (kind != Slot::kNone) kinds.push_back(kind_names[static_cast<int>(kind)]);
  }
  nb::dict rule;
  rule["id"] = static_cast<int32_t>(id);
  rule["slots"] = kinds;
  rule["settings"] = DescribeStruct<Settings>();
  rule["decays"] = decays;
  return rule;
}

inline nb::dict DescribeRules() {
  nb::dict all;
  all["frozen"] = DescribeRule<rules::NoSettings>(RuleId::kFrozen, {}, false);
  for (int32_t id = 1; id <= kNumRules; ++id) {
    VisitRule(RuleId{id}, [&]<class Rule>(Rule) {
      all[Rule::kName] =
          DescribeRule<typename Rule::Settings>(RuleId{id}, Rule::slots(), kDecays<Rule>);
    });
  }
  return all;
}

inline nb::dict Describe() {
  nb::dict enums;
  enums["Bounds"] = DescribeEnum<Bounds>();
  enums["BoundsErrorKind"] = DescribeEnum<BoundsErrorKind>();
  enums["CacheCounter"] = DescribeEnum<CacheCounter>();
  enums["Format"] = DescribeEnum<Format>();
  enums["IdBatchFlag"] = DescribeEnum<IdBatchFlag>();
  enums["IndexCounter"] = DescribeEnum<IndexCounter>();
  enums["Pooling"] = DescribeEnum<Pooling>();
  enums["RateMode"] = DescribeEnum<RateMode>();

  nb::dict structs;
  structs["BlockCopy"] = DescribeStruct<BlockCopy>();
  structs["CallSizes"] = DescribeStruct<CallSizes>();
  structs["Fill"] = DescribeStruct<Fill>();
  structs["Hyper"] = DescribeStruct<Hyper>();
  structs["Policy"] = DescribeStruct<Policy>();
  structs["RouteSpec"] = DescribeStruct<RouteSpec>();
  structs["Segment"] = DescribeStruct<Segment>();
  structs["StackSpec"] = DescribeStruct<StackSpec>();
  structs["Table"] = DescribeStruct<Table>();
  structs["Window"] = DescribeStruct<Window>();

  nb::dict constants;
  constants["kBufferBytes"] = sizeof(FloatBuffer);
  constants["kCounterDigits"] = kCounterDigits;
  constants["kLargestScaled"] = kLargestScaled;
  constants["kMaxDim"] = kMaxDim;
  constants["kMaxIds"] = kMaxIds;
  constants["kRangeFields"] = kRangeFields;
  constants["kAbsent"] = kAbsent;
  constants["kElsewhere"] = kElsewhere;
  constants["kMaxUses"] = kMaxUses;
  constants["kSetRows"] = kSetRows;
  constants["kSetsPerGroup"] = kSetsPerGroup;
  constants["kWays"] = kWays;

  nb::dict description;
  description["enums"] = enums;
  description["structs"] = structs;
  description["constants"] = constants;
  description["rules"] = DescribeRules();
  return description;
}

}  // namespace jtbe::python_abi
