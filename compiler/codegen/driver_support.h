/* Size arithmetic for generated drivers. It saturates, so that absurd shapes ask for too much memory, and are refused. */
#include "generation_abi.h"
#include "neo_abi.h"

#ifdef _WIN32
#define NEO_EXPORT __declspec(dllexport)
#else
#define NEO_EXPORT __attribute__((visibility("default")))
#endif

#define NEO_HUGE ((int64_t)1 << 61)

static inline int64_t neo_min(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t neo_max(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t neo_clamp(int64_t a) { return neo_max(neo_min(a, NEO_HUGE), -NEO_HUGE); }
static inline int64_t neo_add(int64_t a, int64_t b) { return neo_clamp(neo_clamp(a) + neo_clamp(b)); }
static inline int64_t neo_align(int64_t a) { return neo_add(a, 63) & ~(int64_t)63; }

static inline int64_t neo_mul(int64_t a, int64_t b) {
  int64_t product;
  if (__builtin_mul_overflow(a, b, &product)) return (a < 0) == (b < 0) ? NEO_HUGE : -NEO_HUGE;
  return neo_clamp(product);
}

static inline int64_t neo_floordiv(int64_t a, int64_t b) {
  if (b == 0) return 0;
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

/* A task's walk over its share of [outer, rows], in bands. It sets the sizes that `kernels/bands.py` names. */
enum { NEO_BAND_SIZES = 4, NEO_OUTER = -1, NEO_START = -2, NEO_COUNT = -3, NEO_PREVIOUS = -4 };
typedef struct {
  int64_t at, end, length, most; /* in grains */
  int64_t rows, grain;
} neo_bands;

static inline neo_bands neo_share_bands(int64_t* size, int64_t outer, int64_t rows, int64_t height, int64_t grain,
                                        int64_t slots, int64_t task, int64_t tasks) {
  int64_t length = (rows + grain - 1) / grain, total = outer * length, sharing = neo_min(tasks, slots);
  size[NEO_COUNT] = 0;
  if (task >= sharing) return (neo_bands){0};
  return (neo_bands){total * task / sharing, total * (task + 1) / sharing, length, (height + grain - 1) / grain, rows, grain};
}

static inline int neo_next_band(neo_bands* bands, int64_t* size) {
  if (bands->at >= bands->end) return 0;
  int64_t start = bands->at % bands->length, left = neo_min(bands->length - start, bands->end - bands->at);
  int64_t parts = (left + bands->most - 1) / bands->most, count = (left + parts - 1) / parts;
  size[NEO_OUTER] = bands->at / bands->length;
  size[NEO_START] = start * bands->grain;
  size[NEO_PREVIOUS] = start ? size[NEO_COUNT] : 0;
  size[NEO_COUNT] = neo_min(count * bands->grain, bands->rows - size[NEO_START]);
  bands->at += count;
  return 1;
}
