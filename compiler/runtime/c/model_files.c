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
#define LIBRARY_NAME "compiled.so"
#define NAMING_BYTES 8 /* of the digest, in the name under which Android installs a library */

/* A part of the library that stripping and signing leave alone. */
typedef struct {
  uint64_t start, bytes, checksum;
} library_span;

typedef struct {
  char magic[8];
  uint64_t version;
  uint8_t digest[NEO_DIGEST_BYTES];
  uint64_t weight_bytes, weight_checksum, device, span_count;
  library_span spans[];
} params_header;

/* Finds damage, not forgery. */
static uint64_t checksum(const char* data, size_t size) {
  typedef uint64_t __attribute__((aligned(1))) word;
  uint64_t total = 0;
  for (size_t start = 0; start < size; start += CHECKSUM_BLOCK) {
    size_t bytes = size - start < CHECKSUM_BLOCK ? size - start : CHECKSUM_BLOCK;
    const word* words = (const word*)(data + start);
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

static bool library_is_whole(const os_file* image, const params_header* header) {
  bool whole = header->span_count && header->span_count <= (HEADER_BYTES - sizeof *header) / sizeof *header->spans;
  for (const library_span* span = header->spans; whole && span < header->spans + header->span_count; span++)
    whole = span->start <= image->size && span->bytes <= image->size - span->start &&
            checksum(image->data + span->start, span->bytes) == span->checksum;
  return whole;
}

/* Finding files */

typedef struct {
  const char* name;              /* of the file in a folder; null to try every one */
  const char* ending;            /* of any file that will do */
  const params_header* wanted;   /* where given, the file must be the library that these weights belong to */
  const char* folder;
  char* found;
} search;

static bool accepts(const search* search) {
  size_t length = strlen(search->found), ending = strlen(search->ending);
  if (length < ending || strcmp(search->found + length - ending, search->ending) || !os_exists(search->found)) return false;
  os_file image;
  if (!search->wanted) return true;
  if (os_open_file(&image, search->found, 0)) return false;
  bool whole = library_is_whole(&image, search->wanted);
  os_close_file(&image);
  return whole;
}

static bool accepts_entry(const char* name, void* context) {
  search* search = context;
  snprintf(search->found, OS_MAX_PATH, "%s/%s", search->folder, name);
  return accepts(search);
}

/* `places` is a folder, or a list of folders and files like PATH. */
static bool find(const char* places, search search) {
  const char* separators = os_is_folder(places) ? "" : OS_LIST_SEPARATOR;
  char place[OS_MAX_PATH];
  search.folder = place;
  for (const char* next = places; *next; next += *next == *OS_LIST_SEPARATOR) {
    int length = strcspn(next, separators);
    snprintf(place, sizeof place, "%.*s", length, next);
    next += length;
    strcpy(search.found, place);
    if (!os_is_folder(place) ? accepts(&search)
        : search.name        ? accepts_entry(search.name, &search)
                             : os_list_folder(place, accepts_entry, &search))
      return true;
  }
  return false;
}

static int not_found(const char* name, const char* places) {
  return neo_fail(NEO_BAD_ARTIFACT, "There is no %s in '%s'. Give the folder that the artifact was unpacked into.", name, places);
}

int neo_find_file(const char* places, const char* name, char* found) {
  return find(places, (search){.name = name, .ending = strrchr(name, '.'), .found = found}) ? 0 : not_found(name, places);
}

/* Opening them */

static int open_library(neo_files* files, const char* path, const params_header* header) {
  os_file image;
  if (os_open_file(&image, path, SIZE_MAX)) return -1;
  if (library_is_whole(&image, header)) {
    files->library = os_open_library(path, &image, header->digest, NEO_DIGEST_BYTES);
  } else {
    neo_fail(NEO_BAD_ARTIFACT, "%s does not match compiled.params: it is damaged, or they come from different builds.", path);
  }
  os_close_file(&image);
  return files->library ? 0 : -1;
}

/* The library may have any name. An app's may even stay inside its package, where only the system can find it. */
static int find_library(neo_files* files, const char* places, const params_header* header) {
  char path[OS_MAX_PATH];
  if (find(places, (search){.name = LIBRARY_NAME, .ending = ".so", .wanted = header, .found = path}) ||
      find(places, (search){.ending = ".so", .wanted = header, .found = path}) ||
      find(places, (search){.name = LIBRARY_NAME, .ending = ".so", .found = path})) /* to say what is wrong with it */
    return open_library(files, path, header);
  strcpy(path, "libneo_");
  for (int i = 0; i < NAMING_BYTES; i++) neo_append(path, sizeof path, "%02x", header->digest[i]);
  neo_append(path, sizeof path, ".so");
  return (files->library = os_open_system_library(path)) ? 0 : not_found(LIBRARY_NAME, places);
}

/* AMX comes last in the list, so that permission is asked only where it would be used. */
static bool cpu_runs(const neo_model* model) {
  const char* const* feature = model->features;
  while (*feature && neo_cpu_has(*feature)) feature++;
  return !*feature;
}

static int refuse_cpu(const neo_model* model) {
  char missing[512] = "";
  for (const char* const* feature = model->features; *feature; feature++)
    if (!neo_cpu_has(*feature)) neo_append(missing, sizeof missing, "%s%s", *missing ? ", " : "", *feature);
  return neo_fail(NEO_BAD_ARTIFACT, "This model was compiled for %s, but this CPU lacks %s. Compile it for this device.", model->target,
                  missing);
}

/* The best that runs and that NEO_CPU_LEVEL allows. The lowest is always allowed. */
static int choose_level(neo_files* files, const neo_model* model) {
  const char* limit = getenv("NEO_CPU_LEVEL");
  int highest = model->lower && limit && *limit ? neo_level_rank(limit) : INT32_MAX;
  if (highest < 0) return -1;
  files->has_levels = model->lower;
  while (model->lower && (neo_level_rank(model->level) > highest || !cpu_runs(model))) model = model->lower;
  files->model = model;
  return cpu_runs(model) ? 0 : refuse_cpu(model);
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

int neo_open_files(neo_files* files, const char* library_places, const char* params_path) {
  if (open_params(&files->params, params_path, WEIGHT_COPY_LIMIT)) return -1;
  const params_header* header = (const params_header*)files->params.data;
  if (!weights_are_whole(&files->params)) return neo_fail(NEO_BAD_ARTIFACT, "%s is truncated or damaged.", params_path);
  bool is_file = os_exists(library_places) && !os_is_folder(library_places);
  if ((is_file && strcmp(library_places, params_path) ? open_library : find_library)(files, library_places, header)) return -1;

  const neo_model* model = os_find_symbol(files->library, NEO_MODEL_SYMBOL);
  if (!model || model->abi_version != NEO_ABI_VERSION)
    return neo_fail(NEO_BAD_ARTIFACT, "The model in %s needs another version of the runtime. Use the libdlr.so that came with it.",
                    library_places);
  if (memcmp(model->digest, header->digest, NEO_DIGEST_BYTES))
    return neo_fail(NEO_BAD_ARTIFACT, "The library in %s and %s come from different builds.", library_places, params_path);
  files->weights = files->params.data + HEADER_BYTES;
  files->weight_bytes = header->weight_bytes;
  return choose_level(files, model);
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
