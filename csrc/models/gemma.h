/* What the later Gemmas build on. */
#ifndef BS_MODELS_GEMMA_H
#define BS_MODELS_GEMMA_H

#include "models/llama.h"

/* Reads what all Gemmas share. */
void bs_read_gemma_base(bs_model *model, bs_config *config, bs_rotary_form rotary);

/* Reads a Gemma 2, but for its cap on scores. Every `period`-th block has no window. */
void bs_read_gemma2_base(bs_model *model, bs_config *config, bs_rotary_form rotary, int64_t period);

#endif
