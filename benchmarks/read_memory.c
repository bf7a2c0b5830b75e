/* The memory limit of a decoding step: each thread reads its part of the bytes in four streams, and does nothing else. */
#include <pthread.h>
#include <stddef.h>
#include <stdint.h>

#define STREAMS 4
#define MAX_THREADS 64

typedef uint64_t line __attribute__((vector_size(64), aligned(1)));
typedef struct {
  const line* data;
  size_t lines;
  int passes;
  uint64_t sum;
} share;

static void* read_share(void* argument) {
  share* own = argument;
  size_t length = own->lines / STREAMS;
  line sum = {0};
  for (int pass = 0; pass < own->passes; pass++)
    for (size_t at = 0; at < length; at++)
      for (int stream = 0; stream < STREAMS; stream++) sum += own->data[stream * length + at];
  for (int i = 0; i < 8; i++) own->sum += sum[i];
  return NULL;
}

uint64_t read_memory(const char* data, size_t bytes, int passes, int threads) {
  pthread_t ids[MAX_THREADS];
  share shares[MAX_THREADS];
  size_t lines = bytes / sizeof(line) / threads;
  for (int i = 0; i < threads; i++) shares[i] = (share){(const line*)data + i * lines, lines, passes, 0};
  for (int i = 1; i < threads; i++) pthread_create(&ids[i], NULL, read_share, &shares[i]);
  read_share(&shares[0]);
  for (int i = 1; i < threads; i++) pthread_join(ids[i], NULL);
  return shares[0].sum;
}
