/* Prints the runtime's thread count, and its allocations over two rounds of the same shapes. */
#undef malloc
#undef calloc
#undef realloc
#undef mmap
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "dlr.h"

static _Atomic int allocations;

void* counted_malloc(size_t bytes) { return allocations++, malloc(bytes); }
void* counted_calloc(size_t count, size_t bytes) { return allocations++, calloc(count, bytes); }
void* counted_realloc(void* old, size_t bytes) { return allocations++, realloc(old, bytes); }
void* counted_mmap(void* at, size_t bytes, int access, int flags, int file, off_t offset) {
  return allocations++, mmap(at, bytes, access, flags, file, offset);
}

static int round_of_runs(DLRModelHandle* model) {
  static float image[200 * 3 * 12 * 12], scores[200 * 5];
  int before = allocations;
  for (int batch = 2; batch <= 200; batch *= 10) {
    int64_t shape[] = {batch, 3, 12, 12};
    if (SetDLRInput(model, "image", shape, image, 4) || RunDLRModel(model) || GetDLROutput(model, 0, scores)) exit(1);
  }
  return allocations - before;
}

int main(int argc, char** argv) {
  DLRModelHandle model;
  int threads;
  if (argc != 2 || CreateDLRModel(&model, argv[1], 1, 0) || NeoGetNumThreads(&model, &threads)) return 1;
  int first = round_of_runs(&model), again = round_of_runs(&model);
  printf("{\"threads\": %d, \"first\": %d, \"again\": %d}\n", threads, first, again);
  return DeleteDLRModel(&model);
}
