cmake_minimum_required(VERSION 3.26)
project(jtbe LANGUAGES CXX)

option(JTBE_WERROR "Treat compiler warnings as errors" OFF)
set(JTBE_CPU_LIBRARY "" CACHE FILEPATH
    "The libjtbe_cpu.a of another build of these same sources, to link instead of compiling it")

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

# The handlers and the kernels do not depend on Python, so one build can serve several versions.
if(JTBE_CPU_LIBRARY)
  add_library(jtbe_cpu STATIC IMPORTED)
  set_target_properties(jtbe_cpu PROPERTIES IMPORTED_LOCATION "${JTBE_CPU_LIBRARY}")
else()
  include(cmake/Cpu.cmake)
endif()

nanobind_add_module(_cpu STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS NB_DOMAIN jtbe
                    ffi/cpu/module.cc ffi/host/bindings.cc)
target_link_libraries(_cpu PRIVATE jtbe_common jtbe_cpu)
install(TARGETS _cpu LIBRARY DESTINATION jtbe)

include(cmake/Cuda.cmake)
