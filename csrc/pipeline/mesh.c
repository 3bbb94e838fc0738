#include "pipeline/mesh.h"

#include "comm/mpi.h"

static int end_of_own(const bs_spread *spread) {
    return spread->mesh.first_device + spread->mesh.device_count;
}

static void cut_wires(const bs_spread *spread, int device) {
    for (int kind = 0; kind < BS_WIRE_KIND_COUNT; kind++) {
        bs_wire *wire = spread->wires[kind][device];
        if (wire) wire->calls->cut(wire);
    }
}

bs_status bs_mesh_agree(const bs_spread *spread, double *values, int count, bool sums) {
    const bs_mesh *mesh = &spread->mesh;
    return mesh->agree ? mesh->agree(mesh->context, values, count, sums) : BS_OK;
}

bs_status bs_mesh_settle(const bs_spread *spread, bs_status status) {
    if (status != BS_OK) bs_post_stop(spread->mesh.post, bs_message());
    return status;
}

bool bs_mesh_takes_all(const bs_spread *spread, bool backward) {
    return spread->mesh.agree && (backward || spread->graph->options.zero == BS_SHARDS_WEIGHTS ||
                                  spread->mesh.device_count < spread->device_count);
}

bool bs_mesh_carries(const bs_spread *spread, int from, int to) {
    return spread->mesh.carries_all || spread->mesh.processes[from] != spread->mesh.processes[to];
}

typedef struct {
    const bs_spread *spread;
    bs_task task;
    void *context;
} wired_task;

/* After a failure the device's queues drain only once every wire that they wait for has been cut,
 * so the other workers have to hear of it now. */
static bs_status run_and_finish(bs_crew *crew, void *context, int index) {
    const wired_task *work = context;
    const int device = work->spread->mesh.first_device + index;
    bs_status status = work->task(crew, work->context, device);
    for (int kind = 0; kind < BS_WIRE_KIND_COUNT && status == BS_OK; kind++) {
        bs_wire *wire = work->spread->wires[kind][device];
        if (wire) status = wire->calls->finish(wire, crew);
    }
    if (status == BS_OK) return BS_OK;
    bs_crew_stop(crew, status);
    cut_wires(work->spread, device);
    return status;
}

bs_status bs_mesh_run(const bs_spread *spread, bs_task task, void *context,
                      const bs_interrupt *interrupt) {
    return bs_mesh_settle(spread, bs_devices_run(spread->devices + spread->mesh.first_device,
                                                 spread->mesh.device_count, run_and_finish,
                                                 &(wired_task){spread, task, context}, interrupt));
}

bs_status bs_mesh_transfer(const bs_spread *spread, bs_spot to, bs_spot from, int64_t bytes) {
    const bool sends = bs_spread_is_own(spread, from.device);
    const bool receives = bs_spread_is_own(spread, to.device);
    if (sends && receives)
        return bs_transfer((bs_place){spread->devices[to.device], to.data},
                           (bs_place){spread->devices[from.device], from.data}, bytes,
                           bs_spread_route(spread, from.device, to.device));
    if (sends == receives || bytes == 0) return BS_OK;

    const bs_spot own = sends ? from : to;
    const bs_parcel parcel = {.kind = sends ? BS_PARCEL_SEND : BS_PARCEL_RECEIVE,
                              .buffer = own.buffer,
                              .data = own.data,
                              .bytes = bytes,
                              .peer = sends ? to.device : from.device};
    bs_wire *wire = spread->wires[BS_STAGE_WIRE][own.device];
    int ticket;
    bs_status status = wire->calls->start(&ticket, wire, NULL, &parcel, 1);
    if (status == BS_OK) status = wire->calls->finish(wire, NULL);
    if (status == BS_OK) return BS_OK;

    bs_error error = {.status = BS_OK};
    bs_error_keep_first(&error, status);
    cut_wires(spread, own.device);
    bs_error_keep_first(&error, wire->device->backend->synchronize(wire->device->engine));
    return bs_error_raise(&error);
}

typedef struct {
    bs_spread *spread;
    bs_wiring wiring;
    bs_wire_kind kind;
} connecting;

static bs_status open_wire(bs_crew *crew, void *context, int device) {
    const connecting *c = context;
    const bs_mesh *mesh = &c->spread->mesh;
    const bool is_stage = c->kind == BS_STAGE_WIRE;
    const int entry = is_stage ? 0 : 1 + device - mesh->first_device;
    const bs_wire end = {.device = c->spread->devices[device],
                         .member = is_stage ? device : mesh->data_rank,
                         .member_count = is_stage ? c->spread->device_count
                                                  : c->spread->graph->options.data_count};
    bs_wire **wire = &c->spread->wires[c->kind][device];
    if (c->wiring.ids) return bs_nccl_open(wire, end, mesh->post, crew, &c->wiring.ids[entry]);
    return bs_mpi_open(wire, end, mesh->post, c->wiring.channels[entry],
                       is_stage ? mesh->processes : NULL);
}

static bs_status greet(bs_crew *crew, void *context, int device) {
    const connecting *c = context;
    return bs_nccl_greet(c->spread->wires[c->kind][device], crew, c->kind == BS_DATA_WIRE);
}

bs_status bs_mesh_connect(bs_spread *spread, bs_wiring wiring, const bs_interrupt *interrupt) {
    bs_mesh_disconnect(spread);
    const bool needed[] = {[BS_STAGE_WIRE] = spread->device_count > 1 &&
                                             bs_mesh_carries(spread, 0, spread->device_count - 1),
                           [BS_DATA_WIRE] = spread->graph->options.data_count > 1};
    bs_status status = BS_OK;
    for (bs_wire_kind kind = 0; kind < BS_WIRE_KIND_COUNT && status == BS_OK; kind++) {
        connecting c = {spread, wiring, kind};
        if (needed[kind]) status = bs_mesh_run(spread, open_wire, &c, interrupt);
        if (needed[kind] && wiring.ids && status == BS_OK)
            status = bs_mesh_run(spread, greet, &c, interrupt);
    }
    spread->mesh.is_connected = status == BS_OK;
    return status;
}

bool bs_mesh_is_cut(const bs_spread *spread) {
    bool is_cut = !spread->mesh.is_connected;
    for (int kind = 0; kind < BS_WIRE_KIND_COUNT; kind++)
        for (int device = spread->mesh.first_device; device < end_of_own(spread); device++)
            is_cut |= spread->wires[kind][device] && spread->wires[kind][device]->is_cut;
    return is_cut;
}

/* All are cut before any is closed, which waits for its queue. */
void bs_mesh_disconnect(bs_spread *spread) {
    for (int device = spread->mesh.first_device; device < end_of_own(spread); device++)
        cut_wires(spread, device);
    for (int kind = 0; kind < BS_WIRE_KIND_COUNT; kind++) {
        for (int device = spread->mesh.first_device; device < end_of_own(spread); device++) {
            bs_wire **wire = &spread->wires[kind][device];
            if (*wire) (*wire)->calls->close(*wire);
            *wire = NULL;
        }
    }
    spread->mesh.is_connected = false;
}
