/* What BERT's relatives build on. */
#ifndef BS_MODELS_BERT_H
#define BS_MODELS_BERT_H

#include "models/family.h"

#define BS_BERT_CLASSES                                                                            \
    {[BS_MASKED_LM] = "ForMaskedLM",                                                               \
     [BS_ENCODER] = "Model",                                                                       \
     [BS_TOKEN_CLASSIFICATION] = "ForTokenClassification",                                         \
     [BS_SEQUENCE_CLASSIFICATION] = "ForSequenceClassification"}

/* Names the encoder and the checkpoint's prefix after the base model, such as "bert" and "bert.".
 * The base model alone has no such prefix. */
void bs_name_encoder(bs_model *model, const char *name, const char *prefix);

/* Reads an encoder with BERT's layers, names and defaults, and any token classifier. A relative
 * fills in its own defaults before, and then names the encoder and sets the other heads. */
void bs_read_bert_base(bs_model *model, bs_config *config);

/* The dropout of BERT's classifiers, which defaults to that of its blocks. */
double bs_read_classifier_dropout(bs_model *model);

/* Sets a language-model head with a bias. `bias_alias` may be NULL. */
void bs_read_masked_lm_head(bs_model *model, const char *name, const char *bias_alias,
                            bs_head_transform transform);

#endif
