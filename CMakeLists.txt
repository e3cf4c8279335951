cmake_minimum_required(VERSION 3.21)
project(ritorno LANGUAGES CXX)

# all:      every instruction set of the architecture, as a wheel needs.
# native:   only what this processor would choose.
# tests:    every set that this processor runs, and software models of the others.
# portable: only the slow, portable kernels.
set(RITORNO_SETS all CACHE STRING "The kernels to build: all, native, tests or portable")
option(RITORNO_PROBES "Add the kernels with which benchmarks measure the hardware" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

nanobind_add_module(_native NOMINSIZE
                    csrc/bindings.cpp csrc/channel.cpp csrc/instruction_sets.cpp csrc/thread_pool.cpp)
target_compile_options(_native PRIVATE -Wall -Wextra)
target_link_libraries(_native PRIVATE Threads::Threads)

if(RITORNO_SETS MATCHES "^(native|tests)$")
  try_run(status compiled ${CMAKE_BINARY_DIR} ${CMAKE_SOURCE_DIR}/csrc/list_sets.cpp
          RUN_OUTPUT_VARIABLE wanted ARGS ${RITORNO_SETS})
  if(NOT compiled OR NOT status EQUAL 0)
    message(FATAL_ERROR "Cannot ask this processor what it runs; build with RITORNO_SETS=all")
  endif()
elseif(RITORNO_SETS STREQUAL "portable")
  set(wanted portable)
elseif(NOT RITORNO_SETS STREQUAL "all")
  message(FATAL_ERROR "RITORNO_SETS is ${RITORNO_SETS}, not all, native, tests or portable")
endif()

# Several sets differ from a simpler one, their base, only in their products, and share the rest.
set(product_sources matmul/product.cpp matmul/linear.cpp matmul/grouped_linear.cpp table.cpp)
list(TRANSFORM product_sources PREPEND ${CMAKE_SOURCE_DIR}/csrc/kernels/)
file(GLOB base_sources CONFIGURE_DEPENDS csrc/kernels/*/*.cpp)
list(REMOVE_ITEM base_sources ${product_sources})
if(RITORNO_PROBES)
  list(APPEND product_sources benchmarks/probes.cpp)
  add_compile_definitions(RITORNO_PROBES)
endif()

# Compiles the sources into the namespace ritorno::<name>.
function(add_kernels target name sources)
  add_library(${target} OBJECT ${sources})
  target_include_directories(${target} PRIVATE csrc)
  target_compile_definitions(${target} PRIVATE RITORNO_ISA=${name})
  # A result must not depend on which products the compiler chose to fuse.
  target_compile_options(${target} PRIVATE -Wall -Wextra -ffp-contract=off -fno-strict-aliasing
                                           ${flags_of_${name}})
  target_link_libraries(_native PRIVATE ${target})
endfunction()

# Call it in order of rising demands: of an inline function that several objects share, the linker
# keeps the first copy.
macro(add_instruction_set name base)
  set(flags_of_${name} ${ARGN})
  if(${name} IN_LIST wanted OR (RITORNO_SETS STREQUAL "all" AND NOT "${name}" MATCHES "_emulated$"))
    if(NOT TARGET ${base}_base)
      add_kernels(${base}_base ${base} "${base_sources}")
      # Most of these files are small, and would spend their time parsing the intrinsics.
      target_precompile_headers(${base}_base PRIVATE csrc/simd/vector.h)
    endif()
    add_kernels(${name}_products ${name} "${product_sources}")
    target_compile_definitions(${name}_products PRIVATE RITORNO_BASE=${base})
    string(APPEND built_sets " visit(${name})")
  endif()
endmacro()

add_instruction_set(portable portable -DRITORNO_SIMD=<simd/portable.h>)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2_flags -mavx2 -mfma -mf16c -DRITORNO_SIMD=<simd/avx2.h>)
  add_instruction_set(avx2 avx2 ${avx2_flags})
  add_instruction_set(avx_vnni_emulated avx2 ${avx2_flags} -DRITORNO_BYTE_DOT)
  add_instruction_set(avx_vnni avx2 ${avx2_flags} -DRITORNO_BYTE_DOT -mavxvnni)

  set(flags -mavx2 -mfma -mf16c -mavx512f -mavx512bw -mavx512dq -mavx512vl -DRITORNO_SIMD=<simd/avx512.h>)
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    # GCC 12 warns about its own AVX-512 headers.
    list(APPEND flags -Wno-uninitialized -Wno-maybe-uninitialized)
  endif()
  set(vnni_flags ${flags} -mavx512vnni -DRITORNO_BYTE_DOT)
  set(bf16_flags ${vnni_flags} -mavx512bf16 -DRITORNO_BF16_DOT)
  add_instruction_set(avx512 avx512 ${flags})
  add_instruction_set(avx512_bf16_emulated avx512_bf16_emulated ${flags} -DRITORNO_BF16_DOT)
  add_instruction_set(avx512_vnni avx512 ${vnni_flags})
  add_instruction_set(avx512_bf16 avx512_bf16 ${bf16_flags})
  if(avx512_bf16 IN_LIST wanted)
    add_instruction_set(amx_bf16_emulated avx512_bf16 ${bf16_flags} -DRITORNO_AMX)
  else()
    add_instruction_set(amx_bf16_emulated avx512_bf16_emulated ${flags} -DRITORNO_BF16_DOT -DRITORNO_AMX)
  endif()
  add_instruction_set(amx_bf16 avx512_bf16 ${bf16_flags} -DRITORNO_AMX -mamx-tile -mamx-bf16)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  set(flags -DRITORNO_SIMD=<simd/neon.h>)
  add_instruction_set(neon neon ${flags})
  list(APPEND flags -DRITORNO_BYTE_DOT)
  add_instruction_set(neon_dot neon ${flags} -march=armv8.2-a+dotprod)
  list(APPEND flags -DRITORNO_BF16_DOT)
  add_instruction_set(neon_bf16 neon_bf16 ${flags} -march=armv8.2-a+dotprod+bf16)
  add_instruction_set(neon_bf16_i8mm neon_bf16 ${flags} -DRITORNO_MMLA -march=armv8.2-a+dotprod+bf16+i8mm)
endif()

file(CONFIGURE OUTPUT built_sets.h CONTENT "#define RITORNO_EACH_BUILT_SET(visit)${built_sets}\n")
target_include_directories(_native PRIVATE ${CMAKE_BINARY_DIR})

install(TARGETS _native LIBRARY DESTINATION ritorno/devices/cpu)
