/* One row of logits: changing it, finding its best tokens, and drawing one. */
#ifndef NEO_LOGITS_H_
#define NEO_LOGITS_H_

#include "generation_abi.h"

#define NEO_BANNED (-__builtin_inff())

typedef struct {
  float* values;
  float* peaks; /* no value in a block is above its peak, so most blocks need not be read */
  int32_t count;
  float log_sum; /* of their exponentials */
  double mass;   /* what changes have made of that sum, as a share of it; 0 if that is not known */
} neo_logits;

typedef struct {
  float score;
  int32_t beam, id;
} neo_candidate;

/* Keeps the best of the candidates that it is offered. */
typedef struct {
  neo_candidate* items;
  int32_t count, most;
} neo_ranking;

void neo_set_logit(neo_logits* logits, int32_t id, float value);
void neo_ban_range(neo_logits* logits, int32_t start, int32_t stop);
float neo_largest_logit(const neo_logits* logits, int32_t start, int32_t stop);
float neo_log_sum(const neo_logits* logits, int32_t start, int32_t stop);
/* Brings `log_sum` up to date. */
void neo_renormalise(neo_logits* logits);

void neo_offer(neo_ranking* ranking, neo_candidate candidate);
/* Offers each token, with its log probability added to the beam's `score`. */
void neo_offer_logits(neo_ranking* ranking, const neo_logits* logits, int32_t beam, float score);
/* Puts the best first. Nothing more may be offered. */
void neo_sort_ranking(neo_ranking* ranking);

/* NEO_UNSET if every token is banned. `room` holds a candidate for each token. */
int32_t neo_best_token(const neo_logits* logits);
int32_t neo_sample_token(const neo_logits* logits, const NeoOptions* options, uint64_t* random, neo_candidate* room);

#endif
