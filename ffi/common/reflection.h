// Macros that make the names of enum values and struct fields known to Python.
//
// C++ is the only source of the layouts that Python and the kernels share. cpu/abi.h collects these
// names, and jtbe/_src/base/abi.py turns them into NumPy dtypes and look-up tables.
#pragma once

#include <cstdint>

// Declares an enum whose values count from zero. Python knows kTwoWords as "two_words".
#define JTBE_ENUM(Name, ...)                 \
  enum class Name : int32_t { __VA_ARGS__ }; \
  constexpr const char* ValueNames(Name) { return #__VA_ARGS__; }

// Lists a struct's fields, inside that struct. cpu/abi.h does not compile if one is left out.
#define JTBE_FIELDS(...)                  \
  template <class Visitor>                \
  void VisitFields(Visitor visit) const { \
    visit(#__VA_ARGS__, __VA_ARGS__);     \
  }
