#include "check_file.h"

#include <stdarg.h>

#include "libc.h"
#include "session.h"

#define ENTRY_HEADER_BYTES 30
#define ARRAY_HEADER_BYTES 10
#define MAX_DESCRIPTION 2048
#define CHARACTER_BYTES 4

static size_t two_bytes(const char* at) { return (uint8_t)at[0] | (uint8_t)at[1] << 8; }

/* The description is like {'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }. */
static bool read_description(char* text, neo_array* array) {
  char *type = strstr(text, "'descr': '"), *shape = strstr(text, "False, 'shape': ("), *next;
  if (!type || !shape || strlen(type += strlen("'descr': '")) < 3) return false;
  array->kind = type[1];
  array->element_bytes = strtoll(type + 2, NULL, 10) * (array->kind == 'U' ? CHARACTER_BYTES : 1);
  shape = strchr(shape, '(') + 1;
  for (array->rank = 0; array->rank < NEO_MAX_RANK; array->rank++) {
    array->shape[array->rank] = strtoll(shape, &next, 10);
    if (next == shape) break;
    shape = next + (*next == ',');
  }
  array->count = neo_element_count(array->shape, array->rank);
  return array->count >= 0 && array->element_bytes > 0 && (array->kind == 'U' || array->element_bytes <= 8);
}

/* Returns where the array ends, or null. */
static const char* read_array(const char* at, const char* end, neo_array* array) {
  char text[MAX_DESCRIPTION] = "";
  if (end - at < ARRAY_HEADER_BYTES || memcmp(at, "\x93NUMPY\1", 7)) return NULL;
  size_t length = two_bytes(at + 8);
  at += ARRAY_HEADER_BYTES;
  if (length >= sizeof text || length > (size_t)(end - at)) return NULL;
  array->data = at + length;
  if (!read_description(memcpy(text, at, length), array) || array->count > (end - array->data) / array->element_bytes) return NULL;
  return array->data + array->count * array->element_bytes;
}

bool neo_find_array(const os_file* file, neo_array* array, const char* name, ...) {
  char wanted[64];
  va_list parts;
  va_start(parts, name);
  size_t length = vsnprintf(wanted, sizeof wanted, name, parts);
  va_end(parts);
  const char *at = file->data, *end = at + file->size;
  while (at && end - at > ENTRY_HEADER_BYTES && !memcmp(at, "PK\3\4", 4)) {
    const char* own = at + ENTRY_HEADER_BYTES;
    size_t name_bytes = two_bytes(at + 26), skipped = name_bytes + two_bytes(at + 28);
    at = skipped < (size_t)(end - own) ? read_array(own + skipped, end, array) : NULL;
    if (at && name_bytes == length + strlen(".npy") && !memcmp(own, wanted, length)) return true;
  }
  return false;
}

static double from_float16(unsigned bits) {
  unsigned exponent = bits >> 10 & 31, fraction = bits & 1023;
  double size = exponent ? (1024 + fraction) * pow(2, exponent - 25.0) : fraction * 0x1p-24;
  if (exponent == 31) size = fraction ? __builtin_nan("") : __builtin_inf();
  return bits >> 15 ? -size : size;
}

double neo_array_value(const neo_array* array, int64_t position) {
  union {
    uint64_t bits;
    float single;
    double wide;
  } value = {0};
  int bytes = array->element_bytes, spare_bits = 64 - 8 * bytes;
  memcpy(&value, array->data + position * bytes, bytes);
  if (array->kind == 'f') return bytes == 8 ? value.wide : bytes == 4 ? value.single : from_float16(value.bits);
  return array->kind == 'i' ? (double)((int64_t)(value.bits << spare_bits) >> spare_bits) : (double)value.bits;
}

void neo_set_array_type(neo_array* array, const char* dtype) {
  int bits = strtoll(dtype + strcspn(dtype, "123456789"), NULL, 10);
  array->kind = *dtype;
  array->element_bytes = bits ? bits / 8 : 1;
}
