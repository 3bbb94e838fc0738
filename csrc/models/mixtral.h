/* What Mixtral's relatives build on. */
#ifndef BS_MODELS_MIXTRAL_H
#define BS_MODELS_MIXTRAL_H

#include "models/llama.h"

/* Reads the routers' settings, for experts of this size. `count_key` names the number of experts.
 * The relative has marked the blocks that have them. */
void bs_read_experts(bs_model *model, const char *count_key, int64_t size);

#endif
