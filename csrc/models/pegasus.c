/* Pegasus: BART with its norms first, and sinusoids for positions. */
#include "models/bart.h"

static void read_pegasus(bs_model *model, bs_config *config) {
    bs_config_fill_absent(config,
                          BS_FIELDS(BS_INTEGER("pad_token_id", 0), BS_INTEGER("eos_token_id", 1),
                                    BS_INTEGER("decoder_start_token_id", 0),
                                    BS_INTEGER("forced_eos_token_id", 1)));
    bs_read_bart_base(model, config, (bs_bart_form){.norms_first = true, .has_sinusoids = true});
}

const bs_family bs_pegasus_family = {
    .model_type = "pegasus",
    .class_stem = "Pegasus",
    .class_endings = {[BS_SEQ2SEQ] = "ForConditionalGeneration"},
    .read = read_pegasus,
};
