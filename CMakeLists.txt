cmake_minimum_required(VERSION 3.21)
project(ritorno LANGUAGES CXX)

option(RITORNO_PORTABLE_ONLY "Build only the slow, portable kernels, which is quick" OFF)
option(RITORNO_EMULATE_BF16 "Also build the BF16 kernels over plain AVX-512, for tests" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

nanobind_add_module(_native NOMINSIZE csrc/bindings.cpp csrc/instruction_sets.cpp csrc/thread_pool.cpp)
target_compile_options(_native PRIVATE -Wall -Wextra)
target_link_libraries(_native PRIVATE Threads::Threads)

file(GLOB kernel_sources CONFIGURE_DEPENDS csrc/kernels/*.cpp)

# Compiles every kernel into the namespace ritorno::<name>. Call it in order of rising demands:
# of an inline function that several objects share, the linker keeps the first copy.
function(add_instruction_set name)
  add_library(${name} OBJECT ${kernel_sources})
  target_include_directories(${name} PRIVATE csrc)
  target_compile_definitions(${name} PRIVATE RITORNO_ISA=${name})
  # A result must not depend on which products the compiler chose to fuse.
  target_compile_options(${name} PRIVATE -Wall -Wextra -ffp-contract=off -fno-strict-aliasing ${ARGN})
  target_link_libraries(_native PRIVATE ${name})
endfunction()

add_instruction_set(portable -DRITORNO_SIMD="simd/portable.h")
if(RITORNO_PORTABLE_ONLY)
  target_compile_definitions(_native PRIVATE RITORNO_PORTABLE_ONLY)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2_flags -mavx2 -mfma -mf16c)
  set(avx512_flags ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl -DRITORNO_SIMD="simd/avx512.h")
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    # GCC 12 warns about its own AVX-512 headers.
    list(APPEND avx512_flags -Wno-uninitialized -Wno-maybe-uninitialized)
  endif()
  add_instruction_set(avx2 ${avx2_flags} -DRITORNO_SIMD="simd/avx2.h")
  add_instruction_set(avx512 ${avx512_flags})
  if(RITORNO_EMULATE_BF16)
    add_instruction_set(avx512_bf16_emulated ${avx512_flags} -DRITORNO_BF16_DOT)
    target_compile_definitions(_native PRIVATE RITORNO_EMULATE_BF16)
  endif()
  list(APPEND avx512_flags -mavx512vnni -DRITORNO_BYTE_DOT)
  add_instruction_set(avx512_vnni ${avx512_flags})
  add_instruction_set(avx512_bf16 ${avx512_flags} -mavx512bf16 -DRITORNO_BF16_DOT)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  set(neon_flags -DRITORNO_SIMD="simd/neon.h")
  add_instruction_set(neon ${neon_flags})
  list(APPEND neon_flags -DRITORNO_BYTE_DOT)
  add_instruction_set(neon_dot ${neon_flags} -march=armv8.2-a+dotprod)
  add_instruction_set(neon_bf16 ${neon_flags} -march=armv8.2-a+dotprod+bf16 -DRITORNO_BF16_DOT)
endif()

install(TARGETS _native LIBRARY DESTINATION ritorno/backends/cpu)
