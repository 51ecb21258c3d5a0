// What differs between instruction sets: how to ask for one, and how it converts float16.
//
// `compiled(loop)` inlines a plain loop into a function built for the set, where the compiler
// vectorises it. Only float16 needs intrinsics, since compilers convert it one value at a time.
#pragma once

#include <cstddef>
#include <cstdint>

#include "device/arithmetic.hpp"

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace rondel {

constexpr std::size_t kHalfLanes = 16;  // widen and narrow take multiples of this

#if defined(__x86_64__)

struct Sse2 {
  static constexpr const char* name = "sse2";
  static bool available() { return true; }
  template <class Loop>
  [[gnu::flatten]] static void compiled(Loop loop) {
    loop();
  }
  static void widen(float* out, const Half* in, std::size_t count) {
    for (std::size_t i = 0; i < count; ++i) out[i] = load(in[i]);
  }
  static void narrow(Half* out, const float* in, std::size_t count) {
    for (std::size_t i = 0; i < count; ++i) out[i] = store<Half>(in[i]);
  }
};

#define RONDEL_AVX2 gnu::target("avx2,f16c")
struct Avx2 {
  static constexpr const char* name = "avx2";
  static bool available() { return __builtin_cpu_supports("avx2"); }  // F16C came before AVX2
  template <class Loop>
  [[RONDEL_AVX2, gnu::flatten]] static void compiled(Loop loop) {
    loop();
  }
  [[RONDEL_AVX2]] static void widen(float* out, const Half* in, std::size_t count) {
    for (std::size_t i = 0; i < count; i += 8) {
      const __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(in + i));
      _mm256_storeu_ps(out + i, _mm256_cvtph_ps(halves));
    }
  }
  [[RONDEL_AVX2]] static void narrow(Half* out, const float* in, std::size_t count) {
    for (std::size_t i = 0; i < count; i += 8) {
      const __m128i halves = _mm256_cvtps_ph(_mm256_loadu_ps(in + i), _MM_FROUND_TO_NEAREST_INT);
      _mm_storeu_si128(reinterpret_cast<__m128i*>(out + i), halves);
    }
  }
};

#define RONDEL_AVX512 gnu::target("avx512f,avx512bw,avx512dq,avx512vl,f16c")
struct Avx512 {
  static constexpr const char* name = "avx512";
  static bool available() {
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  }
  template <class Loop>
  [[RONDEL_AVX512, gnu::flatten]] static void compiled(Loop loop) {
    loop();
  }
  // The masked forms, because GCC 12 warns of the plain ones' own undefined operand.
  [[RONDEL_AVX512]] static void widen(float* out, const Half* in, std::size_t count) {
    for (std::size_t i = 0; i < count; i += 16) {
      const __m256i halves = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(in + i));
      _mm512_storeu_ps(out + i, _mm512_maskz_cvtph_ps(0xffff, halves));
    }
  }
  [[RONDEL_AVX512]] static void narrow(Half* out, const float* in, std::size_t count) {
    for (std::size_t i = 0; i < count; i += 16) {
      const __m256i halves =
          _mm512_maskz_cvtps_ph(0xffff, _mm512_loadu_ps(in + i), _MM_FROUND_TO_NEAREST_INT);
      _mm256_storeu_si256(reinterpret_cast<__m256i*>(out + i), halves);
    }
  }
};

template <class Visit>
void for_each_instruction_set(Visit visit) {
  visit(Avx512());
  visit(Avx2());
  visit(Sse2());
}

constexpr std::uint64_t kFlushBits = 0x8040;  // flush to zero, denormals are zero
inline std::uint64_t float_mode() { return _mm_getcsr(); }
inline void set_float_mode(std::uint64_t mode) { _mm_setcsr(unsigned(mode)); }
inline void relax() { _mm_pause(); }

#elif defined(__aarch64__)

struct Neon {
  static constexpr const char* name = "neon";
  static bool available() { return true; }
  template <class Loop>
  [[gnu::flatten]] static void compiled(Loop loop) {
    loop();
  }
  static void widen(float* out, const Half* in, std::size_t count) {
    for (std::size_t i = 0; i < count; i += 4) {
      vst1q_f32(out + i, vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(&in[i].bits))));
    }
  }
  static void narrow(Half* out, const float* in, std::size_t count) {
    for (std::size_t i = 0; i < count; i += 4) {
      vst1_u16(&out[i].bits, vreinterpret_u16_f16(vcvt_f16_f32(vld1q_f32(in + i))));
    }
  }
};

template <class Visit>
void for_each_instruction_set(Visit visit) {
  visit(Neon());
}

constexpr std::uint64_t kFlushBits = 1 << 24;
inline std::uint64_t float_mode() {
  std::uint64_t mode;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
inline void set_float_mode(std::uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
inline void relax() { asm volatile("yield"); }

#else
#error "Rondel supports x86-64 and aarch64 only"
#endif

}  // namespace rondel
