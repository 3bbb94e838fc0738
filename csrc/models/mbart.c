/* mBART: BART with its norms first. The decoder starts with the target's last token, its language.
 */
#include "models/bart.h"

static void read_mbart(bs_model *model, bs_config *config) {
    bs_config_fill_absent(
        config, BS_FIELDS(BS_INTEGER("bos_token_id", 0), BS_INTEGER("pad_token_id", 1),
                          BS_INTEGER("eos_token_id", 2), BS_INTEGER("forced_eos_token_id", 2)));
    bs_read_bart_base(model, config, (bs_bart_form){.norms_first = true});
    model->starts_with_last = true;
}

const bs_family bs_mbart_family = {
    .model_type = "mbart",
    .class_stem = "MBart",
    .class_endings = {[BS_SEQ2SEQ] = "ForConditionalGeneration",
                      [BS_SEQUENCE_CLASSIFICATION] = "ForSequenceClassification"},
    .read = read_mbart,
};
