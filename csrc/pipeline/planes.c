#include "pipeline/planes.h"

static const char *purpose(int plane) {
    if (plane == BS_PLANE_WEIGHTS) return "weights";
    return plane == BS_PLANE_GRADIENTS ? "gradients" : "optimizer state";
}

static const bs_parameter *parameter_of(const bs_spread *spread, int replica) {
    return &spread->graph->parameters.items[spread->replicas.items[replica].parameter];
}

static bs_device *device_of(const bs_spread *spread, int replica) {
    return spread->devices[spread->replicas.items[replica].device];
}

static bool has_part(const bs_spread *spread, int plane, int replica) {
    if (plane == BS_PLANE_WEIGHTS) return true;
    if (parameter_of(spread, replica)->frozen) return false;
    return plane == BS_PLANE_GRADIENTS || spread->replicas.items[replica].is_owner;
}

bs_place bs_plane_place(const bs_spread *spread, int plane, int replica) {
    const bs_buffer *buffer = spread->planes.items[plane].buffers[replica];
    return (bs_place){.device = device_of(spread, replica), .data = buffer ? buffer->data : NULL};
}

bs_matrix bs_plane_matrix(const bs_spread *spread, int plane, int replica) {
    const bs_parameter *parameter = parameter_of(spread, replica);
    return bs_matrix_make(bs_plane_place(spread, plane, replica).data, parameter->rows,
                          parameter->width, parameter->dtype);
}

/* Fills one replica's part of a plane: from the same plane of `source` if that is given. */
static bs_status make_part(bs_spread *spread, int plane, int replica, const bs_spread *source) {
    const bs_replica *self = &spread->replicas.items[replica];
    const bs_parameter *parameter = parameter_of(spread, replica);
    const int64_t bytes = bs_parameter_bytes(parameter);
    bs_device *device = device_of(spread, replica);
    bs_buffer **buffer = &spread->planes.items[plane].buffers[replica];

    const int old_owner = source ? source->owner[self->parameter] : -1;
    bs_buffer *old = source ? source->planes.items[plane].buffers[old_owner] : NULL;
    if (old && self->is_owner && bs_memory_equal(old->memory, device->memory))
        return bs_device_adopt(buffer, device, old, purpose(plane));

    BS_TRY(bs_spread_allocate(buffer, spread, self->device, bytes, purpose(plane)));
    const bs_place place = bs_plane_place(spread, plane, replica);
    if (old && (self->is_owner || plane == BS_PLANE_WEIGHTS))
        return bs_transfer(place, bs_plane_place(source, plane, old_owner), bytes, (bs_route){0});
    if (parameter->constant) return bs_upload(place, parameter->constant, bytes);
    return plane == BS_PLANE_WEIGHTS ? BS_OK : bs_clear(place, bytes);
}

static bs_status make_plane(bs_spread *spread, int plane, const bs_spread *source) {
    while (spread->planes.count <= plane) BS_TRY(BS_APPEND(spread->planes, (bs_plane){0}));
    BS_TRY(BS_NEW(spread->planes.items[plane].buffers, spread->replicas.count));
    bs_status status = BS_OK;
    for (int replica = 0; replica < spread->replicas.count && status == BS_OK; replica++)
        if (has_part(spread, plane, replica)) status = make_part(spread, plane, replica, source);
    if (status != BS_OK) bs_plane_free(spread, plane);
    return status;
}

bs_status bs_plane_allocate(bs_spread *spread, int plane) {
    return bs_plane_exists(spread, plane) ? BS_OK : make_plane(spread, plane, NULL);
}

bs_status bs_plane_add(int *plane, bs_spread *spread) {
    for (*plane = BS_FIRST_STATE_PLANE; bs_plane_exists(spread, *plane);) ++*plane;
    return make_plane(spread, *plane, NULL);
}

void bs_plane_free(bs_spread *spread, int plane) {
    if (!bs_plane_exists(spread, plane)) return;
    bs_plane *freed = &spread->planes.items[plane];
    for (int replica = 0; replica < spread->replicas.count; replica++)
        bs_device_release(device_of(spread, replica), &freed->buffers[replica]);
    free((void *)freed->buffers);
    freed->buffers = NULL;
}

static bs_place weight_place(const bs_spread *spread, int plane, int replica,
                             const bs_weight *weight, int64_t first) {
    float *data = spread->planes.items[plane].buffers[replica]->data;
    return (bs_place){device_of(spread, replica),
                      data + weight->first_row * parameter_of(spread, replica)->width + first};
}

bs_status bs_write_weight(bs_spread *spread, const bs_weight *weight, int64_t first,
                          const float *values, int64_t count) {
    const int64_t elements =
        weight->rows * spread->graph->parameters.items[weight->parameter].width;
    if (first < 0 || count > elements - first)
        return bs_fail(BS_INVALID, "%s has only %lld elements", weight->name, (long long)elements);
    for (int device = 0; device < spread->device_count; device++) {
        const int replica = bs_spread_replica(spread, weight->parameter, device);
        if (replica >= 0)
            BS_TRY(bs_upload(weight_place(spread, BS_PLANE_WEIGHTS, replica, weight, first), values,
                             count * (int64_t)sizeof *values));
    }
    return BS_OK;
}

bs_status bs_read_weight(float *values, const bs_spread *spread, int plane,
                         const bs_weight *weight) {
    const int replica = spread->owner[weight->parameter];
    return bs_download(values, weight_place(spread, plane, replica, weight, 0),
                       weight->rows * parameter_of(spread, replica)->width *
                           (int64_t)sizeof *values);
}

bs_status bs_planes_move(bs_spread *to, const bs_spread *from) {
    for (int plane = 0; plane < from->planes.count; plane++)
        if (bs_plane_exists(from, plane)) BS_TRY(make_plane(to, plane, from));
    for (int i = 0; i < to->replicas.count; i++) {
        bs_replica *replica = &to->replicas.items[i];
        replica->dirty =
            replica->is_owner && from->replicas.items[from->owner[replica->parameter]].dirty;
    }
    to->gradients_torn = from->gradients_torn;
    return BS_OK;
}
