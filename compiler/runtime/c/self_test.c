/* Repeats on the device the check that was made when compiling. It measures errors as `artifact/measures.py` does. */
#include <stdarg.h>

#include "check_file.h"
#include "errors.h"
#include "libc.h"
#include "neo_generate.h"
#include "session.h"

#define SMALLEST_SCALE 1e-3
#define INFINITE __builtin_inf()

typedef struct {
  os_file file;
  DLRModelHandle model;
  double tolerance;
  void (*say)(const char* line);
  bool passed;
} test;

__attribute__((format(printf, 2, 3))) static void say(const test* test, const char* format, ...) {
  char line[512];
  va_list parts;
  va_start(parts, format);
  vsnprintf(line, sizeof line, format, parts);
  va_end(parts);
  for (char* letter = line; *letter; letter++) *letter = *letter < ' ' || *letter > '~' ? '?' : *letter;
  if (test->say) test->say(line);
}

static void record(test* test, const char* what, double error) {
  test->passed &= error <= test->tolerance;
  say(test, "%s: error %.1e (tolerance %.0e)", what, error, test->tolerance);
}

static int damaged(void) { return neo_fail(NEO_BAD_ARTIFACT, "check.npz is damaged, or comes from another build."); }

static double setting(const test* test, const char* name, double otherwise) {
  neo_array array;
  bool found = neo_find_array(&test->file, &array, "%s", name) && array.count == 1 && array.kind != 'U';
  return found ? neo_array_value(&array, 0) : otherwise;
}

/* Unlike fmax, it keeps a NaN, as infinity. */
static double worse(double worst, double error) { return error != error ? INFINITE : error > worst ? error : worst; }

/* Models */

static int ascending(const void* a, const void* b) { return (*(double*)a > *(double*)b) - (*(double*)a < *(double*)b); }

static int typical_size(const neo_array* array, double* typical) {
  double* sizes = malloc((array->count + 1) * sizeof *sizes);
  if (!sizes) return neo_out_of_memory();
  int64_t count = 0;
  for (int64_t i = 0; i < array->count; i++) {
    sizes[count] = __builtin_fabs(neo_array_value(array, i));
    count += sizes[count] > 0 && sizes[count] < INFINITE;
  }
  qsort(sizes, count, sizeof *sizes, ascending);
  *typical = array->element_bytes == 2 ? 1e-4 : 1e-34;
  if (count) {
    *typical = worse(*typical, (sizes[(count - 1) / 2] + sizes[count / 2]) / 2);
    *typical = worse(*typical, SMALLEST_SCALE * (sizes[count - 1] < 1 ? sizes[count - 1] : 1));
  }
  free(sizes);
  return 0;
}

/* Extents of 1 are passed over, since the source model may have squeezed them. */
static bool same_shape(const neo_array* a, const neo_array* b) {
  for (int i = 0, j = 0;; i++, j++) {
    while (i < a->rank && a->shape[i] == 1) i++;
    while (j < b->rank && b->shape[j] == 1) j++;
    if (i == a->rank || j == b->rank) return i == a->rank && j == b->rank;
    if (a->shape[i] != b->shape[j]) return false;
  }
}

static double element_error(const neo_array* actual, const neo_array* expected, int64_t i, double slack, double typical) {
  double ours = neo_array_value(actual, i), theirs = neo_array_value(expected, i), gap = __builtin_fabs(ours - theirs);
  if (slack == INFINITE) return 0;
  if (expected->kind != 'f') {
    bool are_long = actual->element_bytes == 8 && expected->element_bytes == 8; /* and a double may have rounded them */
    bool same = are_long ? !memcmp(actual->data + 8 * i, expected->data + 8 * i, 8) : ours == theirs;
    return same || (slack > 0 && gap <= slack) ? 0 : INFINITE;
  }
  if (ours == theirs || (ours != ours && theirs != theirs)) return 0;
  return (gap - slack) / (__builtin_fabs(theirs) + typical);
}

static int check_output(test* test, int sample, int index) {
  neo_array actual, expected, slack;
  const char *name, *dtype;
  DLRModelHandle* model = &test->model;
  if (!neo_find_array(&test->file, &expected, "%d.output.%d", sample, index) || expected.kind == 'U') return damaged();
  bool has_slack = neo_find_array(&test->file, &slack, "%d.slack.%d", sample, index);
  if (has_slack && (slack.count != expected.count || slack.kind == 'U')) return damaged();
  if (GetDLROutputSizeDim(model, index, &actual.count, &actual.rank) || actual.rank > NEO_MAX_RANK ||
      GetDLROutputShape(model, index, actual.shape) || GetDLROutputPtr(model, index, (const void**)&actual.data) ||
      GetDLROutputName(model, index, &name) || GetDLROutputType(model, index, &dtype))
    return -1;
  neo_set_array_type(&actual, dtype);

  double typical, error = same_shape(&actual, &expected) ? 0 : INFINITE;
  if (typical_size(&expected, &typical)) return -1;
  for (int64_t i = 0; error < INFINITE && i < expected.count; i++)
    error = worse(error, element_error(&actual, &expected, i, has_slack ? neo_array_value(&slack, i) : 0, typical));
  char what[256];
  snprintf(what, sizeof what, "sample %d, output '%.200s'", sample, name);
  record(test, what, error);
  return 0;
}

static int select_entry(test* test, int sample) {
  char name[64] = "main";
  neo_array text;
  if (neo_find_array(&test->file, &text, "%d.entry", sample) && text.count == 1) {
    memset(name, 0, sizeof name);
    for (int i = 0; i < text.element_bytes / 4 && i < (int)sizeof name - 1; i++) name[i] = text.data[4 * i];
  }
  return NeoSelectEntry(&test->model, name);
}

static int check_sample(test* test, int sample) {
  DLRModelHandle* model = &test->model;
  int count;
  if (select_entry(test, sample) || NeoUseExactShapes(model) || NeoSetSeed(model, 0) || GetDLRNumInputs(model, &count)) return -1;
  for (int i = 0; i < count; i++) {
    neo_array input, declared;
    const char *name, *dtype;
    if (GetDLRInputName(model, i, &name) || GetDLRInputType(model, i, &dtype)) return -1;
    neo_set_array_type(&declared, dtype);
    if (!neo_find_array(&test->file, &input, "%d.input.%d", sample, i) || input.element_bytes != declared.element_bytes) return damaged();
    if (SetDLRInput(model, name, input.shape, input.data, input.rank)) return -1;
  }
  if (RunDLRModel(model) || GetDLRNumOutputs(model, &count)) return -1;
  for (int i = 0; i < count; i++)
    if (check_output(test, sample, i)) return -1;
  return 0;
}

/* Generators */

typedef struct {
  double divergence, error; /* the sum over the rows, and the worst of them */
  int64_t rows;
} differences;

static double log_add(double a, double b) { return a < b ? log_add(b, a) : b == -INFINITE ? a : a + log(1 + exp(b - a)); }

/* The expected logits are those of some ids, and then one that stands for all the others. This spoils `row`. */
static int compare_row(float* row, int32_t width, const neo_array* ids, const neo_array* logits, int64_t number, differences* found) {
  int64_t count = ids->shape[1];
  double scale = 1, our_total = -INFINITE, their_total = -INFINITE;
  for (int32_t id = 0; id < width; id++) {
    scale = worse(scale, __builtin_fabs(row[id]));
    our_total = log_add(our_total, row[id]);
  }
  for (int64_t i = 0; i <= count; i++) their_total = log_add(their_total, neo_array_value(logits, number * (count + 1) + i));
  for (int64_t i = 0; i <= count; i++) {
    double ours = -INFINITE, theirs = neo_array_value(logits, number * (count + 1) + i);
    if (i < count) {
      int64_t id = neo_array_value(ids, number * count + i);
      if (id < 0 || id >= width) return damaged();
      ours = row[id];
      row[id] = -INFINITE;
    } else {
      for (int32_t id = 0; id < width; id++) ours = log_add(ours, row[id]);
    }
    found->error = worse(found->error, __builtin_fabs(ours - theirs) / scale);
    found->divergence += exp(theirs - their_total) * (theirs - their_total - ours + our_total);
  }
  found->rows++;
  return 0;
}

static int score(test* test, const neo_array* input, const neo_array* target, float* logits) {
  NeoOptions options;
  NeoRequest* request;
  int32_t* words = malloc(4 * (input->count + target->count + 1));
  if (!words) return neo_out_of_memory();
  memcpy(words, input->data, 4 * input->count);
  int failed = NeoGetDefaultOptions(&test->model, &options);
  options.target_prefix = (NeoIds){memcpy(words + input->count, target->data, 4 * target->count), target->count};
  options.language = setting(test, "language", NEO_UNSET);
  options.task = setting(test, "task", NEO_UNSET);
  failed = failed || NeoSubmitScoring(&test->model, &(NeoInput){words, (float*)words, input->count}, &options, logits, &request);
  for (int32_t unfinished = 1; !failed && unfinished;) failed = NeoStep(&test->model, &unfinished);
  free(words);
  return failed || NeoGetResult(request, &(NeoResult){0}) ? -1 : 0;
}

static int check_text(test* test, int sample, differences* found) {
  neo_array input, target, ids, expected;
  int32_t width;
  if (!neo_find_array(&test->file, &input, "%d.input", sample) || !neo_find_array(&test->file, &target, "%d.target", sample) ||
      !neo_find_array(&test->file, &ids, "%d.ids", sample) || !neo_find_array(&test->file, &expected, "%d.logits", sample) ||
      input.element_bytes != 4 || target.element_bytes != 4 || ids.element_bytes != 4 || expected.element_bytes != 4 ||
      ids.rank != 2 || ids.shape[0] > target.count || expected.count != ids.count + ids.shape[0])
    return damaged();
  if (NeoGetVocabularySize(&test->model, &width)) return -1;
  float* logits = calloc(target.count + 1, width * sizeof(float));
  if (!logits) return neo_out_of_memory();
  int failed = score(test, &input, &target, logits);
  for (int64_t row = 0; !failed && row < ids.shape[0]; row++) failed = compare_row(logits + row * width, width, &ids, &expected, row, found);
  free(logits);
  return failed;
}

static int check_texts(test* test, int samples) {
  bool by_divergence = setting(test, "by_divergence", 0);
  differences found = {0};
  for (int sample = 0; sample < samples; sample++) {
    char what[64];
    found.error = 0;
    if (check_text(test, sample, &found)) return -1;
    snprintf(what, sizeof what, "sample %d, logits", sample);
    if (!by_divergence) record(test, what, found.error);
  }
  if (by_divergence) record(test, "mean divergence of the logits", worse(0, found.divergence / found.rows));
  return 0;
}

static int check_all(test* test) {
  const neo_model* model = ((neo_handle*)test->model)->first->model;
  int samples = setting(test, "samples", -1);
  if (samples < 0) return damaged();
  test->tolerance = setting(test, "tolerance", 0);
  test->passed = samples > 0;
  if (!samples) return say(test, "This artifact holds no check. Compile it with --keep-samples to include one."), 0;
  say(test, "CPU level: %s", model->level);
  if (model->generation && check_texts(test, samples)) return -1;
  for (int sample = 0; !model->generation && sample < samples; sample++)
    if (check_sample(test, sample)) return -1;
  say(test, test->passed ? "Self-test passed." : "Self-test FAILED.");
  return 0;
}

int NeoSelfTest(const char* model_path, void (*say)(const char* line), bool* passed) {
  NEED(model_path && passed);
  test test = {.say = say};
  char path[OS_MAX_PATH];
  int device = GetDLRDeviceType(model_path);
  bool failed = device < 0 || neo_find_file(model_path, "check.npz", path) || os_open_file(&test.file, path, SIZE_MAX) ||
                CreateDLRModel(&test.model, model_path, device, 0) || check_all(&test);
  DeleteDLRModel(&test.model);
  os_close_file(&test.file);
  *passed = !failed && test.passed;
  return failed ? -1 : 0;
}
