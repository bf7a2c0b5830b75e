/* The KV cache, as pages that never move. Beams share pages, and one is copied only when a beam writes to it. */
#ifndef NEO_KV_CACHE_H_
#define NEO_KV_CACHE_H_

#include "blocks.h"

typedef struct neo_page {
  char* data;
  int32_t users;
  struct neo_page* next_free;
} neo_page;

typedef struct {
  int64_t page_bytes, limit, bytes;
  struct neo_slab* slabs;
  neo_page* free;
} neo_cache;

/* One sequence's pages, in order. Its owner provides room for all that it may need. */
typedef struct {
  neo_page** pages;
  int32_t count;
} neo_pages;

/* Makes pages `first` to `last` exist, and belong to this sequence alone. */
int neo_own_pages(neo_cache* cache, neo_pages* sequence, int32_t first, int32_t last);
void neo_share_pages(neo_pages* empty, const neo_pages* from);
void neo_drop_pages(neo_cache* cache, neo_pages* sequence);
void neo_free_cache(neo_cache* cache);

#endif
