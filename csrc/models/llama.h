/* What Llama's relatives build on. */
#ifndef BS_MODELS_LLAMA_H
#define BS_MODELS_LLAMA_H

#include "models/family.h"

/* Reads a decoder with Llama's layers, names and defaults, but with no biases and no default for
 * any token's id. A relative fills in its own defaults before, and changes the model after. */
void bs_read_llama_base(bs_model *model, bs_config *config, bs_rotary_form rotary);

/* Reads attention_bias, which gives all four of attention's projections a bias. */
void bs_read_attention_bias(bs_model *model);

/* A relative marks the blocks that have a window in `traits`, and then calls one of these. */

/* Reads sliding_window. If that is null, no block has a window. */
void bs_read_sliding_window(bs_model *model);

/* Likewise, but the config's layer_types, if it has any, say which blocks have the window. */
void bs_read_layer_types(bs_model *model);

/* Marks the blocks from `first` on. */
void bs_window_blocks_from(bs_model *model, int64_t first);

#endif
