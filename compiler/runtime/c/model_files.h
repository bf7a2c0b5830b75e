/* Opens compiled.so and compiled.params, and checks them against each other and against the CPU. */
#ifndef NEO_MODEL_FILES_H_
#define NEO_MODEL_FILES_H_

#include "neo_abi.h"
#include "os.h"

typedef struct {
  os_file params;
  void* library;
  const neo_model* model;
  const char* weights;
  int64_t weight_bytes;
  bool has_levels;
} neo_files;

/* Finds `name` in a folder, or in a list of folders and files like PATH, where a file may have another stem.
 * `found` holds OS_MAX_PATH bytes. */
int neo_find_file(const char* places, const char* name, char* found);
int neo_read_device(const char* params_path);
/* Call neo_close_files even if this fails. */
int neo_open_files(neo_files* files, const char* library_places, const char* params_path);
int neo_check_weights_unchanged(neo_files* files);
void neo_close_files(neo_files* files);

#endif
