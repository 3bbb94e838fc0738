/* Lays out a batch that has only sizes, and allocates what the layout needs. */
#include "pipeline/step/arenas.h"

#include "base/sizes.h"

bool bs_arena_fits(const bs_placed_model *placed, int device, int64_t bytes) {
    if (bs_placed_model_is_idle(placed, device)) return true;
    const bs_device *own = placed->devices[device];
    const bs_buffer *old = placed->arenas[device];
    const int64_t besides = own->held - bs_device_footprint(own, old ? old->bytes : 0);
    return bs_size_add(besides, bs_device_footprint(own, bytes)) <= placed->capacities[device];
}

bs_status bs_arenas_measure(int64_t *bytes, const bs_placed_model *placed, const bs_staged *staged,
                            bs_batch most) {
    int *kept; /* a forward step keeps nothing in slots */
    BS_TRY(BS_NEW(kept, staged->stage_count + staged->rings.count));
    int *depths = kept + staged->stage_count;
    for (int i = 0; i < staged->rings.count; i++)
        depths[i] = bs_most_forward_depth(&staged->rings.items[i], most.micro_batch_count);
    bs_batch_lay_out_metadata(&most, &placed->graph->rules);
    bs_layout layout = {0};
    const bs_status status = bs_layout_make(&layout, placed, staged, &most, kept, depths, true);
    for (int device = 0; device < placed->device_count; device++)
        bytes[device] = layout.arenas[device].end;
    bs_layout_free(&layout);
    free(kept);
    return status;
}

bs_status bs_arenas_reserve(bs_placed_model *placed, const int64_t *bytes) {
    for (int device = 0; device < placed->device_count; device++) {
        char *start;
        if (bytes[device] && !bs_placed_model_is_idle(placed, device))
            BS_TRY(bs_placed_model_arena(&start, placed, device, bytes[device]));
    }
    return BS_OK;
}
