/* Turns a pass's FLOPs, memory traffic and transfers into seconds. */
#include "pipeline/step/estimate.h"

#include <math.h>

static double transferred_bytes(const bs_graph *graph, const bs_op_list *program, const bs_op *op) {
    double bytes = 0;
    for (int i = 0; i < BS_MAX_OPERANDS; i++) {
        const int index = bs_op_parameter(program, op, i);
        const bs_value value = bs_op_list_value(program, bs_op_operand(op, i));
        if (index >= 0 && (i < BS_MAX_OUTPUTS ? graph->options.zero >= BS_SHARDS_GRADIENTS
                                              : bs_is_prefetched(graph, index)))
            bytes += (double)(value.rows * bs_row_bytes(value.dtype, value.width));
    }
    return bytes;
}

double bs_pass_seconds(const bs_placed_model *placed, const bs_staged *staged, bs_pass pass,
                       const bs_work_size *size) {
    const int device = staged->stage_device[pass.stage];
    const bs_speed speed = {.flops = placed->facts[device].flops,
                            .bytes_per_second = placed->facts[device].bytes_per_second,
                            .uses_tensor_cores =
                                placed->devices[device]->backend->computes_in_16_bits &&
                                placed->graph->options.dtype != BS_FLOAT32,
                            .slowdowns = &placed->slowdowns[device]};
    double computing = 0, transferred = 0;
    const int *starts = &staged->pass_starts[bs_pass_number(staged, pass)];
    for (int place = starts[0]; place < starts[1]; place++) {
        const bs_op *op = bs_staged_op(staged, place);
        bs_cost cost = {0};
        bs_cost_add_op(&cost, &staged->program, op, size);
        computing += bs_cost_seconds(cost, op->kind, op->side, &speed);
        transferred += transferred_bytes(placed->graph, &staged->program, op);
    }
    return fmax(computing, transferred / BS_TRANSFER_BYTES_PER_SECOND);
}
