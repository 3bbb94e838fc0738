/* Generation in which the host runs ahead of the cards, because the search is on them.
 *
 * A decode step is planned once, for a set of rows and a bucket of lengths, and is then queued for
 * token after token with the very same launches. The host reads each step's picks while later steps
 * run, so it learns late that a row has ended; until then that row runs on, and is ignored. The
 * cards are drained only to plan again: when the histories outgrow their bucket, or half of the
 * batch has ended. What is queued depends on the picks alone, never on timing. */
#ifndef BS_GENERATE_AHEAD_H
#define BS_GENERATE_AHEAD_H

#include "generate/card_search.h"
#include "generate/decoder.h"

/* Some of the rows. It must not move. */
typedef struct {
    bs_card_search search;
    bs_decoder decoder;
    bs_standing_step *step;
    int64_t bucket; /* the longest sequence that the step takes */
} bs_ahead_group;

/* After bs_decoder_prepare: sets `cards` to the devices that decode. Their count is 0 if the host
 * has to search, or if BLOCKSPREAD_SEARCH says that it should. */
bs_status bs_ahead_find_cards(bs_search_cards *cards, bs_spread *spread, int beams);

/* Allocates, and runs the prompts; several groups may do so at once. `group` starts zeroed, and is
 * closed even after a failure. The other arguments are bs_card_search_open's. */
bs_status bs_ahead_open(bs_ahead_group *group, int64_t *sequences, const bs_spread *spread,
                        const bs_padded_batch *prompts, int64_t first_row,
                        const bs_generation *options, const bs_search_cards *cards);

/* Plans the steps from this one on, and gets their memory. The cards are drained. */
bs_status bs_ahead_plan(bs_ahead_group *group, int step);

/* Generates for all of a call's groups, on the caller's thread, and leaves the cards drained. Each
 * card takes the groups in turn, so that they overlap. */
bs_status bs_ahead_run(bs_ahead_group *groups, int count);

void bs_ahead_close(bs_ahead_group *group);

#endif
