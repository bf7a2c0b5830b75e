#include "cpu_features.h"

#include "errors.h"
#include "libc.h"
#include "os.h"

#define COUNT(array) (sizeof(array) / sizeof *(array))

#if defined(__x86_64__) || defined(__i386__)
#include <cpuid.h>

enum { EAX, EBX, ECX, EDX, SUBLEAF }; /* words; those of subleaf 1 follow */
enum { YMM = 0x06, ZMM = 0xe6 }; /* the registers that the operating system must save */

static const struct {
  const char* name;
  unsigned leaf, word, bit, state;
} features[] = {
    {"sse3", 1, ECX, 0, 0},        {"ssse3", 1, ECX, 9, 0},       {"sse4.1", 1, ECX, 19, 0},
    {"sse4.2", 1, ECX, 20, 0},     {"popcnt", 1, ECX, 23, 0},     {"movbe", 1, ECX, 22, 0},
    {"avx", 1, ECX, 28, YMM},      {"fma", 1, ECX, 12, YMM},      {"f16c", 1, ECX, 29, YMM},
    {"avx2", 7, EBX, 5, YMM},      {"bmi1", 7, EBX, 3, 0},        {"bmi2", 7, EBX, 8, 0},
    {"avx512f", 7, EBX, 16, ZMM},  {"avx512dq", 7, EBX, 17, ZMM}, {"avx512cd", 7, EBX, 28, ZMM},
    {"avx512bw", 7, EBX, 30, ZMM}, {"avx512vl", 7, EBX, 31, ZMM}, {"lzcnt", 0x80000001, ECX, 5, 0},
    {"sse2", 1, EDX, 26, 0},       {"avx512vnni", 7, ECX, 11, ZMM}, {"avx512bf16", 7, SUBLEAF + EAX, 5, ZMM},
    {"avxvnni", 7, SUBLEAF + EAX, 4, YMM},
};

static const char* const levels[] = {"sse2",   "sse4.2",      "avx",         "avx2", "avx-vnni",
                                     "avx512", "avx512-vnni", "avx512-bf16", "avx512-zen", "amx"};

static bool cpuid_bit(unsigned leaf, unsigned word, unsigned bit) {
  unsigned words[4];
  return __get_cpuid_count(leaf, word / SUBLEAF, &words[0], &words[1], &words[2], &words[3]) &&
         words[word % SUBLEAF] >> bit & 1;
}

static unsigned saved_state(void) {
  unsigned low = 0, high;
  if (cpuid_bit(1, ECX, 27)) __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}

static bool is_amd(void) {
  unsigned vendor, unused;
  __cpuid(0, unused, vendor, unused, unused);
  return vendor == signature_AMD_ebx;
}

static bool present(size_t i) {
  return cpuid_bit(features[i].leaf, features[i].word, features[i].bit) &&
         (saved_state() & features[i].state) == features[i].state;
}

#else

static const struct {
  const char* name;
  unsigned bit;
} features[] = {
#if defined(__aarch64__)
    {"dotprod", 20}, {"i8mm", 32 + 13}, {"bf16", 32 + 14},
#elif defined(__arm__)
    {"neon", 12}, {"vfpv3", 13}, {"vfpv4", 16}, {"idiva", 17},
#endif
};

static const char* const levels[] = {"neon", "dotprod", "bf16", "i8mm"};

static bool is_amd(void) { return false; }

static bool present(size_t i) { return os_hardware_capabilities() >> features[i].bit & 1; }

#endif

int neo_level_rank(const char* level) {
  for (size_t i = 0; i < COUNT(levels); i++)
    if (!strcasecmp(levels[i], level)) return i;
  char known[128] = "";
  for (size_t i = 0; i < COUNT(levels); i++) neo_append(known, sizeof known, "%s%s", i ? ", " : "", levels[i]);
  return neo_fail(NEO_BAD_CALL, "NEO_CPU_LEVEL is '%.40s', which is none of %s.", level, known);
}

bool neo_cpu_has(const char* feature) {
  /* Every CPU with tiles has both kinds of product, so the system's permission settles it. */
  if (!strcmp(feature, "amx-int8") || !strcmp(feature, "amx-bf16")) return os_permit_tiles();
  if (!strcmp(feature, "zen")) return is_amd(); /* its level also asks for AVX-512, which no earlier core has */
  for (size_t i = 0; i < COUNT(features); i++)
    if (!strcmp(features[i].name, feature)) return present(i);
  return false;
}
