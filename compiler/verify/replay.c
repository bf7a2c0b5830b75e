/* Runs an artifact once, where there is no Python: replay FOLDER ENTRY < inputs > outputs.
 *
 * A tensor is its rank, its dimensions and its byte count, each an int64, and then its data.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "dlr.h"

#ifdef _WIN32
#include <fcntl.h>
#include <io.h>
#endif

#define MAX_RANK 64

static void check(int failed) {
  if (!failed) return;
  fprintf(stderr, "%s\n", DLRGetLastError());
  exit(3);
}

static void take(void* data, size_t bytes) {
  if (!data || fread(data, 1, bytes, stdin) != bytes) exit(1);
}

static int64_t element_bytes(const char* type) {
  const char* bits = strpbrk(type, "123456789");
  return bits ? atoi(bits) / 8 : 1;
}

int main(int argc, char** argv) {
  DLRModelHandle model;
  int count, rank;
  int64_t shape[MAX_RANK], number;
  const char* text;
  if (argc != 3) return 2;
#ifdef _WIN32
  _setmode(0, _O_BINARY), _setmode(1, _O_BINARY);
#endif
  check(CreateDLRModel(&model, argv[1], GetDLRDeviceType(argv[1]), 0));

  check(NeoSelectEntry(&model, argv[2]) || NeoUseExactShapes(&model) || NeoSetSeed(&model, 0));
  check(GetDLRNumInputs(&model, &count));
  for (int i = 0; i < count; i++) {
    take(&number, sizeof number);
    if ((rank = number) > MAX_RANK) return 1;
    take(shape, rank * sizeof *shape);
    take(&number, sizeof number);
    void* data = malloc(number + 1);
    take(data, number);
    check(GetDLRInputName(&model, i, &text) || SetDLRInput(&model, text, shape, data, rank));
    free(data);
  }

  check(RunDLRModel(&model) || GetDLRNumOutputs(&model, &count));
  for (int i = 0; i < count; i++) {
    const void* data;
    check(GetDLROutputSizeDim(&model, i, &number, &rank) || GetDLROutputType(&model, i, &text));
    if (rank > MAX_RANK) return 1;
    check(GetDLROutputShape(&model, i, shape) || GetDLROutputPtr(&model, i, &data));
    int64_t dimensions = rank, bytes = number * element_bytes(text);
    fwrite(&dimensions, sizeof dimensions, 1, stdout);
    fwrite(shape, sizeof *shape, rank, stdout);
    fwrite(&bytes, sizeof bytes, 1, stdout);
    fwrite(data, 1, bytes, stdout);
  }
  return DeleteDLRModel(&model) || fflush(stdout);
}
