#include "graph/bundle.h"

#include "base/sizes.h"

const bs_bundled *bs_bundle_find(const bs_bundle *bundle, int parameter) {
    for (int i = 0; i < bundle->parameters.count; i++)
        if (bundle->parameters.items[i].parameter == parameter) return &bundle->parameters.items[i];
    return NULL;
}

static bs_status add(bs_bundle *bundle, const bs_graph *graph, int parameter) {
    const bs_bundled entry = {parameter, bundle->weight_bytes, bundle->gradient_bytes};
    if (bs_is_fetched(graph, parameter))
        bundle->weight_bytes = bs_aligned(
            bs_size_add(entry.weights, bs_parameter_bytes(&graph->parameters.items[parameter])));
    if (graph->options.zero >= BS_SHARDS_GRADIENTS)
        bundle->gradient_bytes = bs_aligned(
            bs_size_add(entry.gradient,
                        bs_size_multiply(bs_trained_elements(graph, parameter), sizeof(float))));
    return BS_APPEND(bundle->parameters, entry);
}

bs_status bs_bundles_make(bs_bundle **bundles, const bs_graph *graph, const int *unit_device) {
    BS_TRY(BS_NEW(*bundles, graph->units.count));
    for (int i = 0; i < graph->list.ops.count; i++) {
        const bs_op *op = &graph->list.ops.items[i];
        bs_bundle *bundle = &(*bundles)[bs_joined_unit(graph, unit_device, op->unit)];
        for (int operand = BS_MAX_OUTPUTS; operand < BS_MAX_OPERANDS; operand++) {
            const int parameter = bs_op_parameter(&graph->list, op, operand);
            if (parameter >= 0 && !bs_bundle_find(bundle, parameter))
                BS_TRY(add(bundle, graph, parameter));
        }
    }
    return BS_OK;
}

void bs_bundles_free(bs_bundle *bundles, const bs_graph *graph) {
    for (int unit = 0; bundles && unit < graph->units.count; unit++)
        free(bundles[unit].parameters.items);
    free(bundles);
}
