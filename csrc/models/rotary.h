/* Rotary position embeddings: their settings in a config, and their frequencies. */
#ifndef BS_MODELS_ROTARY_H
#define BS_MODELS_ROTARY_H

#include "graph/builder.h"
#include "models/config.h"

/* How a table is stretched to longer sequences than it was trained on. */
typedef enum {
    BS_ROPE_DEFAULT,
    BS_ROPE_LINEAR,   /* `factor` slows every frequency */
    BS_ROPE_LLAMA3,   /* it slows those that turn few times in `original_length` */
    BS_ROPE_YARN,     /* likewise, with another ramp between the slowed and the kept */
    BS_ROPE_LONGROPE, /* each has its own factor, and another beyond `original_length` */
} bs_rope_type;

typedef struct {
    int64_t size; /* the elements of a head that are rotated; 0 if there is no rotary embedding */
    bs_rope_type type;
    double theta, factor, original_length;
    double low_turns, high_turns; /* the ends of the ramp */
    bool truncates;               /* yarn's ramp starts and ends at whole indices */
    bs_field short_factors, long_factors;
    double scale;     /* of the rotated elements */
    double positions; /* the longest sequence that the config allows */
} bs_rotary_table;

/* A family's defaults, and its names for the fields that transformers 4 wrote. All may be zero. */
typedef struct {
    double theta;          /* 10,000 */
    const char *theta_key; /* "rope_theta" */
    /* The share of a head that is rotated. If this is 0, the family rotates all of it. */
    double fraction;
    const char *fraction_key; /* "partial_rotary_factor" */
    bool yarn_means_longrope; /* as does "su" */
    /* The member of rope_parameters that holds this table, if there is one for each type of layer.
     */
    const char *layer_type;
    bool ignores_rope_scaling;
} bs_rotary_form;

/* Reads the settings in the form of transformers 4 or 5, and has them saved in both. */
bs_rotary_table bs_read_rotary(bs_config *config, bs_rotary_form form, int64_t head_size);

/* The constants for bs_rotary. They are absent if the table is empty. */
bs_rotation bs_make_rotation(bs_builder *builder, const bs_rotary_table *table);

#endif
