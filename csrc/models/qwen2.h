/* What Qwen2's relatives build on. */
#ifndef BS_MODELS_QWEN2_H
#define BS_MODELS_QWEN2_H

#include "models/llama.h"

/* Reads a Qwen2, but without its biases. */
void bs_read_qwen_base(bs_model *model, bs_config *config);

#endif
