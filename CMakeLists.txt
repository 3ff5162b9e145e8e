cmake_minimum_required(VERSION 3.26)
project(jtbe LANGUAGES CXX)

option(JTBE_WERROR "Treat compiler warnings as errors" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module
             OPTIONAL_COMPONENTS Development.SABIModule)
find_package(nanobind CONFIG REQUIRED)
if(NOT JAXLIB_DIR)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import importlib.util as u; print(u.find_spec('jaxlib').submodule_search_locations[0])"
    OUTPUT_VARIABLE JAXLIB_DIR OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
endif()

add_library(jtbe_common INTERFACE)
target_include_directories(jtbe_common INTERFACE ffi)
target_include_directories(jtbe_common SYSTEM INTERFACE "${JAXLIB_DIR}/include")
target_compile_options(jtbe_common INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-fno-math-errno>"
  "$<$<AND:$<COMPILE_LANGUAGE:CXX>,$<BOOL:${JTBE_WERROR}>>:-Werror>")

nanobind_add_module(_cpu STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS NB_DOMAIN jtbe
  ffi/cpu/module.cc ffi/cpu/handlers.cc ffi/cpu/plan.cc ffi/cpu/read.cc ffi/cpu/update.cc)
target_link_libraries(_cpu PRIVATE jtbe_common)
install(TARGETS _cpu LIBRARY DESTINATION jtbe)

function(add_cpu_kernels isa)
  add_library(kernels_${isa} OBJECT ffi/cpu/read_kernels.cc ffi/cpu/step_kernels.cc)
  target_compile_definitions(kernels_${isa} PRIVATE JTBE_ISA=${isa})
  target_compile_options(kernels_${isa} PRIVATE ${ARGN})
  target_link_libraries(kernels_${isa} PRIVATE jtbe_common)
  target_link_libraries(_cpu PRIVATE kernels_${isa})
endfunction()

add_cpu_kernels(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64" AND NOT CMAKE_OSX_ARCHITECTURES MATCHES "arm64")
  add_cpu_kernels(avx2 -mavx2 -mfma -mf16c)
  add_cpu_kernels(avx512 -mavx512f -mfma -mf16c)
  target_compile_definitions(_cpu PRIVATE JTBE_HAS_AVX)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64" AND NOT CMAKE_OSX_ARCHITECTURES MATCHES "x86")
  add_cpu_kernels(neon -DJTBE_NEON)
  target_compile_definitions(_cpu PRIVATE JTBE_HAS_NEON)
endif()

include(cmake/Cuda.cmake)
