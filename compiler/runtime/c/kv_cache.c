#include "kv_cache.h"

#include "errors.h"
#include "libc.h"

#define SLAB_BYTES (4 << 20) /* enough for the system to use huge pages */
#define SLAB_PAGES 256

typedef struct neo_slab {
  struct neo_slab* next;
  neo_block memory;
  neo_page pages[];
} neo_slab;

static void put_back(neo_cache* cache, neo_page* page) {
  page->next_free = cache->free;
  cache->free = page;
}

static int add_slab(neo_cache* cache) {
  int64_t count = (SLAB_BYTES + cache->page_bytes - 1) / cache->page_bytes;
  int64_t allowed = (cache->limit - cache->bytes) / cache->page_bytes;
  if (count > SLAB_PAGES) count = SLAB_PAGES;
  if (count > allowed) count = allowed;
  if (!count)
    return neo_fail(NEO_NO_RESOURCES, "The keys and values are over the limit of %lld MiB (NEO_MEMORY_LIMIT_MB).",
                    (long long)(cache->limit >> 20));
  neo_slab* slab = calloc(1, sizeof *slab + count * sizeof(neo_page));
  if (!slab) return neo_out_of_memory();
  if (neo_block_reserve(&slab->memory, count * cache->page_bytes)) return free(slab), -1;
  slab->next = cache->slabs;
  cache->slabs = slab;
  cache->bytes += count * cache->page_bytes;
  while (count--) {
    slab->pages[count].data = slab->memory.data + count * cache->page_bytes;
    put_back(cache, &slab->pages[count]);
  }
  return 0;
}

int neo_own_pages(neo_cache* cache, neo_pages* sequence, int32_t first, int32_t last) {
  for (int32_t i = first; i <= last; i++) {
    neo_page* shared = i < sequence->count ? sequence->pages[i] : NULL;
    if (shared && shared->users == 1) continue;
    if (!cache->free && add_slab(cache)) return -1;
    neo_page* page = sequence->pages[i] = cache->free;
    cache->free = page->next_free;
    page->users = 1;
    if (shared) {
      memcpy(page->data, shared->data, cache->page_bytes);
      shared->users--;
    } else {
      sequence->count++;
    }
  }
  return 0;
}

void neo_share_pages(neo_pages* empty, const neo_pages* from) {
  for (empty->count = 0; empty->count < from->count; empty->count++) {
    empty->pages[empty->count] = from->pages[empty->count];
    empty->pages[empty->count]->users++;
  }
}

void neo_drop_pages(neo_cache* cache, neo_pages* sequence) {
  while (sequence->count) {
    neo_page* page = sequence->pages[--sequence->count];
    if (!--page->users) put_back(cache, page);
  }
}

void neo_free_cache(neo_cache* cache) {
  for (neo_slab *slab = cache->slabs, *next; slab; slab = next) {
    next = slab->next;
    neo_block_free(&slab->memory);
    free(slab);
  }
}
