/* What BART's relatives build on. */
#ifndef BS_MODELS_BART_H
#define BS_MODELS_BART_H

#include "models/family.h"

/* How a relative differs from BART. */
typedef struct {
    bool norms_first; /* the norms come before the sub-layers, and each stack ends with one more */
    bool has_sinusoids; /* stored ones replace the learnt positions, their offset and their norm */
    double layerdrop;   /* the default */
} bs_bart_form;

/* Reads an encoder-decoder with BART's names and defaults, but with no default for any token's id.
 * A relative fills in its own defaults before, and changes the model after. */
void bs_read_bart_base(bs_model *model, bs_config *config, bs_bart_form form);

#endif
