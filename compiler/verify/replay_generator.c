/* Scores texts together, where there is no Python: replay FOLDER < texts > logits.
 *
 * The input is int32 words: the language's token, the task's, and the number of texts. Then each has the length of its
 * input, that input, the length of its target, and that target.
 */
#include <stdio.h>
#include <stdlib.h>

#include "neo_generate.h"

#ifdef _WIN32
#include <fcntl.h>
#include <io.h>
#endif

#define MAX_TEXTS 64

static void check(int failed) {
  if (!failed) return;
  fprintf(stderr, "%s\n", DLRGetLastError());
  exit(3);
}

static void* words(size_t count) {
  void* data = calloc(count + 1, 4);
  if (!data || fread(data, 4, count, stdin) != count) exit(1);
  return data;
}

static int32_t word(void) { return *(int32_t*)words(1); }

int main(int argc, char** argv) {
  DLRModelHandle model;
  NeoOptions options;
  NeoRequest* requests[MAX_TEXTS];
  float* logits[MAX_TEXTS];
  size_t sizes[MAX_TEXTS];
  int32_t width, unfinished = 1;
  if (argc != 2) return 2;
#ifdef _WIN32
  _setmode(0, _O_BINARY), _setmode(1, _O_BINARY);
#endif
  check(CreateDLRModel(&model, argv[1], 1, 0) || NeoGetDefaultOptions(&model, &options) || NeoGetVocabularySize(&model, &width));
  options.language = word();
  options.task = word();
  int32_t count = word();
  if (count > MAX_TEXTS) return 1;
  for (int32_t i = 0; i < count; i++) {
    NeoInput input = {.count = word()};
    input.samples = (const float*)(input.ids = words(input.count));
    options.target_prefix.count = word();
    options.target_prefix.ids = words(options.target_prefix.count);
    sizes[i] = (size_t)options.target_prefix.count * width;
    logits[i] = calloc(sizes[i], sizeof(float));
    check(NeoSubmitScoring(&model, &input, &options, logits[i], &requests[i]));
  }
  while (unfinished) check(NeoStep(&model, &unfinished));
  for (int32_t i = 0; i < count; i++) {
    check(NeoGetResult(requests[i], &(NeoResult){0}));
    fwrite(logits[i], sizeof(float), sizes[i], stdout);
  }
  return DeleteDLRModel(&model) || fflush(stdout);
}
