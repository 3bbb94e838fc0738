/* Builds a family's graph from its settings. Python reads the config, fills in defaults and checks
 * ranges; what arrives here is a flat list of named numbers. */
#ifndef BS_MODELS_MODELS_H
#define BS_MODELS_MODELS_H

#include "graph/builder.h"

typedef struct {
    const char *name;
    double value;
} bs_setting;

typedef struct {
    const char *family;
    const bs_setting *settings;
    int setting_count;
    const bs_tie *ties;
    int tie_count;
    bs_graph_options options;
    bs_tunings tunings;
} bs_model_description;

/* The caller frees `*graph` with bs_graph_free. */
bs_status bs_model_build(bs_graph **graph, const bs_model_description *description);

/* For the families: a setting's value. A missing one fails the build, and reads as 1. */
double bs_setting_value(bs_builder *builder, const bs_model_description *description,
                        const char *name);

/* For a builder, whose parameters are `builder` and `description`. */
#define BS_SETTING(name) bs_setting_value(builder, description, name)

typedef void bs_family_builder(bs_builder *builder, const bs_model_description *description);

bs_family_builder bs_build_t5, bs_build_t5_encoder, bs_build_gpt2, bs_build_bart, bs_build_llama;

#endif
