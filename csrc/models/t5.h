/* What T5's relatives build on. */
#ifndef BS_MODELS_T5_H
#define BS_MODELS_T5_H

#include "models/family.h"

#define BS_T5_CLASSES                                                                              \
    {[BS_SEQ2SEQ] = "ForConditionalGeneration",                                                    \
     [BS_ENCODER] = "EncoderModel",                                                                \
     [BS_TOKEN_CLASSIFICATION] = "ForTokenClassification",                                         \
     [BS_SEQUENCE_CLASSIFICATION] = "ForSequenceClassification"}

/* Reads a T5. A relative fills in its own defaults before, and changes the model after. */
void bs_read_t5(bs_model *model, bs_config *config);

/* A block that has its own position bias, which later blocks use unless they have one too. */
bs_block_builder bs_build_block_with_bias;

#endif
