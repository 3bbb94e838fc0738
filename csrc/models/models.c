#include "models/models.h"

#include <string.h>

#include "base/sizes.h"

static const struct {
    const char *name;
    bs_family_builder *build;
} families[] = {
    {"t5", bs_build_t5},     {"t5_encoder", bs_build_t5_encoder}, {"gpt2", bs_build_gpt2},
    {"bart", bs_build_bart}, {"llama", bs_build_llama},
};

double bs_setting_value(bs_builder *builder, const bs_model_description *description,
                        const char *name) {
    for (int i = 0; i < description->setting_count; i++)
        if (strcmp(description->settings[i].name, name) == 0) return description->settings[i].value;
    builder->graph->list.status = bs_fail(BS_INVALID, "the setting %s is missing", name);
    return 1;
}

bs_status bs_model_build(bs_graph **graph, const bs_model_description *description) {
    *graph = NULL;
    for (int i = 0; i < BS_COUNT_OF(families); i++) {
        if (strcmp(families[i].name, description->family) != 0) continue;
        bs_builder builder = {.tunings = description->tunings,
                              .ties = description->ties,
                              .tie_count = description->tie_count};
        BS_TRY(BS_NEW(builder.graph, 1));
        builder.graph->options = description->options;
        if (builder.graph->options.data_count < 1) builder.graph->options.data_count = 1;
        families[i].build(&builder, description);
        bs_finish_graph(&builder);
        const bs_status status = builder.graph->list.status;
        if (status == BS_OK)
            *graph = builder.graph;
        else
            bs_graph_free(builder.graph);
        return status;
    }
    return bs_fail(BS_INVALID, "there is no model family named \"%s\"", description->family);
}
