/* Finds a new placed model's parameter copies, their owners, and the routes between devices. */
#include "pipeline/state/lifecycle.h"

#include <string.h>

#include "base/sizes.h"
#include "graph/shared_head.h"
#include "pipeline/state/mesh.h"
#include "pipeline/state/param_buffers.h"

static bs_status note_use(bs_placed_model *placed, const bs_op *op, int parameter, int device) {
    int *index = &placed->param_copy_index[parameter * placed->device_count + device];
    if (*index < 0) {
        BS_TRY(BS_APPEND(placed->param_copies, (bs_param_copy){.parameter = parameter,
                                                               .device = device,
                                                               .lookups_only = true,
                                                               .unset = true}));
        *index = placed->param_copies.count - 1;
    }
    /* An adapter's rows are few, and are not numbered by id. */
    if (op->kind != BS_OP_EMBED || op->is_adapter)
        placed->param_copies.items[*index].lookups_only = false;
    return BS_OK;
}

static bs_status find_param_copies(bs_placed_model *placed) {
    const bs_graph *graph = placed->graph;
    const int64_t pairs = (int64_t)graph->parameters.count * placed->device_count;
    BS_TRY(BS_NEW(placed->param_copy_index, pairs));
    for (int64_t i = 0; i < pairs; i++) placed->param_copy_index[i] = -1;
    for (int i = 0; i < graph->list.ops.count; i++) {
        const bs_op *op = &graph->list.ops.items[i];
        const int device = placed->unit_device[op->unit];
        const int sharer = bs_sharing_unit(graph, placed->unit_device, op);
        for (int operand = 0; operand < BS_MAX_OPERANDS; operand++) {
            const int parameter = bs_op_parameter(&graph->list, op, operand);
            for (int rank = 0; parameter >= 0 && rank < bs_placed_model_ranks(placed); rank++)
                BS_TRY(note_use(placed, op, parameter, device + rank));
            if (parameter >= 0 && sharer >= 0)
                BS_TRY(note_use(placed, op, parameter, placed->unit_device[sharer]));
        }
    }
    return BS_OK;
}

/* The owner is the first copy that has a dense gradient, so that an embedding's copy sends only the
 * rows that it looked up. With data parallelism, other ranks' lookups reach that gradient too, so
 * the rows are not tracked. */
static bs_status choose_owners(bs_placed_model *placed) {
    bs_param_copy *param_copies = placed->param_copies.items;
    BS_TRY(BS_NEW(placed->owner, placed->graph->parameters.count));
    for (int i = placed->param_copies.count; i-- > 0;) placed->owner[param_copies[i].parameter] = i;
    for (int i = placed->param_copies.count; i-- > 0;)
        if (!param_copies[i].lookups_only) placed->owner[param_copies[i].parameter] = i;
    for (int i = 0; i < placed->param_copies.count; i++) {
        bs_param_copy *param_copy = &param_copies[i];
        param_copy->is_owner = placed->owner[param_copy->parameter] == i;
        if (param_copy->lookups_only && !param_copy->is_owner &&
            placed->graph->options.data_count == 1)
            BS_TRY(BS_NEW(param_copy->touched,
                          placed->graph->parameters.items[param_copy->parameter].rows));
    }
    return BS_OK;
}

static bs_status find_routes(bs_placed_model *placed, bool through_host) {
    const int count = placed->device_count;
    BS_TRY(BS_NEW(placed->routes, (int64_t)count * count));
    for (int from = 0; from < count; from++) {
        bs_device *device = placed->devices[from];
        BS_TRY(bs_device_check_process(device));
        BS_TRY(device->backend->describe(&placed->facts[from], device->context));
        for (int to = 0; to < count; to++) {
            bs_route *route = &placed->routes[from * count + to];
            route->direct =
                !bs_placed_model_is_own(placed, from) || !bs_placed_model_is_own(placed, to);
            if (!route->direct && to != from && (!through_host || device->backend->is_host))
                BS_TRY(bs_route_find(route, device, placed->devices[to]));
        }
    }
    return BS_OK;
}

static bs_status check_groups(const bs_placed_model *placed) {
    const int ranks = bs_placed_model_ranks(placed);
    bool is_valid = placed->device_count % ranks == 0;
    for (int unit = 0; unit < placed->graph->units.count; unit++)
        is_valid &= placed->unit_device[unit] % ranks == 0;
    for (int i = 0; i < placed->device_count; i++)
        is_valid &= placed->devices[i]->backend == placed->devices[i - i % ranks]->backend;
    const bool communicates = placed->mesh.always_communicates ||
                              placed->graph->options.data_count > 1 ||
                              placed->mesh.device_count != placed->device_count;
    if (is_valid && !(ranks > 1 && communicates)) return BS_OK;
    return bs_fail(BS_INVALID,
                   "tensor_parallel=%d needs whole groups of one kind of device, in one process",
                   ranks);
}

bs_status bs_placed_model_create(bs_placed_model **placed, const bs_graph *graph,
                                 bs_device *const *devices, int device_count,
                                 const int *unit_device, bool through_host, const bs_mesh *mesh) {
    bs_status status = BS_OK;
    bs_placed_model *made;
    BS_TRY(BS_NEW(made, 1));
    made->graph = graph;
    made->device_count = device_count;
    made->mesh = mesh ? *mesh : (bs_mesh){.device_count = device_count};
    for (int i = 0; i < device_count; i++) {
        made->devices[i] = devices[i];
        made->capacities[i] = devices[i]->limit;
    }
    BS_TRY_OR_CLEAN(BS_NEW(made->unit_device, graph->units.count));
    memcpy(made->unit_device, unit_device, (size_t)graph->units.count * sizeof *unit_device);
    BS_TRY_OR_CLEAN(check_groups(made));
    BS_TRY_OR_CLEAN(BS_NEW(made->half_precision_units, graph->units.count));
    for (int unit = 0; unit < graph->units.count; unit++) {
        made->working |= UINT64_C(1) << unit_device[unit];
        made->half_precision_units[unit] = devices[unit_device[unit]]->backend->computes_in_16_bits;
    }
    BS_TRY_OR_CLEAN(find_param_copies(made));
    BS_TRY_OR_CLEAN(choose_owners(made));
    BS_TRY_OR_CLEAN(bs_shards_assign(made));
    BS_TRY_OR_CLEAN(bs_flat_params_make(&made->flat_params, graph, unit_device));
    BS_TRY_OR_CLEAN(find_routes(made, through_host));
    for (int buffer_id = 0; buffer_id < BS_FIRST_STATE_BUFFER; buffer_id++)
        BS_TRY_OR_CLEAN(BS_APPEND(made->param_buffers, (bs_param_buffer){0}));
    *placed = made;
    return BS_OK;
cleanup:
    bs_placed_model_free(made);
    return status;
}

void bs_placed_model_free(bs_placed_model *placed) {
    if (!placed) return;
    bs_mesh_disconnect(placed);
    for (int buffer_id = 0; buffer_id < placed->param_buffers.count; buffer_id++)
        bs_param_buffer_free(placed, buffer_id);
    bs_placed_model_release_arenas(placed);
    bs_buffer_release(placed->staging);
    for (int i = 0; i < placed->programs.count; i++) bs_staged_free(placed->programs.items[i]);
    for (int i = 0; i < placed->param_copies.count; i++)
        free(placed->param_copies.items[i].touched);
    free((void *)placed->programs.items);
    free(placed->param_buffers.items);
    free(placed->param_copies.items);
    free(placed->param_copy_index);
    free(placed->owner);
    bs_flat_params_free(placed->flat_params, placed->graph);
    free(placed->owner_ranks);
    free(placed->routes);
    free(placed->unit_device);
    free(placed->half_precision_units);
    free(placed);
}
