/* Loops over blocks are written for the vectorizer; the loader picks the widest build that the
 * processor runs. Arm's vector instructions are part of its base set. */
#pragma once

#include <stdint.h>

#if defined(__x86_64__) && defined(__GLIBC__) && __GNUC__ >= 12
#define VECTORIZED __attribute__((target_clones("arch=x86-64-v4", "avx2", "default")))
#elif defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
#define VECTORIZED __attribute__((target_clones("avx2", "default")))
#else
#define VECTORIZED
#endif

/* For code that is written in vectors of 256 bits. Wider loads would wait for its stores. */
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
#define VECTORIZED_256 __attribute__((target_clones("avx2", "default")))
#else
#define VECTORIZED_256
#endif

/* Before a loop whose arrays are the same or do not overlap. */
#ifdef __clang__
#define INDEPENDENT
#else
#define INDEPENDENT _Pragma("GCC ivdep")
#endif

/* Fetch memory that lies a little ahead of `at`. The processor does not look beyond a page. */
static inline void prefetch_ahead(const void *at, uint32_t bytes) {
    for (uint32_t line = 0; line < bytes; line += 64)
        __builtin_prefetch((const void *)((uintptr_t)at + 4096 + line), 0, 2);
}

typedef uint32_t __attribute__((aligned(1), may_alias)) word;
typedef uint16_t __attribute__((aligned(1), may_alias)) half_word;
