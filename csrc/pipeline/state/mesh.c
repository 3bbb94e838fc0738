/* Opens, connects and cancels a placed model's communicators, and runs tasks that use them. */
#include "pipeline/state/mesh.h"

#include "base/sizes.h"
#include "comm/mpi.h"
#include "pipeline/state/peers.h"

static int end_of_own(const bs_placed_model *placed) {
    return placed->mesh.first_device + placed->mesh.device_count;
}

/* The communicators of the process's other devices are aborted too, because this device's abort may
 * not return while they have work. Each worker then cancels its own communicators. */
static void cancel_communicators(const bs_placed_model *placed, int device) {
    bs_communicator *all[BS_COMMUNICATOR_KIND_COUNT * BS_MAX_DEVICES];
    int count = 0;
    for (int kind = 0; kind < BS_COMMUNICATOR_KIND_COUNT; kind++)
        for (int each = placed->mesh.first_device; each < end_of_own(placed); each++)
            if (placed->communicators[kind][each]) all[count++] = placed->communicators[kind][each];
    if (count && all[0]->calls->abort) all[0]->calls->abort(all, count);

    for (int kind = 0; kind < BS_COMMUNICATOR_KIND_COUNT; kind++) {
        bs_communicator *communicator = placed->communicators[kind][device];
        if (communicator) communicator->calls->cancel(communicator);
    }
}

bs_status bs_mesh_agree(const bs_placed_model *placed, double *values, int count, bool sums) {
    const bs_mesh *mesh = &placed->mesh;
    return mesh->agree ? mesh->agree(mesh->context, values, count, sums) : BS_OK;
}

bs_status bs_mesh_abort_on_error(const bs_placed_model *placed, bs_status status) {
    if (status != BS_OK) bs_request_queue_stop(placed->mesh.request_queue, bs_message());
    return status;
}

bool bs_mesh_needs_all_ranks(const bs_placed_model *placed, bool backward) {
    return placed->mesh.agree && (backward || placed->graph->options.zero == BS_SHARDS_WEIGHTS ||
                                  placed->mesh.device_count < placed->device_count);
}

bs_status bs_mesh_agree_on_forward(const bs_placed_model *placed, double *values, int count) {
    if (!bs_mesh_needs_all_ranks(placed, false)) return BS_OK;
    return bs_mesh_agree(placed, values, count, false);
}

typedef struct {
    const bs_placed_model *placed;
    bs_task task;
    void *context;
} mesh_task;

/* After a failure, the device's queues drain only once every communicator that they wait for is
 * cancelled. So the worker group is stopped at once, before this task returns. */
static bs_status run_and_finish(bs_worker_group *worker_group, void *context, int index) {
    const mesh_task *work = context;
    const int device = work->placed->mesh.first_device + index;
    bs_status status = work->task(worker_group, work->context, device);
    for (int kind = 0; kind < BS_COMMUNICATOR_KIND_COUNT && status == BS_OK; kind++) {
        bs_communicator *communicator = work->placed->communicators[kind][device];
        if (communicator) status = communicator->calls->finish(communicator, worker_group);
    }
    if (status == BS_OK) return BS_OK;
    bs_worker_group_stop(worker_group, status);
    cancel_communicators(work->placed, device);
    return status;
}

bs_status bs_mesh_run(const bs_placed_model *placed, bs_task task, void *context,
                      const bs_interrupt *interrupt) {
    return bs_mesh_abort_on_error(placed,
                                  bs_devices_run(placed->devices + placed->mesh.first_device,
                                                 placed->mesh.device_count, run_and_finish,
                                                 &(mesh_task){placed, task, context}, interrupt));
}

bs_status bs_mesh_transfer(const bs_placed_model *placed, bs_spot to, bs_spot from, int64_t bytes) {
    const bool sends = bs_placed_model_is_own(placed, from.device);
    const bool receives = bs_placed_model_is_own(placed, to.device);
    if (sends && receives)
        return bs_transfer((bs_place){placed->devices[to.device], to.data},
                           (bs_place){placed->devices[from.device], from.data}, bytes,
                           bs_placed_model_route(placed, from.device, to.device));
    if (sends == receives || bytes == 0) return BS_OK;

    const bs_spot own = sends ? from : to;
    const bs_comm_op comm_op = {.kind = sends ? BS_COMM_SEND : BS_COMM_RECEIVE,
                                .buffer = own.buffer,
                                .data = own.data,
                                .bytes = bytes,
                                .peer = sends ? to.device : from.device};
    bs_communicator *communicator = placed->communicators[BS_STAGE_COMMUNICATOR][own.device];
    int ticket;
    bs_status status = communicator->calls->start(&ticket, communicator, NULL, &comm_op, 1);
    if (status == BS_OK) status = communicator->calls->finish(communicator, NULL);
    if (status == BS_OK) return BS_OK;

    bs_error error = {.status = BS_OK};
    bs_error_keep_first(&error, status);
    cancel_communicators(placed, own.device);
    bs_error_keep_first(&error,
                        communicator->device->backend->synchronize(communicator->device->context));
    return bs_error_raise(&error);
}

/* The number of members in a communicator of this kind. With only one, no communicator is
 * opened. */
static int member_count(const bs_placed_model *placed, bs_communicator_kind kind) {
    if (kind == BS_DATA_COMMUNICATOR) return placed->graph->options.data_count;
    return bs_mesh_uses_communicator(placed, 0, placed->device_count - 1) ? placed->device_count
                                                                          : 1;
}

static int comm_setup_entry(const bs_placed_model *placed, bs_communicator_kind kind, int device) {
    return kind == BS_STAGE_COMMUNICATOR ? 0 : 1 + device - placed->mesh.first_device;
}

static bs_status open_communicator(bs_placed_model *placed, bs_comm_setup comm_setup,
                                   bs_communicator_kind kind, int device) {
    const bs_mesh *mesh = &placed->mesh;
    const bool is_stage = kind == BS_STAGE_COMMUNICATOR;
    const bs_communicator end = {.device = placed->devices[device],
                                 .member = is_stage ? device : mesh->data_rank,
                                 .member_count = member_count(placed, kind)};
    bs_communicator **communicator = &placed->communicators[kind][device];
    if (end.member_count == 1) return BS_OK;
    if (comm_setup.ids) return bs_nccl_open(communicator, end, mesh->request_queue);
    return bs_mpi_open(communicator, end, mesh->request_queue,
                       comm_setup.channels[comm_setup_entry(placed, kind, device)],
                       is_stage ? mesh->processes : NULL);
}

static bs_status open_communicators(bs_placed_model *placed, bs_comm_setup comm_setup) {
    for (bs_communicator_kind kind = 0; kind < BS_COMMUNICATOR_KIND_COUNT; kind++)
        for (int device = placed->mesh.first_device; device < end_of_own(placed); device++)
            BS_TRY(open_communicator(placed, comm_setup, kind, device));
    return BS_OK;
}

typedef struct {
    const bs_placed_model *placed;
    const bs_nccl_id *ids;
    bs_communicator_kind kind;
    bs_peers peers;
} connecting;

static bs_status join(bs_worker_group *worker_group, void *context, int device) {
    const connecting *c = context;
    return bs_nccl_join(c->placed->communicators[c->kind][device], worker_group,
                        &c->ids[comm_setup_entry(c->placed, c->kind, device)]);
}

/* Peers are connected one at a time and in order, so that no GPU's work waits for a peer that is
 * still allocating for a third GPU. */
static bs_status connect_members(bs_worker_group *worker_group, void *context, int device) {
    const connecting *c = context;
    bs_communicator *communicator = c->placed->communicators[c->kind][device];
    if (c->kind == BS_DATA_COMMUNICATOR)
        return bs_nccl_connect_collectives(communicator, worker_group);
    for (int peer = 0; peer < communicator->member_count; peer++)
        BS_TRY(bs_nccl_connect_peer(communicator, worker_group, peer,
                                    bs_peers_sends(&c->peers, device, peer),
                                    bs_peers_sends(&c->peers, peer, device)));
    return BS_OK;
}

static bs_status read_free_bytes(int64_t *bytes, const bs_placed_model *placed) {
    for (int i = 0; i < placed->mesh.device_count; i++) {
        const bs_device *device = placed->devices[placed->mesh.first_device + i];
        bs_device_facts facts;
        BS_TRY(device->backend->describe(&facts, device->context));
        bytes[i] = facts.free_bytes;
    }
    return BS_OK;
}

static bs_status do_nothing(bs_worker_group *worker_group, void *context, int index) {
    (void)worker_group, (void)context, (void)index;
    return BS_OK;
}

static bs_status connect_nccl(int64_t *taken_bytes, bs_placed_model *placed, const bs_nccl_id *ids,
                              const bs_interrupt *interrupt) {
    connecting c = {.placed = placed, .ids = ids};
    int64_t before[BS_MAX_DEVICES] = {0}, after[BS_MAX_DEVICES] = {0};
    BS_TRY(bs_peers_find(&c.peers, placed));
    /* Prepare the devices first, so that their memory is not counted as NCCL's. */
    BS_TRY(bs_devices_run(placed->devices + placed->mesh.first_device, placed->mesh.device_count,
                          do_nothing, NULL, interrupt));
    BS_TRY(read_free_bytes(before, placed));
    for (c.kind = 0; c.kind < BS_COMMUNICATOR_KIND_COUNT; c.kind++) {
        if (member_count(placed, c.kind) == 1) continue;
        BS_TRY(bs_mesh_run(placed, join, &c, interrupt));
        BS_TRY(bs_mesh_run(placed, connect_members, &c, interrupt));
    }
    BS_TRY(read_free_bytes(after, placed));
    for (int i = 0; i < placed->mesh.device_count; i++)
        taken_bytes[i] = bs_max(0, before[i] - after[i]);
    return BS_OK;
}

bs_status bs_mesh_connect(int64_t *taken_bytes, bs_placed_model *placed, bs_comm_setup comm_setup,
                          const bs_interrupt *interrupt) {
    bs_mesh_disconnect(placed);
    for (int i = 0; i < placed->mesh.device_count; i++) taken_bytes[i] = 0;
    bs_status status = open_communicators(placed, comm_setup);
    if (status == BS_OK && comm_setup.ids)
        status = connect_nccl(taken_bytes, placed, comm_setup.ids, interrupt);
    placed->mesh.is_connected = status == BS_OK;
    placed->mesh.uses_nccl = comm_setup.ids != NULL;
    return bs_mesh_abort_on_error(placed, status);
}

bs_status bs_mesh_estimate_nccl(int64_t *bytes, bs_placed_model *placed) {
    bs_peers peers;
    BS_TRY(bs_peers_find(&peers, placed));
    for (int device = 0; device < placed->device_count; device++) {
        int sends = 0, receives = 0;
        for (int peer = 0; peer < placed->device_count; peer++) {
            sends += bs_peers_sends(&peers, device, peer);
            receives += bs_peers_sends(&peers, peer, device);
        }
        bytes[device] =
            bs_nccl_estimate_bytes(member_count(placed, BS_STAGE_COMMUNICATOR), sends, receives) +
            bs_nccl_estimate_bytes(member_count(placed, BS_DATA_COMMUNICATOR), 0, 0);
    }
    return BS_OK;
}

bool bs_mesh_is_disconnected(const bs_placed_model *placed) {
    bool is_disconnected = !placed->mesh.is_connected;
    for (int kind = 0; kind < BS_COMMUNICATOR_KIND_COUNT; kind++)
        for (int device = placed->mesh.first_device; device < end_of_own(placed); device++)
            is_disconnected |= placed->communicators[kind][device] &&
                               placed->communicators[kind][device]->is_cancelled;
    return is_disconnected;
}

/* Every communicator is cancelled before any is closed, because closing one waits for its
 * stream. */
void bs_mesh_disconnect(bs_placed_model *placed) {
    for (int device = placed->mesh.first_device; device < end_of_own(placed); device++)
        cancel_communicators(placed, device);
    for (int kind = 0; kind < BS_COMMUNICATOR_KIND_COUNT; kind++) {
        for (int device = placed->mesh.first_device; device < end_of_own(placed); device++) {
            bs_communicator **communicator = &placed->communicators[kind][device];
            if (*communicator) (*communicator)->calls->close(*communicator);
            *communicator = NULL;
        }
    }
    placed->mesh.is_connected = false;
}
