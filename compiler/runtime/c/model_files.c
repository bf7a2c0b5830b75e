#include "model_files.h"

#include "cpu_features.h"
#include "errors.h"
#include "libc.h"

#define PARAMS_MAGIC "NEOPARAM"
#define PARAMS_VERSION 2
#define HEADER_BYTES 4096
#define CHECKSUM_BLOCK 4096
/* Sharing smaller weights between processes saves little, and a copy is safe from being overwritten. */
#define WEIGHT_COPY_LIMIT ((size_t)32 << 20)

typedef struct {
  char magic[8];
  uint64_t version;
  uint8_t digest[NEO_DIGEST_BYTES];
  uint64_t library_bytes, library_checksum, weight_bytes, weight_checksum, device;
} params_header;

/* Finds damage, not forgery. `data` is aligned. */
static uint64_t checksum(const char* data, size_t size) {
  uint64_t total = 0;
  for (size_t start = 0; start < size; start += CHECKSUM_BLOCK) {
    size_t bytes = size - start < CHECKSUM_BLOCK ? size - start : CHECKSUM_BLOCK;
    const uint64_t* words = (const uint64_t*)(data + start);
    uint64_t sum = 0;
    memcpy(&sum, words + bytes / 8, bytes % 8);
    for (size_t i = 0; i < bytes / 8; i++) sum += words[i];
    total = total * 0x9E3779B97F4A7C15u + sum;
  }
  return total;
}

static bool weights_are_whole(const os_file* params) {
  const params_header* header = (const params_header*)params->data;
  return header->weight_bytes == params->size - HEADER_BYTES &&
         header->weight_checksum == checksum(params->data + HEADER_BYTES, header->weight_bytes);
}

static bool names_file(const char* place, const char* name) {
  const char* base = place + strlen(place);
  while (base > place && base[-1] != '/' && base[-1] != OS_FOLDER_SEPARATOR) base--;
  return !strcmp(base, name) && os_exists(place);
}

int neo_find_file(const char* places, const char* name, char* found) {
  const char* separators = os_is_folder(places) ? "" : OS_LIST_SEPARATOR;
  for (const char* next = places; *next; next += *next == *OS_LIST_SEPARATOR) {
    int length = strcspn(next, separators);
    snprintf(found, OS_MAX_PATH, "%.*s", length, next);
    if (os_is_folder(found)) neo_append(found, OS_MAX_PATH, "/%s", name);
    if (names_file(found, name)) return 0;
    next += length;
  }
  return neo_fail(NEO_BAD_ARTIFACT, "There is no %s in '%s'. Give the folder that the artifact was unpacked into.", name, places);
}

static int open_library(neo_files* files, const char* path, const params_header* header) {
  os_file image;
  if (os_open_file(&image, path, SIZE_MAX)) return -1;
  if (image.size == header->library_bytes && checksum(image.data, image.size) == header->library_checksum) {
    files->library = os_open_library(path, &image, header->digest, NEO_DIGEST_BYTES);
  } else {
    neo_fail(NEO_BAD_ARTIFACT, "%s does not match compiled.params: it is damaged, or they come from different builds.", path);
  }
  os_close_file(&image);
  return files->library ? 0 : -1;
}

static int check_cpu(const neo_model* model) {
  char missing[512] = "";
  for (const char* const* feature = model->features; *feature; feature++)
    if (!neo_cpu_has(*feature)) neo_append(missing, sizeof missing, "%s%s", *missing ? ", " : "", *feature);
  if (!*missing) return 0;
  return neo_fail(NEO_BAD_ARTIFACT, "This model was compiled for %s, but this CPU lacks %s. Compile it for this device.", model->target,
                  missing);
}

static int open_params(os_file* params, const char* params_path, size_t copy_limit) {
  if (os_open_file(params, params_path, copy_limit)) return -1;
  const params_header* header = (const params_header*)params->data;
  if (params->size < HEADER_BYTES || memcmp(header->magic, PARAMS_MAGIC, sizeof header->magic))
    return neo_fail(NEO_BAD_ARTIFACT, "%s is truncated, or was not written by neo-compile.", params_path);
  if (header->version != PARAMS_VERSION)
    return neo_fail(NEO_BAD_ARTIFACT, "%s has format version %llu. Use the libdlr.so that came with it.", params_path,
                    (unsigned long long)header->version);
  return 0;
}

int neo_read_device(const char* params_path) {
  os_file params = {0};
  int device = open_params(&params, params_path, 0) ? -1 : (int)((const params_header*)params.data)->device;
  os_close_file(&params);
  return device;
}

int neo_open_files(neo_files* files, const char* library_path, const char* params_path) {
  if (open_params(&files->params, params_path, WEIGHT_COPY_LIMIT)) return -1;
  const params_header* header = (const params_header*)files->params.data;
  if (!weights_are_whole(&files->params)) return neo_fail(NEO_BAD_ARTIFACT, "%s is truncated or damaged.", params_path);
  if (open_library(files, library_path, header)) return -1;

  const neo_model* model = os_find_symbol(files->library, NEO_MODEL_SYMBOL);
  if (!model || model->abi_version != NEO_ABI_VERSION)
    return neo_fail(NEO_BAD_ARTIFACT, "%s needs another version of the runtime. Use the libdlr.so that came with it.", library_path);
  if (memcmp(model->digest, header->digest, NEO_DIGEST_BYTES))
    return neo_fail(NEO_BAD_ARTIFACT, "%s and %s come from different builds.", library_path, params_path);
  files->model = model;
  files->weights = files->params.data + HEADER_BYTES;
  files->weight_bytes = header->weight_bytes;
  return check_cpu(model);
}

int neo_check_weights_unchanged(neo_files* files) {
  enum os_file_state state = os_check_file(&files->params);
  if (state == OS_FILE_SAME) return 0;
  const params_header* header = (const params_header*)files->params.data;
  if (state == OS_FILE_TOUCHED && !memcmp(header->digest, files->model->digest, NEO_DIGEST_BYTES) &&
      weights_are_whole(&files->params)) {
    os_accept_file(&files->params);
    return 0;
  }
  return neo_fail(NEO_SYSTEM_FAILURE, "compiled.params was overwritten while mapped. Load the model again; to replace a model that is in "
                  "use, rename the new files into place.");
}

void neo_close_files(neo_files* files) {
  if (files->library) os_close_library(files->library);
  os_close_file(&files->params);
}
