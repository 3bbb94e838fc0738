#include "train/packing.h"

#include "base/heap.h"

enum { WORD_BITS = 64 };

/* A stack of items for each key from 0 to `most`. An item is in one stack at a time. */
typedef struct {
    int32_t *top;     /* [most + 1]: an item plus 1, or 0 */
    int32_t *below;   /* [items]: likewise */
    uint64_t *filled; /* a bit for each stack that has an item */
    int32_t most;
} stacks;

static bs_status open_stacks(stacks *all, int32_t items, int32_t most) {
    all->most = most;
    BS_TRY(BS_NEW(all->top, (int64_t)most + 1));
    BS_TRY(BS_NEW(all->below, items));
    return BS_NEW(all->filled, most / WORD_BITS + 1);
}

static void close_stacks(stacks *all) {
    free(all->top);
    free(all->below);
    free(all->filled);
}

static void push(stacks *all, int32_t key, int32_t item) {
    all->below[item] = all->top[key];
    all->top[key] = item + 1;
    all->filled[key / WORD_BITS] |= UINT64_C(1) << key % WORD_BITS;
}

static int32_t pop(stacks *all, int32_t key) {
    const int32_t item = all->top[key] - 1;
    all->top[key] = all->below[item];
    if (!all->top[key]) all->filled[key / WORD_BITS] &= ~(UINT64_C(1) << key % WORD_BITS);
    return item;
}

/* The lowest key from `least` on whose stack has an item, or -1. */
static int32_t next_filled(const stacks *all, int32_t least) {
    uint64_t wanted = ~UINT64_C(0) << least % WORD_BITS;
    for (int32_t word = least / WORD_BITS; word <= all->most / WORD_BITS; word++) {
        const uint64_t found = all->filled[word] & wanted;
        if (found) return word * WORD_BITS + __builtin_ctzll(found);
        wanted = ~UINT64_C(0);
    }
    return -1;
}

static void fill_packs(int32_t *packs, stacks *by_length, stacks *by_space) {
    int32_t pack_count = 0;
    for (int32_t length = by_length->most; length > 0; length--) {
        while (by_length->top[length]) {
            const int32_t space = next_filled(by_space, length);
            const int32_t pack = space < 0 ? pack_count++ : pop(by_space, space);
            push(by_space, (space < 0 ? by_space->most : space) - length, pack);
            packs[pop(by_length, length)] = pack;
        }
    }
}

bs_status bs_pack_sequences(int32_t *packs, const int32_t *lengths, int32_t count,
                            int32_t capacity) {
    int64_t total = 0;
    for (int32_t i = 0; i < count; i++) {
        if (lengths[i] < 1 || lengths[i] > capacity)
            return bs_fail(BS_INVALID, "a sequence of %d tokens does not fit a pack of %d",
                           lengths[i], capacity);
        total += lengths[i];
    }
    /* The stacks' memory grows with the capacity, of which no more than the total can be used. */
    if (capacity > total) capacity = (int32_t)total;
    if (count < 1) return BS_OK;

    stacks by_length = {0}, by_space = {0};
    bs_status status = open_stacks(&by_length, count, capacity);
    if (status == BS_OK) status = open_stacks(&by_space, count, capacity);
    if (status == BS_OK) {
        for (int32_t i = count - 1; i >= 0; i--) push(&by_length, lengths[i], i);
        fill_packs(packs, &by_length, &by_space);
    }
    close_stacks(&by_length);
    close_stacks(&by_space);
    return status;
}
