/* What compiled.so tells the runtime of a generator. It is part of the interface that NEO_ABI_VERSION numbers. */
#ifndef NEO_GENERATION_ABI_H_
#define NEO_GENERATION_ABI_H_

#include "neo_generate.h"

#define NEO_ENCODER_ENTRY "encoder"
#define NEO_LOGIT_BLOCK 128

/* The entries' inputs. A row is one token of one sequence. The encoder takes the first five. */
enum neo_feed {
  NEO_FEED_TOKENS,      /* int32 [rows], or a window of audio with its margins */
  NEO_FEED_POSITIONS,   /* int32 [rows] */
  NEO_FEED_ROW_PAGES,   /* int64 [rows]: the address of the page that takes the row's keys and values */
  NEO_FEED_RUNS,        /* neo_row_run [runs], for self-attention */
  NEO_FEED_PAGES,       /* int64 [pages]: the addresses of each sequence's pages */
  NEO_FEED_WANTED,      /* int32 [wanted]: the rows that need logits */
  NEO_FEED_SOURCE_RUNS, /* neo_row_run [runs], for attention to the encoder's result */
  NEO_FEEDS
};

/* The main entry's outputs, each with a row for each wanted one. */
enum { NEO_LOGITS, NEO_LOGIT_PEAKS /* the largest of each block */, NEO_LOG_SUMS /* log(sum(exp(logits))) */ };

/* Consecutive rows that attend to the same keys. */
typedef struct {
  int32_t first_row, rows, first_page, keys;
} neo_row_run;

/* The tables lie among the weights, at these offsets. */
typedef struct {
  int32_t size;                /* the model's ids */
  int32_t named;               /* 0 if the artifact has no tokens for them */
  int32_t unknown;             /* or NEO_UNSET */
  int64_t text, starts, order; /* the tokens, each ended by a NUL; where each starts; and the ids in order of their tokens */
} neo_vocabulary;

typedef struct {
  int32_t window, margin;   /* in samples; the margins mirror the window's ends */
  int32_t positions;        /* that the encoder makes of a window; a timestamp counts them */
  int32_t no_timestamps;    /* the token that the timestamps follow */
  int32_t latest_start;     /* the largest first timestamp */
  NeoIds languages;         /* none in a model for one language */
} neo_speech;

typedef struct neo_generation {
  NeoOptions defaults;
  int32_t as_ctranslate2;               /* whose search differs from that of transformers */
  int32_t source_limit, target_limit;   /* in positions; the first is 0 without an encoder */
  int32_t start;                        /* the decoder's first token, or NEO_UNSET */
  int32_t source_begin, source_end;     /* the special tokens around an input, or NEO_UNSET */
  int32_t adds_begin, adds_end;         /* whether NeoEncodeTokens adds them */
  int32_t page_tokens;                  /* a page holds every layer's keys and values for so many tokens */
  int64_t page_bytes;
  neo_vocabulary source, target;
  neo_speech speech;                    /* zero for text */
} neo_generation;

#endif
