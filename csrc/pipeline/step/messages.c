/* Transfers between stages. Copies have queues of their own, so they overlap compute:
 *
 *   direct    sender's compute -> its send queue -----------------------------> receiver's compute
 *   staged    sender's compute -> its send queue -> host -> receive queue ----> receiver's compute
 *   p2p op    sender's compute -> its communicator -> receiver's communicator -> receiver's compute
 *
 * Each arrow is an event. A receiver may wait for the sender's event only once it has been
 * recorded, which the sender signals on the host.
 *
 * Two more waits let the places of a ring be used again (see pipeline/schedule/schedule.h):
 *
 *   release   receiver's compute -> sender's send queue
 *   reclaim   sender's send queue or communicator -> its compute
 *
 * A communicator needs no release, since its receive starts after the receiver's earlier work. A
 * staged link's ring on the host is as deep as the receiver's, so one release frees both places. */
#include "base/sizes.h"
#include "pipeline/step/step_state.h"

typedef struct {
    int from, to; /* devices */
    bool direct, via_communicator;
    const bs_value *value;
    int from_depth, to_depth;
} link_ends;

/* A channel is one rank's part in a link, and has the index link * ranks + rank. */
static int channel_count(const bs_step *step) {
    return step->staged->links.count * bs_placed_model_ranks(step->placed);
}

static link_ends ends_of(const bs_step *step, int channel) {
    const bs_staged *staged = step->staged;
    const int ranks = bs_placed_model_ranks(step->placed), rank = channel % ranks;
    const bs_link *link = &staged->links.items[channel / ranks];
    const int from = staged->stage_device[link->from.stage] + rank,
              to = staged->stage_device[link->to.stage] + rank;
    return (link_ends){from,
                       to,
                       bs_placed_model_route(step->placed, from, to).direct,
                       bs_mesh_uses_communicator(step->placed, from, to),
                       &staged->program.values.items[link->value],
                       step->schedule.depths[link->from_ring],
                       step->schedule.depths[link->to_ring]};
}

static int channel_of(const bs_executor *executor) {
    return executor->action->index * bs_placed_model_ranks(executor->step->placed) +
           executor->launch_queue.rank;
}

static bs_message_state *state_of(const bs_executor *executor, int micro_batch) {
    const bs_channel *channel = &executor->step->channels[channel_of(executor)];
    return &channel->messages[micro_batch % channel->count];
}

/* Whether this process copies the link's messages itself. */
static bool is_local(const bs_step *step, link_ends ends) {
    return !ends.via_communicator && bs_placed_model_is_own(step->placed, ends.from);
}

static bs_status reserve_staging(bs_step *step) {
    bs_placed_model *placed = step->placed;
    const bs_device *gpu = NULL;
    int64_t bytes = 0;
    for (int channel = 0; channel < channel_count(step); channel++) {
        const link_ends ends = ends_of(step, channel);
        if (ends.direct || !is_local(step, ends)) continue;
        gpu = placed->devices[placed->devices[ends.from]->backend->is_host ? ends.to : ends.from];
        step->channels[channel].staging_offset = bytes;
        bytes =
            bs_aligned(bs_size_add(bytes, bs_ring_bytes(ends.value, &step->batch, ends.to_depth)));
    }
    for (int leader = 0; leader < placed->device_count; leader += bs_placed_model_ranks(placed)) {
        if (!bs_group_is_staged(placed, leader)) continue;
        gpu = placed->devices[leader];
        step->staged_mailboxes[leader] = bytes;
        bytes = bs_size_add(bytes, bs_mailbox_bytes(&step->layout, placed));
    }
    if (!gpu || (placed->staging && placed->staging->bytes >= bytes)) return BS_OK;
    bs_buffer_release(placed->staging);
    return bs_buffer_create(&placed->staging, gpu->memory, BS_STAGING_MEMORY, bytes);
}

bs_status bs_messages_expect(bs_step *step) {
    bool *via_communicator, any = false;
    BS_TRY(BS_NEW(via_communicator, step->staged->links.count));
    for (int link = 0; link < step->staged->links.count; link++)
        any |= via_communicator[link] =
            ends_of(step, link * bs_placed_model_ranks(step->placed)).via_communicator;
    bs_status status = any ? bs_schedule_add_expects(&step->schedule, via_communicator) : BS_OK;
    if (any && status == BS_OK)
        status = bs_schedule_simulate(&(double){0}, step->kept, &step->schedule, via_communicator);
    free(via_communicator);
    return status;
}

static bs_status open_launch_groups(bs_step *step) {
    const int ranks = bs_placed_model_ranks(step->placed),
              count = step->placed->device_count / ranks;
    if (ranks == 1) return BS_OK;
    BS_TRY(BS_NEW(step->launch_groups, count));
    for (int group = 0; group < count; group++)
        step->launch_groups[group] =
            bs_launch_group_make(step->placed->devices + (int64_t)group * ranks, ranks);
    return BS_OK;
}

static bs_status create_event(bs_event **event, const bs_step *step, int index) {
    const bs_device *device = step->placed->devices[index];
    return device->backend->create_event(event, device->context, false);
}

/* A message's state is free again once both its places are, so the deeper ring decides. */
static bs_status open_channel(const bs_step *step, int index) {
    const link_ends ends = ends_of(step, index);
    const int count = (int)bs_max(ends.from_depth, ends.to_depth);
    bs_channel *channel = &step->channels[index];
    BS_TRY(BS_NEW(channel->messages, count));
    channel->count = count;
    for (int i = 0; i < count && is_local(step, ends); i++) {
        BS_TRY(create_event(&channel->messages[i].copied.event, step, ends.from));
        if (i < step->batch.micro_batch_count - ends.to_depth)
            BS_TRY(create_event(&channel->messages[i].released.event, step, ends.to));
    }
    return BS_OK;
}

bs_status bs_messages_open(bs_step *step) {
    const int channels = channel_count(step);
    BS_TRY(open_launch_groups(step));
    BS_TRY(BS_NEW(step->channels, channels));
    if (channels || step->launch_groups) BS_TRY(reserve_staging(step));
    if (channels == 0 && !step->placed->graph->options.offloads_weights) return BS_OK;
    for (int i = 0; i < step->placed->device_count; i++)
        BS_TRY(create_event(&step->fences[i], step, i));
    for (int channel = 0; channel < channels; channel++) BS_TRY(open_channel(step, channel));
    return BS_OK;
}

void bs_messages_rewind(const bs_step *step) {
    for (const bs_channel *channel = step->channels; channel < step->channels + channel_count(step);
         channel++)
        for (int i = 0; i < channel->count; i++)
            channel->messages[i].copied.is_recorded = channel->messages[i].released.is_recorded =
                false;
}

void bs_messages_close(bs_step *step) {
    bs_device *const *devices = step->placed->devices;
    for (int index = 0; step->channels && index < channel_count(step); index++) {
        const bs_channel *channel = &step->channels[index];
        const link_ends ends = ends_of(step, index);
        for (int i = 0; i < channel->count; i++) {
            bs_device_destroy_event(devices[ends.from], channel->messages[i].copied.event);
            bs_device_destroy_event(devices[ends.to], channel->messages[i].released.event);
        }
        free(channel->messages);
    }
    for (int i = 0; i < step->placed->device_count; i++)
        bs_device_destroy_event(devices[i], step->fences[i]);
    free(step->channels);
    free(step->launch_groups);
}

bs_status bs_order_queues(const bs_step *step, int index, bs_queue first, bs_queue then) {
    const bs_device *device = step->placed->devices[index];
    BS_TRY(device->backend->record(device->context, first, step->fences[index]));
    return device->backend->wait(device->context, then, step->fences[index]);
}

enum { STAGING = -1 };

static char *staged_rows(const bs_executor *executor) {
    const bs_step *step = executor->step;
    const link_ends ends = ends_of(step, channel_of(executor));
    return (char *)step->placed->staging->data +
           step->channels[channel_of(executor)].staging_offset +
           bs_ring_offset(ends.value, &step->batch, ends.to_depth, executor->action->micro_batch);
}

/* Queues, on the executor's device, a copy of its action's rows. Either end may be STAGING. */
static bs_status copy_rows(const bs_executor *executor, int to, int from) {
    const bs_step *step = executor->step;
    const bs_action action = *executor->action;
    const int by = executor->device;
    const bs_link *link = &step->staged->links.items[action.index];
    const bs_value *value = &step->staged->program.values.items[link->value];
    const bs_micro_batch *part = &step->batch.micro_batches[action.micro_batch];
    const int64_t bytes = bs_value_bytes(value, part->tokens[value->side]);
    if (bytes == 0) return BS_OK;

    bs_address addresses[2];
    for (int i = 0; i < 2; i++) {
        const int end = i == 0 ? to : from;
        addresses[i] = bs_place_address(
            end == STAGING
                ? (bs_place){NULL, staged_rows(executor)}
                : (bs_place){step->placed->devices[end],
                             bs_step_border_rows(step, end, link->value, action.micro_batch)});
    }
    const bool sending = action.kind == BS_ACTION_SEND;
    const bs_trace_span span = {.kind = sending ? "send" : "receive",
                                .stage = sending ? link->from.stage : link->to.stage,
                                .micro_batch = step->options->first_traced + action.micro_batch,
                                .queue = sending ? BS_QUEUE_SEND : BS_QUEUE_RECEIVE};
    bs_device *device = step->placed->devices[by];
    BS_TRY(bs_trace_begin(bs_step_trace(step, by), device, span));
    BS_TRY(device->backend->copy(device->context, span.queue, addresses[0], addresses[1], bytes));
    return bs_trace_end(bs_step_trace(step, by));
}

/* The buffer that a border is in: a result's own buffer, or the arena. */
static bs_buffer *buffer_of(const bs_step *step, int device, int value) {
    const bs_graph *graph = step->placed->graph;
    for (int i = 0; i < graph->results.count; i++)
        if (step->packed[i] && step->packed[i]->data == *bs_step_border(step, device, value))
            return step->packed[i];
    return step->placed->arenas[device];
}

/* Starts a send or a receive on the pipeline's communicator. The ticket is -1 if there are no
 * rows. */
static bs_status start_p2p(int *ticket, const bs_executor *executor) {
    const bs_step *step = executor->step;
    const bs_action action = *executor->action;
    const link_ends ends = ends_of(step, channel_of(executor));
    const bool sends = action.kind == BS_ACTION_SEND;
    const int own = sends ? ends.from : ends.to,
              value = step->staged->links.items[action.index].value;
    const bs_micro_batch *part = &step->batch.micro_batches[action.micro_batch];
    const bs_comm_op comm_op = {.kind = sends ? BS_COMM_SEND : BS_COMM_RECEIVE,
                                .buffer = buffer_of(step, own, value),
                                .data = bs_step_border_rows(step, own, value, action.micro_batch),
                                .bytes = bs_value_bytes(ends.value, part->tokens[ends.value->side]),
                                .peer = sends ? ends.to : ends.from};
    bs_communicator *communicator = step->placed->communicators[BS_STAGE_COMMUNICATOR][own];
    *ticket = -1;
    return comm_op.bytes ? communicator->calls->start(ticket, communicator, executor->worker_group,
                                                      &comm_op, 1)
                         : BS_OK;
}

static bs_status await_p2p(const bs_executor *executor, int ticket) {
    bs_communicator *communicator =
        executor->step->placed->communicators[BS_STAGE_COMMUNICATOR][executor->device];
    return ticket < 0 ? BS_OK
                      : communicator->calls->await(communicator, executor->worker_group, ticket);
}

/* Tells the link's other worker of the work that is now in a queue. */
static bs_status give_notice(bs_notice *notice, const bs_executor *executor, bs_queue queue) {
    const bs_device *own = executor->launch_queue.device;
    BS_TRY(own->backend->record(own->context, queue, notice->event));
    bs_worker_group_signal(executor->worker_group, &notice->is_recorded);
    return BS_OK;
}

/* Makes later work in a queue wait for a notice from device `teller`. That device gives the same
 * notice again only after it has had a later notice from this device. */
static bs_status await_notice(bs_notice *notice, const bs_executor *executor, bs_queue queue,
                              int teller) {
    const bs_device *own = executor->launch_queue.device;
    const bs_device *other = executor->step->placed->devices[teller];
    BS_TRY(bs_worker_group_await(executor->worker_group, &notice->is_recorded));
    notice->is_recorded = false;
    return own->backend == other->backend
               ? own->backend->wait(own->context, queue, notice->event)
               : other->backend->wait_on_host(other->context, notice->event);
}

static bs_status send(const bs_executor *executor, link_ends ends, bs_message_state *state) {
    if (ends.via_communicator) return start_p2p(&state->send_ticket, executor);
    const int previous = executor->action->micro_batch - ends.to_depth;
    if (previous >= 0)
        BS_TRY(await_notice(&state_of(executor, previous)->released, executor, BS_QUEUE_SEND,
                            ends.to));
    BS_TRY(bs_order_queues(executor->step, ends.from, BS_QUEUE_COMPUTE, BS_QUEUE_SEND));
    BS_TRY(copy_rows(executor, ends.direct ? ends.to : STAGING, ends.from));
    return give_notice(&state->copied, executor, BS_QUEUE_SEND);
}

static bs_status receive(const bs_executor *executor, link_ends ends, bs_message_state *state) {
    if (ends.via_communicator) return await_p2p(executor, state->receive_ticket);
    if (ends.direct) return await_notice(&state->copied, executor, BS_QUEUE_COMPUTE, ends.from);
    BS_TRY(await_notice(&state->copied, executor, BS_QUEUE_RECEIVE, ends.from));
    BS_TRY(copy_rows(executor, ends.to, STAGING));
    return bs_order_queues(executor->step, ends.to, BS_QUEUE_RECEIVE, BS_QUEUE_COMPUTE);
}

static bs_status reclaim(const bs_executor *executor, link_ends ends,
                         const bs_message_state *state) {
    if (ends.via_communicator) return await_p2p(executor, state->send_ticket);
    const bs_device *own = executor->launch_queue.device;
    return own->backend->wait(own->context, BS_QUEUE_COMPUTE, state->copied.event);
}

bs_status bs_message_act(const bs_executor *executor) {
    const link_ends ends = ends_of(executor->step, channel_of(executor));
    bs_message_state *state = state_of(executor, executor->action->micro_batch);
    switch (executor->action->kind) {
    case BS_ACTION_SEND: return send(executor, ends, state);
    case BS_ACTION_RECEIVE: return receive(executor, ends, state);
    case BS_ACTION_RECLAIM: return reclaim(executor, ends, state);
    case BS_ACTION_RELEASE:
        return ends.via_communicator ? BS_OK
                                     : give_notice(&state->released, executor, BS_QUEUE_COMPUTE);
    default: return start_p2p(&state->receive_ticket, executor);
    }
}
