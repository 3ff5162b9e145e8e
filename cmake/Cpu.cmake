# Builds jtbe_cpu: the CPU's handlers, and a copy of its kernels for each instruction set.

add_library(jtbe_cpu STATIC
  ffi/cpu/handlers.cc ffi/cpu/work_list.cc ffi/cpu/read.cc ffi/cpu/update.cc ffi/cpu/route.cc
  ffi/cpu/deduplicate.cc ffi/cpu/blocks.cc ffi/cpu/move.cc ffi/cpu/admit.cc ffi/cpu/index.cc)
target_link_libraries(jtbe_cpu PRIVATE jtbe_common)
# As nanobind sets them for the module's own source.
target_compile_options(jtbe_cpu PRIVATE -fno-stack-protector -ffunction-sections -fdata-sections)

function(add_cpu_kernels isa)
  add_library(kernels_${isa} OBJECT
    ffi/cpu/read_kernels.cc ffi/cpu/step_kernels.cc ffi/cpu/index_kernels.cc)
  target_compile_definitions(kernels_${isa} PRIVATE JTBE_ISA=${isa})
  target_compile_options(kernels_${isa} PRIVATE ${ARGN})
  target_link_libraries(kernels_${isa} PRIVATE jtbe_common)
  target_link_libraries(jtbe_cpu PRIVATE kernels_${isa})
endfunction()

add_cpu_kernels(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64" AND NOT CMAKE_OSX_ARCHITECTURES MATCHES "arm64")
  add_cpu_kernels(avx2 -mavx2 -mfma -mf16c)
  add_cpu_kernels(avx512 -mavx512f -mfma -mf16c)
  target_compile_definitions(jtbe_cpu PRIVATE JTBE_HAS_AVX)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64" AND NOT CMAKE_OSX_ARCHITECTURES MATCHES "x86")
  add_cpu_kernels(neon -DJTBE_NEON)
  target_compile_definitions(jtbe_cpu PRIVATE JTBE_HAS_NEON)
endif()
