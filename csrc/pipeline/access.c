#include "pipeline/access.h"

#include <math.h>
#include <string.h>

/* Its data is NULL if the plane has nothing for the weight on that replica. */
static bs_place place_in(const bs_spread *spread, int plane, int replica, bs_piece piece) {
    const bs_matrix whole = bs_plane_weight(spread, plane, replica, piece.weight);
    if (!whole.data) return (bs_place){0};
    return (bs_place){bs_plane_place(spread, plane, replica).device,
                      (char *)whole.data + piece.first * bs_dtype_bytes(whole.dtype)};
}

static bs_place owners_place(const bs_spread *spread, int plane, bs_piece piece) {
    return place_in(spread, plane, spread->owner[piece.weight->parameter], piece);
}

static bs_dtype dtype_of(const bs_spread *spread, bs_piece piece) {
    if (piece.plane != BS_PLANE_WEIGHTS) return BS_FLOAT32;
    return spread->graph->parameters.items[piece.weight->parameter].dtype;
}

static int64_t bytes_in(bs_piece piece, bs_dtype dtype) {
    return piece.count * bs_dtype_bytes(dtype);
}

static bs_status check(const bs_spread *spread, bs_piece piece) {
    const int64_t elements = bs_plane_exists(spread, piece.plane)
                                 ? bs_plane_elements(spread, piece.plane, piece.weight)
                                 : 0;
    if (piece.first >= 0 && piece.count > 0 && piece.count <= elements - piece.first) return BS_OK;
    return bs_fail(BS_INVALID, "%s has only %lld elements of that kind", piece.weight->name,
                   (long long)elements);
}

bs_status bs_piece_read(float *values, const bs_spread *spread, bs_piece piece) {
    BS_TRY(check(spread, piece));
    const bs_dtype dtype = dtype_of(spread, piece);
    const bs_place own = owners_place(spread, piece.plane, piece);
    const bs_place wide = dtype == BS_FLOAT32 ? own : owners_place(spread, BS_PLANE_MASTERS, piece);
    if (wide.data) return bs_download(values, wide, bytes_in(piece, BS_FLOAT32));

    uint16_t *narrow;
    BS_TRY(BS_NEW(narrow, piece.count));
    const bs_status status = bs_download(narrow, own, bytes_in(piece, dtype));
    if (status == BS_OK) bs_convert_to_float32(values, narrow, dtype, piece.count);
    free(narrow);
    return status;
}

static bs_status write_copies(const bs_spread *spread, bs_piece piece, const void *data) {
    for (int device = 0; device < spread->device_count; device++) {
        const int replica = bs_spread_replica(spread, piece.weight->parameter, device);
        const bs_place to =
            replica < 0 ? (bs_place){0} : place_in(spread, piece.plane, replica, piece);
        if (to.data) BS_TRY(bs_upload(to, data, bytes_in(piece, dtype_of(spread, piece))));
    }
    return BS_OK;
}

static bs_status write_master(const bs_spread *spread, bs_piece piece, const float *values) {
    const bs_place master = owners_place(spread, BS_PLANE_MASTERS, piece);
    return master.data ? bs_upload(master, values, bytes_in(piece, BS_FLOAT32)) : BS_OK;
}

static bs_status check_float16(bs_piece piece, const float *values) {
    for (int64_t i = 0; i < piece.count; i++)
        if (fabsf(values[i]) >= 65520 && isfinite(values[i]))
            return bs_fail(BS_INVALID,
                           "%s holds %g, which is too large for float16; use dtype=\"bfloat16\"",
                           piece.weight->name, (double)values[i]);
    return BS_OK;
}

bs_status bs_piece_write(bs_spread *spread, bs_piece piece, const float *values) {
    BS_TRY(check(spread, piece));
    const bs_dtype dtype = dtype_of(spread, piece);
    if (dtype == BS_FLOAT32) return write_copies(spread, piece, values);
    if (dtype == BS_FLOAT16) BS_TRY(check_float16(piece, values));

    uint16_t *narrow;
    BS_TRY(BS_NEW(narrow, piece.count));
    bs_convert_to_16_bits(narrow, values, dtype, piece.count);
    const bs_status status = write_copies(spread, piece, narrow);
    free(narrow);
    return status == BS_OK ? write_master(spread, piece, values) : status;
}

bs_status bs_piece_refine(bs_spread *spread, bs_piece piece, const float *values) {
    BS_TRY(check(spread, piece));
    const bs_dtype dtype = dtype_of(spread, piece);
    if (dtype == BS_FLOAT32) return BS_OK;

    uint16_t *rounded;
    BS_TRY(BS_NEW(rounded, 2 * piece.count));
    uint16_t *present = rounded + piece.count;
    bs_convert_to_16_bits(rounded, values, dtype, piece.count);
    bs_status status =
        bs_download(present, owners_place(spread, piece.plane, piece), bytes_in(piece, dtype));
    if (status == BS_OK && memcmp(rounded, present, (size_t)bytes_in(piece, dtype)) == 0)
        status = write_master(spread, piece, values);
    free(rounded);
    return status;
}
