/* Assigns each of a unit's parameters its offsets in the unit's flat parameter. */
#include "graph/flat_param.h"

#include "base/sizes.h"
#include "graph/shared_head.h"

const bs_flat_param_entry *bs_flat_param_find(const bs_flat_param *flat_param, int parameter) {
    for (int i = 0; i < flat_param->parameters.count; i++)
        if (flat_param->parameters.items[i].parameter == parameter)
            return &flat_param->parameters.items[i];
    return NULL;
}

static bs_status add(bs_flat_param *flat_param, const bs_graph *graph, int parameter) {
    const bs_flat_param_entry entry = {parameter, flat_param->weight_bytes,
                                       flat_param->gradient_bytes};
    if (bs_is_prefetched(graph, parameter))
        flat_param->weight_bytes = bs_aligned(
            bs_size_add(entry.weights, bs_parameter_bytes(&graph->parameters.items[parameter])));
    if (graph->options.zero >= BS_SHARDS_GRADIENTS)
        flat_param->gradient_bytes = bs_aligned(
            bs_size_add(entry.gradient,
                        bs_size_multiply(bs_trained_elements(graph, parameter), sizeof(float))));
    return BS_APPEND(flat_param->parameters, entry);
}

static bs_status add_used(bs_flat_param *flat_param, const bs_graph *graph, const bs_op *op) {
    for (int operand = BS_MAX_OUTPUTS; operand < BS_MAX_OPERANDS; operand++) {
        const int parameter = bs_op_parameter(&graph->list, op, operand);
        if (parameter >= 0 && !bs_flat_param_find(flat_param, parameter))
            BS_TRY(add(flat_param, graph, parameter));
    }
    return BS_OK;
}

bs_status bs_flat_params_make(bs_flat_param **flat_params, const bs_graph *graph,
                              const int *unit_device) {
    BS_TRY(BS_NEW(*flat_params, graph->units.count));
    for (int i = 0; i < graph->list.ops.count; i++) {
        const bs_op *op = &graph->list.ops.items[i];
        const int sharer = bs_sharing_unit(graph, unit_device, op);
        BS_TRY(add_used(&(*flat_params)[bs_joined_unit(graph, unit_device, op->unit)], graph, op));
        if (sharer >= 0) BS_TRY(add_used(&(*flat_params)[sharer], graph, op));
    }
    return BS_OK;
}

void bs_flat_params_free(bs_flat_param *flat_params, const bs_graph *graph) {
    for (int unit = 0; flat_params && unit < graph->units.count; unit++)
        free(flat_params[unit].parameters.items);
    free(flat_params);
}
