cmake_minimum_required(VERSION 3.18...3.31)

# No language yet: an unsupported system should hear this before it hears of a missing compiler.
project(rondel LANGUAGES NONE)
if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux" OR NOT CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|aarch64)$")
  message(FATAL_ERROR
    " Rondel supports Linux on x86-64 and aarch64; this is ${CMAKE_SYSTEM_NAME} on ${CMAKE_SYSTEM_PROCESSOR}.\n"
    " On macOS or Windows, install it in a Linux container or under WSL 2.")
endif()
enable_language(CXX)

option(RONDEL_WERROR "Treat compiler warnings as errors" OFF)
set(RONDEL_SANITIZE "" CACHE STRING "Sanitizers to build with, as for -fsanitize")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

find_package(Python 3.10 COMPONENTS Interpreter Development.Module)
if(NOT Python_Development.Module_FOUND)
  message(FATAL_ERROR
    " Building Rondel needs Python 3.10 or later with its C headers (Python.h).\n"
    " Install python3-dev (Debian, Ubuntu) or python3-devel (RHEL, Fedora).")
endif()
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

# The GPU's kernels are built in as text, for NVRTC to compile where they run. So no nvcc is needed.
set(cuda_sources "")
foreach(name cuda/kernels.cu cuda/batch.hpp dispatch.hpp arithmetic.hpp kernel.hpp)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS csrc/device/${name})
  file(READ csrc/device/${name} text)
  string(APPEND cuda_sources "{\"device/${name}\", R\"source(${text})source\"},\n")
endforeach()
file(CONFIGURE OUTPUT generated/cuda_sources.inc CONTENT "@cuda_sources@" @ONLY)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS csrc/*.cpp)
nanobind_add_module(_core NB_STATIC NB_SUPPRESS_WARNINGS NOMINSIZE ${sources})
target_include_directories(_core PRIVATE csrc ${CMAKE_BINARY_DIR}/generated)
target_link_libraries(_core PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

# Most of a file's time goes on the standard headers, so these folders compile as one unit each.
set_target_properties(_core PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
foreach(folder bindings device/cuda engine memory transport watchdog)
  file(GLOB_RECURSE members CONFIGURE_DEPENDS csrc/${folder}/*.cpp)
  string(REPLACE "/" "_" unit ${folder})
  set_source_files_properties(${members} PROPERTIES UNITY_GROUP ${unit})
endforeach()

# No -march: the kernels pick their instructions at run time, so one build serves a mixed cluster.
target_compile_options(_core PRIVATE
  $<$<NOT:$<CONFIG:Debug>>:-O3>
  -ffp-contract=off                   # a fused multiply-add would round differently on some CPUs
  -fno-math-errno -fno-trapping-math  # these let loops vectorize, and change no result
  -Wall -Wextra $<$<BOOL:${RONDEL_WERROR}>:-Werror>)
# GCC takes a source file that a unit includes for a header.
target_compile_options(_core PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION MATCHES "^12[.]")
  target_compile_options(_core PRIVATE -Wno-restrict)  # GCC 12 misreads its own std::string
endif()
if(RONDEL_SANITIZE)
  target_compile_options(_core PRIVATE -fsanitize=${RONDEL_SANITIZE} -fno-sanitize-recover=all
    -fno-omit-frame-pointer -D_GLIBCXX_ASSERTIONS -Wno-tsan)
  target_link_options(_core PRIVATE -fsanitize=${RONDEL_SANITIZE})
endif()

install(TARGETS _core LIBRARY DESTINATION rondel)
