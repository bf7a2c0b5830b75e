#include "blocks.h"

#include "errors.h"
#include "libc.h"
#include "neo_abi.h"
#include "os.h"

#define ALIGNMENT 64

static DLRMallocFunctionPtr custom_malloc;
static DLRMemalignFunctionPtr custom_memalign;
static DLRFreeFunctionPtr custom_free;

int SetDLRCustomAllocatorMalloc(DLRMallocFunctionPtr function) { return custom_malloc = function, 0; }
int SetDLRCustomAllocatorMemalign(DLRMemalignFunctionPtr function) { return custom_memalign = function, 0; }
int SetDLRCustomAllocatorFree(DLRFreeFunctionPtr function) { return custom_free = function, 0; }

int neo_block_reserve(neo_block* block, int64_t bytes) {
  if (block->data && bytes <= block->capacity) return 0;
  neo_block_free(block);
  size_t padded = bytes + NEO_OVERREAD_BYTES;
  block->custom_free = custom_malloc || custom_memalign ? custom_free : NULL;
  if ((uint64_t)bytes > SIZE_MAX / 2) {
    block->allocation = NULL;
  } else if (!block->custom_free) {
    block->allocation = os_allocate(padded);
  } else {
    block->allocation = custom_memalign ? custom_memalign(ALIGNMENT, padded) : custom_malloc(padded + ALIGNMENT);
  }
  if (!block->allocation) return neo_fail(NEO_NO_RESOURCES, "Out of memory: %lld bytes are needed.", (long long)bytes);
  block->data = (char*)block->allocation + -(uintptr_t)block->allocation % ALIGNMENT;
  block->capacity = bytes;
  return 0;
}

int neo_block_grow(neo_block* block, int64_t bytes) {
  if (block->data && bytes <= block->capacity) return 0;
  neo_block larger = {0};
  int64_t ample = block->capacity + block->capacity / 2;
  if (neo_block_reserve(&larger, bytes > ample ? bytes : ample)) return -1;
  if (block->data) memcpy(larger.data, block->data, block->capacity);
  neo_block_free(block);
  *block = larger;
  return 0;
}

void neo_block_free(neo_block* block) {
  if (block->allocation && block->custom_free) {
    block->custom_free(block->allocation);
  } else if (block->allocation) {
    os_release(block->allocation, block->capacity + NEO_OVERREAD_BYTES);
  }
  *block = (neo_block){0};
}
