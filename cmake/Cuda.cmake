# Builds jtbe._cuda if there is an nvcc, or as JTBE_CUDA says.

set(JTBE_CUDA AUTO CACHE STRING "Build the CUDA kernels: AUTO, ON or OFF")
set(JTBE_CUDA_ARCHITECTURES "75-real;80-real;90-real;100;120-real" CACHE STRING
    "Machine code for each, and PTX for those without -real")

if(NOT JTBE_CUDA STREQUAL "AUTO" AND NOT JTBE_CUDA)
  return()
endif()

# NVIDIA's pip packages come first. JAX installs their nvcc too, but not the headers that it needs.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import os, sys; print(';'.join(
    f'{p}/nvidia/cu13/bin' for p in sys.path if os.path.isdir(f'{p}/nvidia/cu13/include/cccl')))"
  OUTPUT_VARIABLE pip_toolkits OUTPUT_STRIP_TRAILING_WHITESPACE)
if(DEFINED ENV{CUDACXX} AND NOT CMAKE_CUDA_COMPILER)
  set(CMAKE_CUDA_COMPILER "$ENV{CUDACXX}")
endif()
find_program(CMAKE_CUDA_COMPILER nvcc HINTS ${pip_toolkits} "$ENV{CUDA_HOME}/bin"
             PATHS /usr/local/cuda/bin)

set(problem "there is no nvcc")
if(CMAKE_CUDA_COMPILER)
  execute_process(COMMAND "${CMAKE_CUDA_COMPILER}" --version OUTPUT_VARIABLE banner)
  string(REGEX MATCH "release ([0-9]+\\.[0-9]+)" _ "${banner}")
  # The first to know sm_100 and sm_120.
  if(CMAKE_MATCH_1 VERSION_GREATER_EQUAL 12.8)
    set(problem "")
  else()
    set(problem "${CMAKE_CUDA_COMPILER} is version '${CMAKE_MATCH_1}', and 12.8 is needed")
  endif()
endif()
if(problem)
  set(advice "Set JTBE_CUDA=pip to build with NVIDIA's pip packages, or CUDACXX to an nvcc.")
  if(JTBE_CUDA STREQUAL "AUTO")
    message(WARNING "jtbe is built for the CPU only: ${problem}. ${advice}")
    return()
  endif()
  message(FATAL_ERROR "jtbe cannot build its CUDA kernels: ${problem}. ${advice}")
endif()

# The nvcc from pip looks for its libraries in lib64, but they are in lib.
cmake_path(SET pip_libraries NORMALIZE "${CMAKE_CUDA_COMPILER}/../../lib")
if(pip_libraries MATCHES "/nvidia/cu13/lib$")
  string(APPEND CMAKE_CUDA_FLAGS " $ENV{CUDAFLAGS} -L${pip_libraries}")
  link_directories("${pip_libraries}")
endif()

set(CMAKE_CUDA_ARCHITECTURES ${JTBE_CUDA_ARCHITECTURES})
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
enable_language(CUDA)

add_library(cuda_kernels OBJECT
  ffi/cuda/general_update.cu ffi/cuda/column_update.cu ffi/cuda/update.cu ffi/cuda/lookup.cu
  ffi/cuda/weight_grad.cu
  ffi/cuda/expand.cu ffi/cuda/prepare.cu ffi/cuda/count.cu ffi/cuda/fill.cu ffi/cuda/move.cu
  ffi/cuda/route.cu ffi/cuda/deduplicate.cu ffi/cuda/blocks.cu ffi/cuda/admit.cu
  ffi/cuda/find.cu ffi/cuda/claim.cu)
target_link_libraries(cuda_kernels PRIVATE jtbe_common)
# nvcc would fuse multiplies and adds differently in each kernel, so that a cache or a neighbouring
# bag could change the last bits of a result. The kernels wait for memory, not for arithmetic.
target_compile_options(cuda_kernels PRIVATE --fmad=false)
# These use nothing newer than sm_75, so one PTX serves every GPU, which halves their build time.
if(JTBE_CUDA_ARCHITECTURES MATCHES "^[0-9]")
  string(REGEX MATCHALL "[0-9]+" targets "${JTBE_CUDA_ARCHITECTURES}")
  list(TRANSFORM targets PREPEND sm_)
  list(JOIN targets "," targets)
  set_target_properties(cuda_kernels PROPERTIES CUDA_ARCHITECTURES OFF)
  target_compile_options(cuda_kernels PRIVATE
    "--generate-code=arch=compute_75,code=[compute_75,${targets}]")
endif()

nanobind_add_module(_cuda STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS NB_DOMAIN jtbe
  ffi/cuda/sort.cu ffi/cuda/module.cc ffi/cuda/handlers.cc ffi/cuda/initialize.cc
  ffi/cuda/mailbox.cc ffi/cuda/tuning.cc)
target_link_libraries(_cuda PRIVATE jtbe_common cuda_kernels)
target_include_directories(_cuda SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
# Keeps this copy of the CUDA runtime apart from JAX's, which may be of another version.
target_link_options(_cuda PRIVATE "LINKER:--exclude-libs,ALL")
install(TARGETS _cuda LIBRARY DESTINATION jtbe)

if(JTBE_WERROR)
  set(strict "$<$<COMPILE_LANGUAGE:CUDA>:-Werror=all-warnings;-Xcompiler=-Wall,-Wextra,-Werror>")
  target_compile_options(_cuda PRIVATE "${strict}")
  # A spill or a local array in a kernel fails the build. CUB's kernels are NVIDIA's to tune.
  target_compile_options(cuda_kernels PRIVATE
    "${strict}" "-Xptxas=-warn-spills,-warn-lmem-usage,-Werror")
endif()
