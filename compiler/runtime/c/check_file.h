/* Reads the arrays of check.npz, which is a zip file that compresses nothing. */
#ifndef NEO_CHECK_FILE_H_
#define NEO_CHECK_FILE_H_

#include "os.h"

#define NEO_MAX_RANK 64

typedef struct {
  char kind; /* numpy's letter: f, i, u, b or U */
  int element_bytes, rank;
  int64_t shape[NEO_MAX_RANK], count;
  const char* data; /* not aligned */
} neo_array;

/* False where the file has no such array, or is damaged. The name is given as to printf. */
__attribute__((format(printf, 3, 4))) bool neo_find_array(const os_file* file, neo_array* array, const char* name, ...);
double neo_array_value(const neo_array* array, int64_t position);
/* Takes the kind and the size from a name such as "float32". */
void neo_set_array_type(neo_array* array, const char* dtype);

#endif
